"""A column that its file stores as numbers, so that they need no parsing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.ops.tensor import Array


class FloatColumn(ByteColumn):
    """`values` are float64, and NaN where a cell is missing. `format_values` gives their text, if that is ever read."""

    def __init__(self, values: Array, format_values: Callable[[Array], ByteColumn]) -> None:
        self.values, self.format_values = values, format_values

    def __getattr__(self, name: str) -> Any:
        """Fill the fields of `ByteColumn` on first use."""
        if name not in ("buffer", "starts", "ends"):
            raise AttributeError(name)
        cells = self.format_values(self.values)
        self.buffer, self.starts, self.ends = cells.buffer, cells.starts, cells.ends
        return getattr(self, name)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return FloatColumn(self.values[index], self.format_values)
        return super().__getitem__(index)

    @staticmethod
    def join(columns: Sequence[FloatColumn]) -> FloatColumn:
        """`columns` must share their `format_values`."""
        return FloatColumn(np.concatenate([each.values for each in columns]), columns[0].format_values)

    @staticmethod
    def join_adjacent(columns: Iterable[Any]) -> Iterator[Column]:
        """Yield `columns`, with those that share a `format_values` and are adjacent as one, to be formatted at once."""
        for format_values, group in groupby(columns, lambda each: getattr(each, "format_values", None)):
            if format_values:
                yield FloatColumn.join(list(group))
            else:
                yield from group
