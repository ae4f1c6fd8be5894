"""The `nntrainer` command: finds the subcommand, and turns errors into messages and exit statuses."""

import atexit
import gc
import importlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from nntrainer_cli.cli.failures import EXPECTED, explain
from nntrainer_cli.cli.output import print_diagnostic, print_result
from nntrainer_cli.cli.streams import guard_streams, silence
from nntrainer_cli.errors import NNTrainerWarning, RunError
from nntrainer_cli.system.mapped_code import release_startup_code
from nntrainer_cli.training.distributed.launcher import launched_rank
from nntrainer_cli.version import __version__

#: The module of each command, imported only when it runs. It has the command as `command`.
_COMMANDS = {
    "init": "init",
    "train": "train",
    "tune": "tune",
    "infer": "infer",
    "generate": "generate",
    "serve": "serve",
    "eval": "evaluate",
    "inspect-memory": "inspect_memory",
    "check": "check",
    "import": "importing",
    "export": "export",
    "quantize": "quantize",
    "plot": "plot",
}
#: These are about the ranks of a launcher as one. In any other, each rank does its own work.
_GROUP_COMMANDS = {"train", "tune", "inspect-memory"}
#: As a shell reports a filter whose reader has left.
_BROKEN_PIPE_STATUS = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"nntrainer_cli.cli.{_COMMANDS[cmd_name]}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _reject_repeated_options(click.Context(command, ctx, name), arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting(ctx):
            return super().invoke(ctx)


def _reject_repeated_options(ctx: click.Context, arguments: list[str]) -> None:
    """Raise a usage error for a single-valued option that occurs twice, of which click would keep the last."""
    _, _, parameters = ctx.command.make_parser(ctx).parse_args(list(arguments))
    for parameter in parameters:
        takes_one_value = isinstance(parameter, click.Option) and not (
            parameter.multiple or parameter.is_flag
        )
        if takes_one_value and (count := parameters.count(parameter)) > 1:
            raise click.UsageError(
                f"Option {parameter.get_error_hint(ctx)} takes one value, but occurs {count} times.", ctx
            )


@contextmanager
def _reporting(ctx: click.Context) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("default", NNTrainerWarning)
        warnings.showwarning = lambda message, *_, **__: print_diagnostic(f"warning: {message}")
        try:
            yield
        except BrokenPipeError:
            ctx.exit(_BROKEN_PIPE_STATUS)
        except EXPECTED as error:
            message, status = explain(error)
            print_diagnostic(message if isinstance(error, KeyboardInterrupt) else f"error: {message}")
            ctx.exit(status)


def _format_devices() -> str:
    from nntrainer_cli.engines.gpu.devices import API_NAMES, format_device, list_devices
    from nntrainer_cli.engines.gpu.driver import NoDeviceError

    lines = []
    for engine, api in API_NAMES.items():
        try:
            lines += [f"{api} device {format_device(device)}" for device in list_devices(engine)]
        except NoDeviceError as error:
            lines.append(f"No {api} device: {error}")
    return "\n".join(lines)


def _show_version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        with _reporting(ctx):
            from nntrainer_cli.engines.choice import create_engine, this_machine

            engine = create_engine(this_machine())
            missing = "" if engine.name == "native" else " (the native engine was not built)"
            print_result(f"nntrainer {__version__}, engine {engine.describe()}{missing}")
            print_result(_format_devices())
        ctx.exit()


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, the engine, the instruction set and the GPUs.",
)
def cli() -> None:
    """Train neural networks from INI model files, in an amount of memory known before the run.

    Exit status: 0 done, 1 the run failed, 2 bad usage, model file or data, 3 does not fit the memory.
    """


def load_numpy() -> None:
    """Import NumPy before the commands, with one thread and without the code that only its import needs."""
    # OpenBLAS starts its threads on import, and they spin against ours. The numpy engine raises the count again.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    importlib.import_module("numpy")
    release_startup_code()


def _disable_click_translation() -> None:
    """click has no message catalogs, but searching for one imports `locale`.

    That module's alias table takes many commands past the size at which Python's table of interned strings doubles,
    which raises their peak by 1 MiB.
    """
    for name, module in sys.modules.items():
        if name.startswith("click.") and "_" in vars(module):
            vars(module)["_"] = str


def main() -> None:
    start_time = time.monotonic()  # for `tune --time-limit`
    load_numpy()
    _disable_click_translation()
    atexit.register(gc.freeze)  # the collections at exit would take a tenth of a short command
    guard_streams()
    if launched_rank() and _GROUP_COMMANDS.intersection(sys.argv[1:2]):
        silence()
    try:
        cli(prog_name="nntrainer", obj=start_time)
    except RunError as error:  # the help could not be written
        print_diagnostic(f"error: {error}")
        sys.exit(error.exit_status)
