"""The mean absolute error and the root mean squared error."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Table, Totals


class Errors(Metric):
    """In the labels' own units, that is, times `std`. With the `columns` of a table, also the errors of each."""

    scalars = (Scalar("mae", "MAE", goal="min"), Scalar("rmse", "RMSE", goal="min"))

    def __init__(self, columns: Sequence[str] = (), std: Sequence[float] = ()) -> None:
        self._columns = columns
        self._std = std or 1.0
        self._count = 0
        #: For each column, the sums of the absolute and of the squared errors.
        self._sums = np.zeros((2, len(columns) or len(std) or 1))

    def update(self, batch: Batch) -> None:
        column_count, pair = self._sums.shape[1], [batch.outputs, batch.labels]
        if column_count > 1:
            pair = [array.reshape(len(array), -1) for array in pair]
        for outputs, labels in row_blocks(*pair):
            errors = np.abs(outputs.astype(np.float64) - labels).reshape(-1, column_count) * self._std
            self._sums[0] += errors.sum(axis=0)
            self._sums[1] += (errors**2).sum(axis=0)
            self._count += len(errors)

    def merge(self, other: Self) -> None:
        self._sums += other._sums
        self._count += other._count

    def compute(self, totals: Totals) -> dict[str, Any]:
        absolute, squared = self._sums / self._count
        labels = {
            name: {"mae": float(absolute[index]), "rmse": math.sqrt(squared[index])}
            for index, name in enumerate(self._columns)
        }
        return {"mae": float(absolute.mean()), "rmse": math.sqrt(squared.mean()), "labels": labels or None}

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        labels = result.get("labels", {}).items()
        if rows := [(name, f"{each['mae']:.6g}", f"{each['rmse']:.6g}") for name, each in labels]:
            yield [("label", "MAE", "RMSE"), *rows]
