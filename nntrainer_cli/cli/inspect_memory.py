"""`nntrainer inspect-memory`."""

from dataclasses import replace
from pathlib import Path

import click

from nntrainer_cli.cli.options import COUNT, FILE, Common, choice_in_words, run_options
from nntrainer_cli.cli.output import print_json, print_result, table
from nntrainer_cli.cli.progress import bar_overheads
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.target import INSTRUCTION_SETS
from nntrainer_cli.errors import BudgetError, InputError
from nntrainer_cli.interchange.registry import IMPORT_QUANTIZATIONS, find_importer
from nntrainer_cli.jobs.infer import inference_workload
from nntrainer_cli.jobs.workloads import training_workload
from nntrainer_cli.jobs.writers import writing_overhead
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.memory.report import MemoryReport, memory_report
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.distributed.launcher import launched_group

_LISTED = 8


@click.command("inspect-memory")
@click.argument(
    "model",
    type=click.Path(path_type=Path),
    metavar="MODEL.ini",
    help="Read the model from this INI file, or a language model's config from hf:OWNER/NAME or its directory.",
)
@click.option(
    "--quantize",
    type=click.Choice(IMPORT_QUANTIZATIONS, case_sensitive=False),
    help="With a config, assume this storage type, as `import --quantize` would write it.",
)
@click.option(
    "--lora-rank",
    type=click.IntRange(0, MAX_INTEGER),
    metavar="N",
    help="With a config, assume an adapter of rank N, or no tuning for 0. The default is 8.",
)
@click.option(
    "--max-length", type=COUNT, metavar="N", help="With a config, assume N tokens. The default is 256."
)
@click.option("--inference", is_flag=True, help="Show the plan of `infer` instead of that of `train`.")
@click.option("--smoke", is_flag=True, help="Show the plan of `train --smoke`, which reads no data.")
@click.option("--schedule", is_flag=True, help="Also list every kernel call of the schedule.")
@click.option(
    "--target",
    "instruction_set",
    type=click.Choice(INSTRUCTION_SETS, case_sensitive=False),
    help="Plan for a processor with these vector instructions, and --threads cores.",
)
@click.option("--html", type=FILE, help="Write the plan to this file as a self-contained HTML page.")
@click.option(
    "--baseline",
    type=FILE,
    help="Compare with this earlier --json result, and exit with status 3 if the arena has grown.",
)
@click.option("--max-growth", metavar="2%", help="Allow the arena to grow by this much over --baseline.")
@click.option(
    "--weights", "--save", "--log", "--plot", "--skip-weights", multiple=True, hidden=True, expose_value=False
)
@click.option("--epochs", type=COUNT, hidden=True)
@click.option("--steps", type=COUNT, hidden=True, expose_value=False)
@click.option("--no-shuffle", "--resume", "--profile", is_flag=True, hidden=True, expose_value=False)
@run_options
def command(
    common: Common,
    model: Path,
    quantize: str | None,
    lora_rank: int | None,
    max_length: int | None,
    inference: bool,
    smoke: bool,
    schedule: bool,
    instruction_set: str | None,
    epochs: int | None,
    html: Path | None,
    baseline: Path | None,
    max_growth: str | None,
) -> None:
    """Show the memory plan for the same options as `train`. Needs neither data nor weights."""
    from nntrainer_cli.cli import memory_gate

    gate = memory_gate.Gate.read(baseline, max_growth or "0%") if baseline else None
    if max_growth and not baseline:
        raise InputError("--max-growth needs --baseline FILE, an earlier result of --json")
    group, compiled = launched_group(), _compile_model(common, model, quantize, lora_rank, max_length)
    if html:
        from nntrainer_cli.cli.page import reserve_page

        reserve_page(html, "--html", compiled, [baseline, *common.plugins])
    target, memory_options = common.target(compiled, group.core_sharers), common.memory_options(compiled)
    if instruction_set:
        if target.engine != "native":
            raise InputError(f"--target {instruction_set} is for the native engine, not for {target.engine}")
        target = replace(target, instruction_set=instruction_set)
    if select_batcher(compiled).prediction_mode == "generate":
        from nntrainer_cli.training.batching.generation import create_generation_workload

        workloads = [create_generation_workload(compiled, loads_first=True)]
    else:
        workloads = [
            inference_workload(compiled, memory_options, (), None).needing(writing_overhead(compiled))
        ]
    if not (inference or compiled.why_untrainable()):
        last_epoch = epochs or compiled.settings.epochs
        training = training_workload(compiled, memory_options, group, last_epoch, smoke)
        workloads.insert(0, training.needing(*bar_overheads()))
    # The plan that is shown comes last, so that only one is in memory at a time.
    reports = [
        memory_report(make_plan(compiled, workload, target, memory_options)) for workload in workloads[1:]
    ]
    plan = make_plan(compiled, workloads[0], target, memory_options)
    reports.insert(0, memory_report(plan))
    calls = plan.layout.main.schedule
    if html:
        from nntrainer_cli.cli.memory_page import write_page

        write_page(html, model, reports[0], calls)
    if common.as_json:
        summary = reports[0].figures() | ({"inference": reports[1].figures()} if reports[1:] else {})
        print_json(summary | ({"schedule": calls.dump()} if schedule else {}))
    else:
        print_result("\n\n".join(_text(model, report) for report in reports))
        if schedule:
            print_result("\n" + "\n".join(calls.dump()))
    check_budget(plan)  # now that the plan has been shown
    if gate and (complaint := gate.judge(reports[0])):
        raise BudgetError(complaint)


def _compile_model(
    common: Common, model: Path, quantize: str | None, lora_rank: int | None, max_length: int | None
) -> CompiledModel:
    if find_importer(model) == "hf" and not (model / "model.ini").exists():
        from nntrainer_cli.scaffold.assumed_job import assume_job

        job = assume_job(model, quantize, lora_rank, max_length)
        return common.compile(click.get_current_context().with_resource(job))
    if (quantize, lora_rank, max_length) != (None, None, None):
        raise InputError(
            f"--quantize, --lora-rank and --max-length are for hf:OWNER/NAME or a Hugging Face directory; "
            f"for {model}, use --set, as in --set model.max_length=512"
        )
    return common.compile(model)


def _text(model: Path, report: MemoryReport) -> str:
    arena = report.arena_bytes
    overhead = ", ".join(
        f"{cause} {format_size(size)}" for cause, size in report.overhead_bytes.items() if size
    )
    rows: list[tuple[str, str, str]] = []

    def add_row(name: str, size_bytes: int, note: str) -> None:
        rows.append((name, format_size(size_bytes), note))

    lower_bound, no_reuse = report.lower_bound_bytes, report.no_reuse_bytes
    add_row("arena", arena, f"exactly {arena} bytes")
    add_row("lower bound", lower_bound, f"the arena is {arena / lower_bound - 1:.1%} above it")
    add_row("without reuse", no_reuse, f"reuse saves {1 - arena / no_reuse:.0%}")
    add_row("predicted peak", report.predicted_peak_rss_bytes, f"the arena plus {overhead}")
    if (device_bytes := report.device_bytes) is not None and report.host_bytes is not None:
        add_row("on the device", device_bytes, f"exactly {device_bytes} bytes on {report.device}")
        add_row("on the host", report.host_bytes, "the driver's own memory comes on top of both")
    if report.budget_bytes is not None and report.minimum_budget_bytes is not None:
        add_row("budget", report.budget_bytes, choice_in_words(report) if report.fits else "does not fit")
        add_row("minimum budget", report.minimum_budget_bytes, f"{report.minimum_budget_bytes} bytes")
    elif report.swap_read_bytes_per_step:
        rows.append(("swap", "", choice_in_words(report)))
    kinds = [(kind, format_size(size)) for kind, size in report.bytes_by_kind.items()]
    layers = [(layer or "(model)", format_size(size)) for layer, size in report.bytes_by_layer.items()]
    largest = sorted(report.tensors, key=lambda tensor: -tensor.size_bytes)[:_LISTED]
    tensors = [(t.name, t.kind, format_size(t.size_bytes), f"steps {t.first} to {t.last}") for t in largest]
    rest = f" (the largest {_LISTED} of {len(layers)})" if len(layers) > _LISTED else ""
    return "\n".join(
        [
            f"{model}: {report.heading()}",
            table(rows, left=(0, 2), indent="  "),
            f"By kind, at the peak: step {report.peak_step}, {report.peak_phase} of '{report.peak_layer}'",
            table(kinds, indent="  "),
            f"By layer, over the whole step{rest}",
            table(layers[:_LISTED], indent="  "),
            "Largest tensors",
            table(tensors, left=(0, 1, 3), indent="  "),
        ]
    )
