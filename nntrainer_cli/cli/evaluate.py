"""`nntrainer eval`."""

from collections.abc import Sequence
from pathlib import Path

import click

from nntrainer_cli.cli.options import FILE, Common, model_argument, run_options, weights_option
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result, table
from nntrainer_cli.cli.read_bar import show_read_progress
from nntrainer_cli.cli.summary import list_summary_rows
from nntrainer_cli.jobs.evaluate import evaluate, evaluation_workload
from nntrainer_cli.jobs.persistence.weights import find_trained_weights, trained_weights
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.tasks.metrics.metric import Metric


@click.command("eval")
@model_argument
@weights_option
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="Evaluate on this labelled data instead of the model's test or validation set.",
)
@click.option(
    "--report", type=FILE, help="Also write the metrics and their plots to this self-contained HTML page."
)
@click.option(
    "--exact-match",
    is_flag=True,
    help="Also generate each answer with a language model, and report the share that equals the expected one.",
)
@run_options
def command(
    common: Common,
    model: Path,
    weights: Path | None,
    data: Path | None,
    report: Path | None,
    exact_match: bool,
) -> None:
    """Score the weights on the test set, else on the validation set."""
    compiled = common.compile(model)
    target, memory_options = common.target(compiled), common.memory_options(compiled)
    start = trained_weights(compiled, weights)
    workload = evaluation_workload(compiled, memory_options, data, start.preprocessing).needing(
        *start.memory_overheads
    )
    if report:
        from nntrainer_cli.cli.page import reserve_page
        from nntrainer_cli.cli.report_page import write_report
        from nntrainer_cli.jobs.report import create_report, estimate_report_memory

        reserve_page(report, "--report", compiled, [weights, data, *common.plugins])
        workload = workload.needing(estimate_report_memory(compiled))
    if exact_match:
        from nntrainer_cli.jobs.exact_match import plan_exact_match

        plan = plan_exact_match(compiled, workload, target, memory_options)
    else:
        plan = make_plan(compiled, workload, target, memory_options)
    run = common.begin(plan, start)
    with show_read_progress(not common.as_json):
        if report:
            contents = create_report(run, data, exact_match)
            write_report(report, compiled, weights or find_trained_weights(compiled), data, contents)
            result, collection = contents.result, contents.collection
        else:
            result, collection = evaluate(run, data, exact_match=exact_match)
    if common.as_json:
        print_json(result.to_json())
    elif result.heads:
        _print_head(result, ())
        for name, metrics in collection.metrics.items():
            print_result(f"\n[{name}]")
            _print_head(result.heads[name], metrics)
    else:
        _print_head(result, *collection.metrics.values())


def _print_head(result: Metrics, metrics: Sequence[Metric]) -> None:
    rows = list(list_summary_rows(result, metrics))
    lines = table(row[:2] for row in rows).splitlines()
    for line, (_, _, baseline) in zip(lines, rows, strict=True):
        print_result(f"{line}  (baseline {baseline})" if baseline else line)
    for metric in metrics:
        for cells in metric.create_tables(result.values):
            print_result("\n" + table(cells))
        if note := metric.get_note(result.values):
            print_diagnostic(f"note: {note}")
