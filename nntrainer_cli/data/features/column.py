"""The features of single columns, which a `TableFeature` joins into one input."""

from collections import Counter
from typing import Any

import numpy as np

from nntrainer_cli.data.features.column_transforms import ColumnTransform, Identity, PiecewiseLinear
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array


class ColumnFeature:
    """Stores one float64 for each row, NaN if it is missing, and encodes it as `width` values. This one is a number."""

    width = 1
    #: How many of the encoded values, from the first, are normalized.
    normalized_width = 1
    #: Whether the cells are numbers, which the table parses for all such columns at once.
    is_number = True
    is_datetime = False
    #: See `EncodeColumns.requires_float64`.
    requires_float64 = False

    def __init__(self, name: str) -> None:
        self.name = name

    def parse(self, batch: SourceBatch) -> Array:
        raise NotImplementedError

    def parse_cell(self, cell: str) -> float:
        """As `parse`, for one cell. It gives no warning, and its InputError has no location."""
        raise NotImplementedError

    def warns_about(self, value: float) -> bool:
        """Whether `parse` would warn about a cell that is stored as `value`."""
        return False

    def resolve_values(self, values: Array) -> None:
        """Replace stored values, in place, by those that the transforms read."""

    def get_transforms(self, index: int) -> list[ColumnTransform]:
        """Return the transforms of this column, which is column `index` of a stored row."""
        return [Identity(index)] * self.normalized_width

    def get_state(self) -> dict[str, Any]:
        return {}


def _limit_repeats(ordered: list[float], bin_count: int) -> list[float]:
    """Drop copies from the ascending `ordered` until no value is more frequent than one of `bin_count` bins holds."""
    counts = Counter(ordered)
    limit = max(counts.values())
    while (bin_size := max(sum(min(count, limit) for count in counts.values()) // bin_count, 1)) < limit:
        limit = bin_size
    return [value for value, count in counts.items() for _ in range(min(count, limit))]


class BinnedFeature(ColumnFeature):
    """The number, then a value for each quantile interval, which rises from -0.5 to 0.5 across it.

    A sum of those is any piecewise linear function, so a network finds thresholds as readily as a tree does.
    """

    def __init__(
        self, name: str, bin_count: int, edges: tuple[float, ...] | None, is_balanced: bool = False
    ) -> None:
        super().__init__(name)
        self.width, self.edges, self._is_balanced = 1 + bin_count, edges, is_balanced

    def fit(self, values: Array) -> None:
        """Choose intervals that hold about equally many of `values`, ignoring NaN."""
        ordered, bin_count = sorted(values[~np.isnan(values)].tolist()), self.width - 1
        if self._is_balanced and ordered:
            ordered = _limit_repeats(ordered, bin_count)
        edges = {ordered[(len(ordered) - 1) * step // bin_count] for step in range(bin_count + 1) if ordered}
        self.edges = tuple(sorted(edges))

    def get_transforms(self, index: int) -> list[ColumnTransform]:
        return [Identity(index), PiecewiseLinear(index, self.width - 1, self.edges or ())]

    def get_state(self) -> dict[str, Any]:
        return {"edges": self.edges}
