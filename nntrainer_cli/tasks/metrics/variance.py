"""Comparing a regression with the mean of its labels: R², and the errors of that mean."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK, row_blocks
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals


class RSquared(Metric):
    """The mean of the R² of a sample's `output_count` values. More than `BLOCK` of them are pooled into one.

    As in scikit-learn, an output whose label is constant scores 1 if it is exact, and otherwise 0.
    """

    scalars = (Scalar("r2", "R2", ".4f", "max", is_secondary=True),)
    joins_batches = True

    def __init__(self, output_count: int) -> None:
        self.row_count = 0
        #: For each output: the labels' mean, their squared deviations from it, and the squared errors.
        self.means, self.deviations, self._errors = np.zeros(
            (3, output_count if output_count <= BLOCK else 1)
        )

    def _add(self, row_count: int, means: Array, deviations: Array, errors: Array) -> None:
        """Chan's update, which stays accurate for labels whose mean is far larger than their spread."""
        total = self.row_count + row_count
        shift, fraction = means - self.means, row_count / max(total, 1)
        self.deviations += deviations + shift**2 * self.row_count * fraction
        self.means += shift * fraction
        self._errors += errors
        self.row_count = total

    def update(self, batch: Batch) -> None:
        shape = -1, len(self.means)
        for outputs, block in row_blocks(batch.outputs.reshape(shape), batch.labels.reshape(shape)):
            labels = block.astype(np.float64)
            means = labels.mean(axis=0)
            deviations, errors = ((labels - means) ** 2).sum(axis=0), ((labels - outputs) ** 2).sum(axis=0)
            self._add(len(labels), means, deviations, errors)

    def merge(self, other: Self) -> None:
        self._add(other.row_count, other.means, other.deviations, other._errors)

    def compute(self, totals: Totals) -> dict[str, Any]:
        if self.row_count < 2:
            return {}
        unexplained = np.divide(
            self._errors, self.deviations, out=np.sign(self._errors), where=self.deviations > 0
        )
        return {"r2": 1 - float(unexplained.mean()), "baseline": {"r2": float((self.deviations == 0).mean())}}

    def estimate_memory(self) -> int:
        return 8 * self.means.nbytes


class MeanBaseline(Metric):
    """The MAE and RMSE of predicting the means that `r_squared` found, times `std`. It reads the labels again."""

    reads_outputs = False

    def __init__(
        self, r_squared: RSquared, std: Sequence[float], read_labels: Callable[[], Iterable[Array]]
    ) -> None:
        self._r_squared, self._std, self._read_labels = (
            r_squared,
            np.resize(std or 1.0, len(r_squared.means)),
            read_labels,
        )

    def compute(self, totals: Totals) -> dict[str, Any]:
        means, row_count = self._r_squared.means, self._r_squared.row_count
        absolute, is_dense = np.zeros(len(means)), False
        for chunk in self._read_labels():
            is_dense = True
            for (labels,) in row_blocks(chunk.reshape(-1, len(means))):
                absolute += np.abs(labels - means).sum(axis=0)
        mae = float((absolute * self._std).mean()) / row_count
        rmse = math.sqrt((self._r_squared.deviations * self._std**2).mean() / row_count)
        return {"baseline": {"mae": mae, "rmse": rmse} if is_dense else {"rmse": rmse}}
