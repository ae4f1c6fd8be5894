"""Weights as functions of other weights. They are computed a chunk at a time, so none is ever whole in memory.

Each element depends on its index alone, so neither the chunk size nor a budget changes a value.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nntrainer_cli.formats.sources import CHUNK, WeightSource, array_source
from nntrainer_cli.ops.tensor import Array, Shape


@dataclass(frozen=True, eq=False)
class LazyWeight:
    shape: Shape
    source: WeightSource

    @staticmethod
    def from_array(values: Array) -> LazyWeight:
        return LazyWeight(values.shape, array_source(values.astype(np.float32)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_all(self) -> Array:
        """For vectors and LoRA factors, which are small."""
        return np.asarray(self.source(0, self.size), np.float64).reshape(self.shape)

    def read_rows(self) -> Iterator[tuple[slice, Array]]:
        """Yield ranges of the first axis, each with its values as a matrix of about CHUNK elements or one row."""
        row_size = self.size // self.shape[0]
        step = max(1, CHUNK // row_size)
        for start in range(0, self.shape[0], step):
            rows = slice(start, min(start + step, self.shape[0]))
            yield rows, self.source(start * row_size, (rows.stop - start) * row_size).reshape(-1, row_size)

    def expand_channels(self, values: Array, axis: int, start: int, count: int) -> Array:
        """Return, for `count` elements from `start` on, the entry of `values` for their index along `axis`."""
        stride = math.prod(self.shape[axis:][1:])
        first, skipped = divmod(start, stride)
        channels = np.arange(first, (start + count - 1) // stride + 1) % len(values)
        if stride >= count:
            return values[channels[(np.arange(skipped, skipped + count) // stride)]]
        return values[channels].repeat(stride)[skipped : skipped + count]

    def scale_channels(self, factors: Array, axis: int) -> LazyWeight:
        factors = factors.astype(np.float32)

        def read(start: int, count: int) -> Array:
            values: Array = self.source(start, count) * self.expand_channels(factors, axis, start, count)
            return values

        return LazyWeight(self.shape, read)

    def scale_groups(self, factors: Array) -> LazyWeight:
        """For the filter of a grouped convolution. `factors` has a row for each group, and a column for each input."""
        factors = factors.astype(np.float32)
        kernel_size, group_size = math.prod(self.shape[2:]), self.shape[0] // len(factors)

        def read(start: int, count: int) -> Array:
            filters, inputs = np.divmod(np.arange(start, start + count) // kernel_size, self.shape[1])
            values: Array = self.source(start, count) * factors[filters // group_size, inputs]
            return values

        return LazyWeight(self.shape, read)

    def add_product(self, left: LazyWeight, right: LazyWeight, scale: float, transposed: bool) -> LazyWeight:
        """Return this matrix plus `scale` times `left` @ `right`, or with `transposed` times `right`.T @ `left`."""

        def read(start: int, count: int) -> Array:
            factors = _read_factors(left, right)
            row_factors, column_factors = (
                (factors[1], factors[0]) if transposed else (factors[0].T, factors[1])
            )
            rows, columns = np.divmod(np.arange(start, start + count), self.shape[1])
            total = np.zeros(count)
            for row_factor, column_factor in zip(row_factors, column_factors, strict=True):
                total += row_factor[rows] * column_factor[columns]
            values: Array = (self.source(start, count) + scale * total).astype(np.float32)
            return values

        return LazyWeight(self.shape, read)


@lru_cache(maxsize=1)
def _read_factors(left: LazyWeight, right: LazyWeight) -> tuple[Array, Array]:
    return left.read_all(), right.read_all()
