"""The summary of one head's metrics, for the terminal and for the report."""

from collections.abc import Iterator, Sequence

from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.tasks.metrics.metric import Metric


def list_summary_rows(result: Metrics, metrics: Sequence[Metric]) -> Iterator[tuple[str, str, str]]:
    """Yield each number's title, its value, and its baseline or an empty string."""
    yield "samples", str(result.samples), ""
    if result.skipped_rows:
        yield "skipped rows", str(result.skipped_rows), ""
    yield "loss", f"{result.loss:.6g}", ""
    baseline = result.baseline or {}
    for scalar in (scalar for metric in metrics for scalar in metric.scalars if scalar.name in result.values):
        reference = format(baseline[scalar.name], scalar.format) if scalar.name in baseline else ""
        yield scalar.title, format(result.values[scalar.name], scalar.format), reference
