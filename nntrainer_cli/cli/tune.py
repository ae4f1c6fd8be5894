"""`nntrainer tune`."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import COUNT, SIZE, Common, get_provided_flags, model_argument, run_options
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result, table
from nntrainer_cli.cli.ranks import joined_group
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.config.values import format_size
from nntrainer_cli.interchange.registry import C_TARGETS
from nntrainer_cli.tuning.request import (
    DEFAULT_MAX_MEMBERS,
    MAX_MEMBERS,
    ExportLimits,
    TrialRecord,
    TuneObserver,
    TuneRequest,
    TuneResult,
)


def _parse_ranges(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(
                f"{text!r}: expected SECTION.KEY=VALUES, such as optimizer.weight_decay=0.01..1"
            )
    return {target: values for target, _, values in (text.partition("=") for text in texts)}


def _format_settings(record: TrialRecord) -> str:
    return ", ".join(f"{name} {value}" for name, value in record.settings.items()) or "the untouched file"


class _Display(TuneObserver):
    _metric = ""

    def search_started(self, metric: str, fold_count: int, resumed_job_count: int) -> None:
        self._metric = metric
        folds = f"over {fold_count} folds" if fold_count > 1 else "on the validation set"
        resumed = f"; resuming after {resumed_job_count} finished run(s)" if resumed_job_count else ""
        print_diagnostic(f"ranking trials by {metric} {folds}{resumed}")

    def trial_done(self, record: TrialRecord) -> None:
        outcome = f"{self._metric} {record.value:.6g}" if record.status == "complete" else record.status
        reason = f": {record.reason}" if record.reason else ""
        print_diagnostic(f"trial {record.index}: {outcome} ({_format_settings(record)}){reason}")


@click.command("tune")
@model_argument
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="Write the trained model.ini, the table of trials and their plot to this directory.",
)
@click.option(
    "--time-limit",
    "time_limit_seconds",
    type=click.FloatRange(0, math.inf, min_open=True, max_open=True),
    metavar="SECONDS",
    help="End the whole command within this time.",
)
@click.option(
    "--trials",
    "trial_count",
    type=COUNT,
    metavar="N",
    help="End the search after N trials. Its result then repeats for a seed.",
)
@click.option(
    "--range",
    "ranges",
    multiple=True,
    metavar="SECTION.KEY=VALUES",
    callback=_parse_ranges,
    help="Search this key over LOW..HIGH, or over a list such as relu,gelu. This option can be repeated.",
)
@click.option("--only-ranges", is_flag=True, help="Search only the keys that --range names.")
@click.option("--max-ram", type=SIZE, help="Limit the RAM of the model's C export to this size.")
@click.option(
    "--max-flash", type=SIZE, help="Limit the weights and the code of the model's C export to this size."
)
@click.option(
    "--target",
    type=click.Choice(C_TARGETS, case_sensitive=False),
    default="portable",
    help="Apply those limits to an export for this target. The default is portable.",
)
@click.option("--inference-only", is_flag=True, help="Apply those limits to an export without training.")
@click.option(
    "--max-members",
    type=click.IntRange(1, MAX_MEMBERS),
    default=DEFAULT_MAX_MEMBERS,
    metavar="N",
    help=f"Limit an ensemble to N networks. The default is {DEFAULT_MAX_MEMBERS}, and 1 gives a single network.",
)
@click.option("--resume", is_flag=True, help="Continue a finished search too, and replace its result.")
@click.option("--force", is_flag=True, help="Overwrite the output if it exists.")
@run_options
def command(
    common: Common,
    max_ram: int | None,
    max_flash: int | None,
    target: str,
    inference_only: bool,
    **options: Any,
) -> None:
    """Search for the best model within limits on time and memory, and train it."""
    from nntrainer_cli.tuning.job import tune

    limits, flags = ExportLimits(max_ram, max_flash, target, inference_only), get_provided_flags()
    if not limits and (name := next(filter(flags.__contains__, ("target", "inference_only")), None)):
        raise click.UsageError(f"{flags[name]} needs --max-ram or --max-flash.")
    if options["only_ranges"] and not options["ranges"]:
        raise click.UsageError("--only-ranges needs --range.")
    if math.isnan(options["time_limit_seconds"] or 0):
        raise click.BadParameter("expected a number of seconds", param_hint="--time-limit")
    request = TuneRequest(
        **options,
        overrides=common.get_overrides(),
        export_limits=limits,
        plugins=common.plugins,
        check_memory=common.check_memory,
        start_time=click.get_current_context().obj or time.monotonic(),
    )
    with joined_group() as group, show_read_progress(not common.as_json):
        result = tune(request, common, _Display(), group)
    if common.as_json:
        print_json(result.to_json())
    else:
        _print_result(result)


def _print_result(result: TuneResult) -> None:
    def format_row(title: str, value: float | None, size_bytes: int) -> tuple[str, str, str]:
        return title, "" if value is None else f"{value:.6g}", format_size(size_bytes)

    baseline, first = result.trials[0], result.trials[result.members[0]]
    trials = ", ".join(map(str, dict.fromkeys(result.members)))
    title = (
        f"{len(result.members)} networks of trial(s) {trials}"
        if len(result.members) > 1
        else f"trial {trials}"
    )
    rows = [
        ("", result.metric, "weights"),
        format_row(
            "untouched file", result.baseline_value, baseline.sizes.weight_bytes if baseline.sizes else 0
        ),
        format_row(f"result: {title}", result.value, result.weight_bytes),
    ]
    print_result(table(rows) + "\n")
    print_result(f"trial {first.index} is {_format_settings(first)}")
    counts = ", ".join(
        f"{count} {status}" for status, count in Counter(each.status for each in result.trials).items()
    )
    print_result(f"{len(result.trials)} trial(s) in {result.seconds:.1f} s: {counts}")
    print_result(f"wrote {result.model} with its weights, {result.table.name} and {result.plot.name}")
