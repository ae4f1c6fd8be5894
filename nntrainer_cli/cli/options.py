"""The options that several commands share, and what they say of the plan."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nntrainer_cli.cli.output import print_diagnostic
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.limits import MAX_INTEGER, MAX_THREADS
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.config.values import format_size, parse_size
from nntrainer_cli.engines.choice import ENGINES
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.memory.layout import Savings
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.memory.planners import PLANNERS
from nntrainer_cli.runtime.run import Run, Start

if TYPE_CHECKING:
    from nntrainer_cli.memory.report import MemoryReport

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(1, MAX_INTEGER)


class _Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "size"

    def __init__(self, minimum: int = 0) -> None:
        self._minimum = minimum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            size_bytes = parse_size(str(value))
        except ValueError as error:
            self.fail(f"{value!r}: {error}", param, ctx)
        if size_bytes < self._minimum:
            self.fail(f"{value!r}: expected at least {self._minimum}", param, ctx)
        return size_bytes


SIZE = _Size()


def parse_overrides(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r}: expected SECTION.KEY=VALUE, such as model.epochs=3")
    return {target: value for target, _, value in (text.partition("=") for text in texts)}


@dataclass(frozen=True, kw_only=True)
class Common(Options):
    """The values of `model_options` and `run_options`."""

    overrides: dict[str, str]
    unset: tuple[str, ...]
    plugins: tuple[Path, ...]
    as_json: bool
    batch_size: int | None = None
    check_memory: bool = False

    def get_overrides(self) -> dict[str, str | None]:
        """Return the keys that the options set, with None for those that they remove."""
        batch_size = {"model.batch_size": str(self.batch_size)} if self.batch_size else {}
        return {**dict.fromkeys(self.unset), **self.overrides, **batch_size}

    def compile(self, path: Path) -> CompiledModel:
        return compile_with_backbones(read_model_file(path, self.get_overrides()))

    def begin(self, plan: Plan, start: Start, **options: Any) -> Run:
        """Under a budget or with swap, it says what was chosen. Raises BudgetError if nothing fits."""
        check_budget(plan)
        if plan.memory_options.budget_bytes is not None or plan.memory_options.swap:
            words = choice_in_words(plan.layout.savings())
            print_diagnostic(f"memory: at most {format_size(plan.layout.predicted_peak_rss_bytes)}; {words}")
        run = Run(plan, self.seed, checked=self.check_memory, **options)
        run.start_from(start)
        return run


_MODEL_OPTIONS: list[Decorator] = [
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="SECTION.KEY=VALUE",
        callback=parse_overrides,
        help="Override or add a key of the model file. This option can be repeated.",
    ),
    click.option(
        "--unset",
        multiple=True,
        metavar="SECTION.KEY",
        help="Remove a key from the model file. This option can be repeated.",
    ),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        type=FILE,
        help="Load a Python file that registers more types. This option can be repeated.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
]
_RUN_OPTIONS: list[Decorator] = [
    click.option("--batch-size", type=COUNT, metavar="N", help="Override the batch size of the model file."),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**53 - 1),
        default=0,
        metavar="N",
        help="Seed every random number generator with N. The default is 0.",
    ),
    click.option(
        "--engine",
        type=click.Choice(ENGINES, case_sensitive=False),
        help="Select the compute engine. The default is native if it is built; opencl runs on a GPU.",
    ),
    click.option(
        "--device",
        metavar="NAME",
        help="Select the OpenCL device by its index or its name, as --version lists them.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1, MAX_THREADS),
        metavar="N",
        help="Compute on N threads. The default is the number of usable cores.",
    ),
    click.option(
        "--planner",
        type=click.Choice(list(PLANNERS), case_sensitive=False),
        help="Select the memory planner. The default is search.",
    ),
    click.option(
        "--memory-budget",
        type=SIZE,
        help="Limit the resident memory of the process to this size, such as 128MiB.",
    ),
    click.option(
        "--swap",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="Allow swapping tensors to this directory.",
    ),
    click.option(
        "--storage-speed",
        type=_Size(minimum=1),
        help="Assume this throughput, in bytes per second, for swap and weight files, such as 20MB.",
    ),
    click.option(
        "--check-memory",
        is_flag=True,
        help="Fill unused arena bytes with NaN, to debug a plug-in. This is slow.",
    ),
]
model_argument = click.argument(
    "model", type=FILE, metavar="MODEL.ini", help="Read the model from this INI file."
)
weights_option = click.option(
    "--weights", type=FILE, help="Load the weights from this .bin or .safetensors file."
)


def _with_common(options: list[Decorator]) -> Decorator:
    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            for path in arguments["plugins"]:
                from nntrainer_cli.plugin import load_plugin

                load_plugin(path)
            common = Common(**{f.name: arguments.pop(f.name) for f in fields(Common) if f.name in arguments})
            function(common=common, **arguments)

        decorated: Command = command
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


#: Both add their options to a command and pass it their values as `common`.
model_options = _with_common(_MODEL_OPTIONS)
run_options = _with_common(_RUN_OPTIONS + _MODEL_OPTIONS)


def get_provided_flags() -> dict[str, str]:
    """Return the spelling of each parameter that is on the command line, by its name: `overrides` is `--set`."""
    ctx = click.get_current_context()
    return {
        param.name: param.opts[-1]
        if isinstance(param, click.Option)
        else param.human_readable_name.strip("[]")
        for param in ctx.command.params
        if param.name and ctx.get_parameter_source(param.name) is click.core.ParameterSource.COMMANDLINE
    }


def choice_in_words(report: Savings | MemoryReport) -> str:
    """How the planner made the run fit."""
    actions = []
    if report.recomputed_calls:
        actions.append(f"recomputing {report.recomputed_calls} calls")
    if report.swap_written_bytes_per_step:
        actions.append(f"writing {format_size(report.swap_written_bytes_per_step)} to swap")
    if report.swap_read_bytes_per_step:
        actions.append(f"reading {format_size(report.swap_read_bytes_per_step)} from storage")
    if not actions:
        return "everything stays in memory, at full speed"
    return f"{', '.join(actions)} in each step, which takes an estimated {report.estimated_slowdown:.2f} times as long"
