"""Reading by index. Indices are int32, and were checked where they entered."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.blocks import BLOCK, row_blocks
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Selection
from nntrainer_cli.ops.packed import decode
from nntrainer_cli.ops.shape import resized
from nntrainer_cli.ops.tensor import INDEX, Array, Shape, Spec, Tensor

#: Raw files hold indices as float32, which has every whole number up to this one.
MAX_VOCABULARY = 2**24
#: Indices handled at once. Each becomes up to five 64-bit numbers.
_INDEX_BLOCK = BLOCK // 8


def _find_fraction(x: Array) -> object:
    flat = x.reshape(-1)
    for start in range(0, flat.size, _INDEX_BLOCK):
        values = flat[start : start + _INDEX_BLOCK]
        if (fractions := values[values != np.floor(values)]).size:
            return fractions[0]
    return None


def index_error(
    x: Array, limit: int, location: str, truncate: bool = False, subject: str = "the data"
) -> InputError | None:
    """Return the error for a value of `x` that is out of range or, unless `truncate`, for one that is a fraction."""
    low, high = x.min(), x.max()
    invalid: object
    if not -1 < low <= high < limit:  # also for NaN
        invalid = high if low > -1 else low
    elif truncate or (invalid := _find_fraction(x)) is None:
        return None
    return InputError(
        f"{location}: {subject} holds the index {str(invalid).removesuffix('.0')}; "
        f"expected a whole number from 0 to {limit - 1}"
    )


@dataclass(frozen=True)
class ToIndices(Kernel):
    """Floats as indices. It stops, with a message led by `location`, at one that is not an integer from
    0 to limit - 1. A model input that only this kernel reads is fed as integers, and does without it.
    """

    limit: int
    location: str
    #: Whether a value is first rounded towards zero.
    truncate: bool = False
    differentiable = False

    def outputs(self, x: Tensor) -> list[Spec]:
        return [Spec(x.shape, INDEX)]

    def index_limits(self, x: Tensor) -> dict[int, int]:
        return {0: self.limit}

    def run(self, x: Array, indices: Array) -> None:
        if error := index_error(x, self.limit, self.location, self.truncate):
            raise error
        np.copyto(indices, x, casting="unsafe")


def as_indices(x: Tensor, limit: int, location: str, truncate: bool = False) -> Tensor:
    return x if x.dtype == INDEX else ToIndices(limit, location, truncate)(x)


@dataclass(frozen=True)
class TableKernel(Kernel):
    """Input 1 is a table [n, width], or a slice with its rows from `first` on. With an `encoding` it is bytes."""

    first: int = 0
    encoding: Encoding | None = None

    def reading_packed(self, encoding: Encoding) -> Self:
        return replace(self, encoding=encoding)

    def get_table_shape(self, table: Tensor | Array) -> Shape:
        return self.encoding.shape if self.encoding else table.shape


@dataclass(frozen=True)
class Lookup(TableKernel):
    """(indices [...], slice, others) -> y [..., width]: the row of each index that lies in the slice.

    For any other index it is that row of `others`, or zeros if that is None. Only the selected rows are decoded.
    """

    #: Whether the slice is the whole table, so that an index outside it is an error.
    strict: bool = False
    in_place = ((0, 2),)

    def outputs(self, indices: Tensor, table: Tensor, others: Tensor | None) -> list[Spec]:
        width = self.get_table_shape(table)[1]
        return [Spec((*indices.shape, width), np.float32 if self.encoding else table.dtype)]

    def count_batch_axes(self, indices: Tensor, table: Tensor, others: Tensor | None) -> dict[int, int]:
        return dict.fromkeys((0, 2), len(indices.shape))

    def index_limits(self, indices: Tensor, table: Tensor, others: Tensor | None) -> dict[int, int]:
        return {0: self.get_table_shape(table)[0]} if self.strict else {}

    def get_selection(self, indices: Tensor, table: Tensor, others: Tensor | None) -> Selection | None:
        """A slice after the first belongs to a large table, so it has only a small share of the indices."""
        height = self.get_table_shape(table)[0]
        is_sparse = indices.size <= (4 * max(height, self.first) if self.first else height // 8)
        is_separable = not self.encoding or self.encoding.can_split(height)
        return (
            Selection(table, range(self.first, self.first + height), indices)
            if is_sparse and is_separable
            else None
        )

    def run(self, indices: Array, table: Array, others: Array | None, y: Array) -> None:
        height, width = self.get_table_shape(table)
        for ys, index_column, fallback in row_blocks(y, indices.reshape(-1, 1), others):
            rows = index_column[:, 0] - self.first
            inside = (rows >= 0) & (rows < height)
            ys[...] = 0 if fallback is None else fallback
            if self.encoding:
                for position in np.flatnonzero(inside):
                    decode(self.encoding, table, int(rows[position]) * width, ys[position])
            else:
                ys[inside] = table[rows[inside]]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        """Slices do not overlap, so the rows of `others` that were replaced here lead to no other slice."""
        indices, table, _ = call.inputs
        return None, None if self.encoding else LookupGradient(self.first, table.shape[0])(indices, dy), dy


@dataclass(frozen=True)
class LookupGradient(Kernel):
    """(indices, dy) -> a slice of zeros, to whose rows those of dy are added in order."""

    first: int
    height: int

    def outputs(self, indices: Tensor, dy: Tensor) -> list[Spec]:
        return [dy.like(self.height, dy.shape[-1])]

    def run(self, indices: Array, dy: Array, table: Array) -> None:
        table.fill(0)
        for index, term in zip(indices.flat, dy.reshape(indices.size, -1), strict=True):
            if 0 <= (row := int(index) - self.first) < self.height:
                table[row] += term


def _sources(indices: Array, y: Array, axis: int) -> Iterator[tuple[tuple[Array, ...], Array]]:
    """Flat pieces of a gather's result, each with the coordinates that its elements come from."""
    indices, flat = np.broadcast_to(indices, y.shape), y.reshape(-1)
    for start in range(0, y.size, _INDEX_BLOCK):
        chunk = flat[start : start + _INDEX_BLOCK]
        at = np.unravel_index(np.arange(start, start + chunk.size), y.shape)
        yield (*at[:axis], indices[at].astype(np.intp), *at[axis + 1 :]), chunk


@dataclass(frozen=True)
class Gather(Kernel):
    """For axis 1, y[n, i, j, k] = x[n, indices[n, i, j, k], j, k]. Indices repeat along axes of size 1."""

    axis: int

    def outputs(self, x: Tensor, indices: Tensor) -> list[Spec]:
        return [resized(x, self.axis, indices.shape[self.axis])]

    def index_limits(self, x: Tensor, indices: Tensor) -> dict[int, int]:
        return {1: x.shape[self.axis]}

    def run(self, x: Array, indices: Array, y: Array) -> None:
        for source, chunk in _sources(indices, y, self.axis):
            chunk[...] = x[source]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, indices = call.inputs
        return [GatherGradient(self.axis, x.shape)(dy, indices)]


@dataclass(frozen=True)
class GatherGradient(Kernel):
    axis: int
    shape: Shape

    def outputs(self, dy: Tensor, indices: Tensor) -> list[Spec]:
        return [dy.like(*self.shape)]

    def index_limits(self, dy: Tensor, indices: Tensor) -> dict[int, int]:
        return {1: self.shape[self.axis]}

    def run(self, dy: Array, indices: Array, dx: Array) -> None:
        dx.fill(0)
        for source, chunk in _sources(indices, dy, self.axis):
            np.add.at(dx, source, chunk)
