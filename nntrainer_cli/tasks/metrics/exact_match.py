"""The share of generated answers that equal the expected ones."""

from typing import Any

from nntrainer_cli.tasks.metrics.metric import Metric, Scalar, Totals


class ExactMatch(Metric):
    """It presents a count that generation has made, since no batch has it."""

    scalars = (Scalar("exact_match", "exact match", ".2%", goal="max"),)
    reads_outputs = False

    def __init__(self, match_count: int) -> None:
        self._match_count = match_count

    def compute(self, totals: Totals) -> dict[str, Any]:
        return {"exact_match": self._match_count / totals.sample_count}
