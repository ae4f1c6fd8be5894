"""Where the elements of a sample lie in its buffer, so that reshapes and permutes move nothing until they must."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.tensor import Shape, Tensor

#: Of a permute that every engine and exporter has, besides the batch axis.
_MAX_PERMUTED_AXES = 3


class Axis(NamedTuple):
    size: int
    stride: int


@dataclass(frozen=True)
class Layout:
    """Going through `axes` in row-major order gives the buffer offsets of the elements in their declared order.

    No axis has the size 1, and no neighbours could be merged, so equal layouts compare equal.
    """

    axes: tuple[Axis, ...]

    @staticmethod
    def merge_axes(axes: Iterable[Axis]) -> Layout:
        merged: list[Axis] = []
        for size, stride in axes:
            if merged and merged[-1].stride == size * stride:
                merged[-1] = Axis(merged[-1].size * size, stride)
            elif size > 1:
                merged.append(Axis(size, stride))
        return Layout(tuple(merged))

    @staticmethod
    def create(shape: Shape, order: Sequence[int] | None = None) -> Layout:
        """Return the layout of a sample of `shape` whose axes are stored in `order`, by default as declared."""
        order = order or range(len(shape))
        strides = {
            axis: math.prod(shape[later] for later in order[at + 1 :]) for at, axis in enumerate(order)
        }
        return Layout.merge_axes(Axis(size, strides[axis]) for axis, size in enumerate(shape))

    @property
    def is_contiguous(self) -> bool:
        return len(self.axes) <= 1

    def split_axes(self, shape: Shape) -> list[list[Axis]] | None:
        """Return the axes that make up each axis of `shape`, or None if a boundary does not divide one."""
        remaining, groups = list(reversed(self.axes)), []
        for size in shape:
            group = []
            while size > 1:
                axis = remaining.pop()
                if axis.size > size and axis.size % size == 0:
                    remaining.append(Axis(axis.size // size, axis.stride))
                    axis = Axis(size, axis.stride * remaining[-1].size)
                if size % axis.size:
                    return None
                group.append(axis)
                size //= axis.size
            groups.append(group)
        return groups

    def permute(self, shape: Shape, order: Sequence[int]) -> Layout | None:
        """Return the layout of the sample, seen as `shape`, with its axes in `order`; None if no layout has that."""
        if Permute(tuple(order)).is_reshape(shape):
            return self
        groups = self.split_axes(shape)
        return (
            None if groups is None else Layout.merge_axes(axis for index in order for axis in groups[index])
        )

    def get_stored_order(self) -> tuple[int, ...]:
        """Return the indices of `axes`, from the outermost in the buffer to the innermost."""
        return tuple(sorted(range(len(self.axes)), key=lambda index: -self.axes[index].stride))

    def get_shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)


def trace_declared_order(x: Tensor, layout: Layout) -> Tensor:
    """Trace the permutes that put the samples of `x`, which have `layout`, in their declared order."""
    order, sizes = list(layout.get_stored_order()), layout.get_shape()
    outer_size, first = x.shape[0], 0
    while len(order) > _MAX_PERMUTED_AXES:
        if position := order.index(first):
            skipped_size = math.prod(sizes[index] for index in order[:position])
            x = Permute((0, 2, 1, 3))(x.reshape(outer_size, skipped_size, sizes[first], -1))
        order.remove(first)
        outer_size *= sizes[first]
        first += 1
    if order == sorted(order):
        return x
    stored = x.reshape(outer_size, *(sizes[index] for index in order))
    return Permute((0, *(1 + index - first for index in order))).inverse()(stored)
