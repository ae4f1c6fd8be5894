"""The cross entropy of the predicted probabilities, without label smoothing, class weights or regularisers."""

from typing import Any, Self

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals

#: The lower bound of a probability, as in scikit-learn. It caps one term near 36.04.
_MIN_PROBABILITY = float(np.finfo(np.float64).eps)


def _sum_cross_entropy(probabilities: Array, labels: Array | float) -> float:
    return -float((labels * np.log(np.maximum(probabilities, _MIN_PROBABILITY))).sum())


class LogLoss(Metric):
    """Each row is one distribution, or with `is_binary` each value is. The baseline predicts the mean label."""

    scalars = (Scalar("log_loss", "log loss", goal="min", is_secondary=True),)
    joins_batches = True

    def __init__(self, width: int, is_binary: bool) -> None:
        self._is_binary = is_binary
        self._total, self._row_count = 0.0, 0
        self._label_sums = np.zeros(width)

    def update(self, batch: Batch) -> None:
        for outputs, labels in row_blocks(batch.outputs, batch.labels):
            probabilities = outputs.astype(np.float64)
            if self._is_binary:
                self._total += _sum_cross_entropy(probabilities, labels)
                self._total += _sum_cross_entropy(1 - probabilities, 1 - labels)
                self._label_sums += labels.sum(axis=0, dtype=np.float64)
                self._row_count += len(labels)
                continue
            # Several sigmoids that stand for exclusive classes do not add up to 1.
            sums = np.maximum(np.einsum("ij->i", probabilities), np.finfo(np.float64).tiny)
            if labels.dtype == INDEX:
                self._total += _sum_cross_entropy(probabilities[np.arange(len(sums)), labels[:, 0]] / sums, 1)
                np.add.at(self._label_sums, labels[:, 0], 1.0)
                self._row_count += len(labels)
            else:
                self._total += _sum_cross_entropy(probabilities / sums[:, None], labels)
                self._label_sums += labels.sum(axis=0, dtype=np.float64)
                self._row_count += int(labels.any(axis=1).sum())

    def merge(self, other: Self) -> None:
        self._total += other._total
        self._row_count += other._row_count
        self._label_sums += other._label_sums

    def compute(self, totals: Totals) -> dict[str, Any]:
        if not self._row_count:
            return {}
        priors, term_count = self._label_sums / self._row_count, 1
        if self._is_binary:
            priors, term_count = np.concatenate([priors, 1 - priors]), len(priors)
        return {
            "log_loss": self._total / (self._row_count * term_count),
            "baseline": {"log_loss": abs(_sum_cross_entropy(priors, priors)) / term_count},
        }

    def estimate_memory(self) -> int:
        return 8 * self._label_sums.nbytes
