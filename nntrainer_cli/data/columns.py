"""Batches of named columns: what a source reads from a file, and what a task decodes from a model's outputs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array, Shape

#: One value per row: Python objects, such as the cells of a CSV file, or an array whose first axis is the row.
type Column = Sequence[Any] | Array


def factorize_values[T: Hashable](values: Sequence[T]) -> tuple[list[T], Array]:
    """Return the distinct `values` in the order of their first occurrences, and each value's index among them."""
    indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
    if len(indices) == 1:
        return list(indices), np.zeros(len(values), np.intp)
    return list(indices), np.fromiter(map(indices.__getitem__, values), np.intp, len(values))


@dataclass(frozen=True)
class ColumnSpec:
    name: str
    #: The name of a NumPy dtype, or `str` for text.
    dtype: str = "str"
    #: The shape of one value.
    shape: Shape = ()


@dataclass(frozen=True)
class Schema:
    """The columns of a batch, in order."""

    columns: tuple[ColumnSpec, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


@dataclass
class ColumnBatch:
    """Consecutive rows, stored by column. Every column has `row_count` values."""

    columns: Mapping[str, Column]
    row_count: int

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]
