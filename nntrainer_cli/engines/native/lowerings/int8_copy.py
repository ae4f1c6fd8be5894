"""Reordering, joining, cutting and padding int8 tensors, as copies between their regions."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.errors import InternalError
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.int8_image import Int8DepthToSpace, Int8Pad
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.shape import Concat, Slice, Split
from nntrainer_cli.ops.tensor import Tensor

#: The axes of csrc/int8_copy.c after the first.
_INNER_AXIS_COUNT = 3
#: From so many contiguous bytes on, a block copy is faster than a strided loop.
_MIN_CONTIGUOUS_BYTES = 8


class _Region(NamedTuple):
    tensor: Tensor
    start: int
    sizes: Sequence[int]
    strides: Sequence[int]


class _Axis(NamedTuple):
    size: int
    x_stride: int
    y_stride: int


def _select_region(tensor: Tensor, slices: Sequence[slice] = ()) -> _Region:
    """Return the region that `slices` select on the leading axes of `tensor`."""
    start, sizes, strides = 0, [], []
    for axis, (size, part) in enumerate(zip_longest(tensor.shape, slices)):
        indices, stride = range(size)[part or slice(None)], math.prod(tensor.shape[axis + 1 :])
        start += indices.start * stride
        sizes.append(len(indices))
        strides.append(indices.step * stride)
    return _Region(tensor, start, sizes, strides)


def _merge_axes(axes: Sequence[_Axis]) -> list[_Axis]:
    """Drop axes of size 1, and join neighbours that both tensors hold as one."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.size > 1):
        if merged and merged[-1][1:] == (axis.size * axis.x_stride, axis.size * axis.y_stride):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _copy_region(x: _Region, y: _Region) -> Launch:
    """The first axis stays the outermost. The innermost is a contiguous one or, failing that, the longest."""
    first, *others = map(_Axis, y.sizes, x.strides, y.strides, strict=True)
    axes = _merge_axes(others)
    if len(axes) > _INNER_AXIS_COUNT:
        raise InternalError(f"cannot copy an int8 region of the shape {y.sizes}")
    if axes and not (axes[-1][1:] == (1, 1) and axes[-1].size >= _MIN_CONTIGUOUS_BYTES):
        axes.append(axes.pop(axes.index(max(axes))))
    axes = [first, *[_Axis(1, 0, 0)] * (_INNER_AXIS_COUNT - len(axes)), *axes]
    return Launch(
        "int8_copy",
        **{
            f"{name}{index}": value
            for index, axis in enumerate(axes)
            for name, value in axis._asdict().items()
        },
        **named("x x_count x_start", (x.tensor, x.tensor.size, x.start)),
        **named("y y_count y_start", (y.tensor, y.tensor.size, y.start)),
    )


def lower_permute(kernel: Permute, x: Tensor, y: Tensor) -> Launch:
    source = _select_region(x)
    strides = [source.strides[axis] for axis in kernel.axes]
    return _copy_region(source._replace(strides=strides), _select_region(y))


def lower_broadcast(x: Tensor, y: Tensor) -> Launch:
    source = _select_region(x)
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, source.strides, strict=True)]
    return _copy_region(source._replace(strides=strides), _select_region(y))


def lower_parts(kernel: Concat | Split | Slice, *tensors: Tensor) -> list[Launch]:
    """A part of a `Concat` that is None has the code 0."""

    def select_part(whole: Tensor, start: int, stop: int) -> _Region:
        return _select_region(whole, [*[slice(None)] * kernel.axis, slice(start, stop)])

    if isinstance(kernel, Slice):
        x, y = tensors
        return [_copy_region(select_part(x, kernel.start, kernel.stop), _select_region(y))]
    if isinstance(kernel, Split):
        x, *parts = tensors
        return [
            _copy_region(select_part(x, *indices), _select_region(part))
            for part, indices in zip(parts, kernel.get_ranges(), strict=True)
        ]
    *parts, y = tensors
    # The largest part is copied first, so that y can overlap it. Short runs are not copied in their order.
    present = [(part, indices) for part, indices in zip(parts, kernel.get_ranges(), strict=True) if part]
    present.sort(key=lambda pair: -pair[0].size)
    copies = [_copy_region(_select_region(part), select_part(y, *indices)) for part, indices in present]
    if present and (run_bytes := math.prod(present[0][0].shape[kernel.axis :])) >= _MIN_CONTIGUOUS_BYTES:
        copies[0].allow_overlap("y", "x", y.size - present[0][0].size + run_bytes)
    return copies if all(parts) else [Launch("int8_fill", count=y.size, code=0, y=y), *copies]


@implements(Int8Pad, any_type=True)
def _lower_pad(kernel: Int8Pad, x: Tensor, y: Tensor) -> list[Launch]:
    return [
        Launch("int8_fill", count=y.size, code=kernel.code, y=y),
        _copy_region(_select_region(x), _select_region(y, kernel.get_interior(x.shape))),
    ]


@implements(Int8DepthToSpace, any_type=True)
def _lower_depth_to_space(kernel: Int8DepthToSpace, x: Tensor, y: Tensor) -> list[Launch]:
    return [
        _copy_region(_select_region(x, x_slices), _select_region(y, y_slices))
        for x_slices, y_slices in kernel.get_regions(y.shape[3])
    ]
