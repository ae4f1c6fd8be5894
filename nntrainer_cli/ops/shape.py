"""Joining and cutting along one axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor, split_shape


def resized(x: Tensor, axis: int, size: int) -> Spec:
    """A request like x, but for the size of one axis."""
    return x.like(*x.shape[:axis], size, *x.shape[axis + 1 :])


def _range(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def _describe_copy(
    axis: int, size: int, x: Tensor | None, x_start: int, y: Tensor, y_start: int
) -> dict[str, Any]:
    """A copy of `size` positions of `axis`, as one of `count` columns between two matrices. Without `x`, of zeros."""
    rows, y_size, inner = split_shape(y.shape, axis)
    source = {"x": x, "x_width": (x.shape[axis] if x else size) * inner, "x_start": x_start * inner}
    target = {"y": y, "y_width": y_size * inner, "y_start": y_start * inner}
    return {"rows": rows, "count": size * inner, **source, **target}


@dataclass(frozen=True)
class _Parts(Kernel):
    """A tensor seen as consecutive parts of `sizes` along `axis`."""

    axis: int
    sizes: tuple[int, ...]

    def get_ranges(self) -> Iterator[tuple[int, int]]:
        return pairwise(accumulate(self.sizes, initial=0))

    def views(self, whole: Array) -> Iterator[Array]:
        return (_range(whole, self.axis, start, stop) for start, stop in self.get_ranges())


class Concat(_Parts):
    """Joins the parts. One that is None counts as zeros."""

    along_axis = True

    def outputs(self, *parts: Tensor | None) -> list[Spec]:
        return [resized(next(filter(None, parts)), self.axis, sum(self.sizes))]

    def get_copies(self, *tensors: Tensor) -> Iterator[dict[str, Any]]:
        *parts, y = tensors
        for part, (start, stop) in zip(parts, self.get_ranges(), strict=True):
            if start < stop:
                yield _describe_copy(self.axis, stop - start, part, 0, y, start)

    def run(self, *arrays: Array) -> None:
        *parts, y = arrays
        for view, part in zip(self.views(y), parts, strict=True):
            view[...] = 0 if part is None else part

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return split(dy, self.axis, self.sizes)


class Split(_Parts):
    """Gives each part."""

    def outputs(self, x: Tensor) -> list[Spec]:
        return [resized(x, self.axis, size) for size in self.sizes]

    def get_copies(self, x: Tensor, *parts: Tensor) -> Iterator[dict[str, Any]]:
        for part, (start, stop) in zip(parts, self.get_ranges(), strict=True):
            yield _describe_copy(self.axis, stop - start, x, start, part, 0)

    def count_batch_axes(self, x: Tensor) -> dict[int, int]:
        return {0: self.axis}

    def run(self, x: Array, *parts: Array) -> None:
        for view, part in zip(self.views(x), parts, strict=True):
            np.copyto(part, view)

    def gradient(self, call: Call, *parts: Tensor | None) -> Gradients:
        return [Concat(self.axis, self.sizes)(*parts)]


@dataclass(frozen=True)
class Slice(Kernel):
    """Positions `start` up to but not including `stop` of one axis."""

    axis: int
    start: int
    stop: int
    along_axis = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [resized(x, self.axis, self.stop - self.start)]

    def get_copies(self, x: Tensor, y: Tensor) -> Iterator[dict[str, Any]]:
        yield _describe_copy(self.axis, self.stop - self.start, x, self.start, y, 0)

    def run(self, x: Array, y: Array) -> None:
        np.copyto(y, _range(x, self.axis, self.start, self.stop))

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        sizes = (self.start, self.stop - self.start, call.inputs[0].shape[self.axis] - self.stop)
        return [Concat(self.axis, sizes)(None, dy, None)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else Concat(axis, tuple(part.shape[axis] for part in parts))(*parts)


def split(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
    return [x] if len(sizes) == 1 else list(Split(axis, tuple(sizes)).emit(x))
