"""Operators that view, reorder, join, cut, pad and reduce."""

import math
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from nntrainer_cli.interchange.ir.node import MAX_MADE_ELEMENTS, Value, require
from nntrainer_cli.interchange.ir.shapes import cut, join, pad, reduce, take, transpose
from nntrainer_cli.interchange.tflite.int8 import get_data_tensors, get_quantization
from nntrainer_cli.interchange.tflite.node import Node, converts, held, held_order, plain, plain_shape

#: The position of an input that gives the result's shape. Where it is computed, the shape that the file states counts.
SHAPE_INPUTS = {"RESHAPE": 1, "TRANSPOSE_CONV": 0}
_REDUCTIONS: dict[str, Literal["mean", "sum", "max"]] = {"MEAN": "mean", "SUM": "sum", "REDUCE_MAX": "max"}


def _viewed(node: Node, x: Value, shape: list[int]) -> Value:
    size = math.prod(x.shape)
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = size // -math.prod(shape)
    if math.prod(shape) != size or min(shape, default=1) < 1:
        raise ValueError(f"cannot view {size} values as {shape[:8]}")
    return x if tuple(shape) == plain_shape(x.shape) else held(node.name, plain(x).view(shape))


@converts("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def _view(node: Node) -> Value:
    x, shape = node.value(), list(plain_shape(node.value().shape))
    node.stays_within = True
    if node.kind == "EXPAND_DIMS":
        (axis,) = node.integers(1)
        shape.insert(range(len(shape) + 1)[axis], 1)
    elif node.kind == "RESHAPE" and any(node.inputs[1:]):
        shape = node.integers(1)
    elif node.kind == "RESHAPE" and node.has_options and not any(node.operator.inputs[1:]):
        options = node.options("ReshapeOptions")
        shape = options.NewShapeAsNumpy()[:8].tolist() if options.NewShapeLength() else []
    elif node.kind == "SQUEEZE":
        options = node.options("SqueezeOptions") if node.has_options else None
        axes = options.SqueezeDimsAsNumpy()[:8].tolist() if options and options.SqueezeDimsLength() else []
        dropped = {range(len(shape))[axis] for axis in axes}
        shape = [size for axis, size in enumerate(shape) if (axis not in dropped if axes else size != 1)]
    else:
        shape = list(node.operator.outputs[0].shape)
    return _viewed(node, x, shape)


@converts("TRANSPOSE")
def _transpose(node: Node) -> Value:
    x = node.value()
    node.stays_within = True
    return transpose(node.name, x, held_order([node.axis(axis) for axis in node.integers(1)]))


@converts("CONCATENATION")
def _concatenation(node: Node) -> Value:
    options = node.options("ConcatenationOptions")
    node.fuse(options)
    node.stays_within = all(isinstance(each, Value) for each in node.inputs)
    return join(node.name, node.get_rounded_operands(), node.axis(options.Axis()))


@converts("PAD", "PADV2")
def _pad(node: Node) -> Value:
    x, amounts = node.value(), node.integers(1)
    if len(amounts) != 2 * len(x.shape):
        raise ValueError(f"{len(amounts)} amounts for {len(x.shape)} axes")
    fill = float(np.asarray(node.stored(2)).item()) if any(node.inputs[2:]) else 0.0
    node.stays_within = fill == 0  # every quantised range holds 0
    create_border = partial(node.round_constant, tensor=node.operator.inputs[0])
    return pad(node.name, x, held_order(amounts[::2]), held_order(amounts[1::2]), fill, create_border)


@converts("SLICE")
def _slice(node: Node) -> Value:
    x, starts, sizes = node.value(), held_order(node.integers(1)), held_order(node.integers(2))
    node.stays_within = True
    for axis, (whole, start, size) in enumerate(zip(x.shape, starts, sizes, strict=True)):
        stop = whole if size == -1 else start + size
        if start < 0 or stop > whole:
            raise ValueError(f"it reads beyond an axis of {whole} positions")
        x = cut(node.name, x, axis, start, stop)
    return x


@converts("STRIDED_SLICE")
def _strided_slice(node: Node) -> Value:
    x, options, dropped = node.value(), node.options("StridedSliceOptions"), []
    require(
        not (options.EllipsisMask() or options.NewAxisMask() or options.Offset()),
        "an ellipsis, a new axis or offsets",
    )
    node.stays_within = True
    for index, (start, stop, step) in enumerate(zip(*map(node.integers, (1, 2, 3)), strict=True)):
        axis, bit = node.axis(index), 1 << index
        ends = None if options.BeginMask() & bit else start, None if options.EndMask() & bit else stop
        kept = range(x.shape[axis])[ends[0] : ends[1] : step]
        if options.ShrinkAxisMask() & bit:
            require(step > 0, "a single position that is taken backwards")
            kept = range(first := range(x.shape[axis])[ends[0] or 0], first + 1)
            dropped.append(index)
        require(len(kept) <= MAX_MADE_ELEMENTS, "so long a slice")
        x = take(node.name, x, axis, np.arange(kept.start, kept.stop, kept.step))
    return _viewed(node, x, [size for axis, size in enumerate(plain_shape(x.shape)) if axis not in dropped])


@converts("SPLIT")
def _split(node: Node) -> list[Value]:
    x, (number,), count = node.value(1), node.integers(0), len(node.operator.outputs)
    axis = node.axis(number, 1)
    node.stays_within = True
    if x.shape[axis] % count:
        raise ValueError(f"cannot cut {x.shape[axis]} positions into {count} equal parts")
    edges = range(0, x.shape[axis] + 1, x.shape[axis] // count)
    return [cut(node.name, x, axis, start, stop) for start, stop in pairwise(edges)]


def _reduce_codes(node: Node, x: Value, axes: list[int]) -> Value:
    """A mean or a sum that rounds once, and not as average pooling does."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    keeps_scale = len(set(map(get_quantization, get_data_tensors(node.operator)))) == 1
    if axes == [2, 3] and not keeps_scale:
        return reduce(node.name, _REDUCTIONS[node.kind], x, axes)
    order = [axis for axis in range(len(shape)) if axis not in axes] + axes
    rows = transpose(f"{node.name}_rows", x, order).view(
        (1, 1, math.prod(shape), math.prod(x.shape) // math.prod(shape))
    )
    return reduce(node.name, _REDUCTIONS[node.kind], rows, [3]).view(shape)


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Value:
    x, numbers = node.value(), node.integers(1)
    node.stays_within = node.kind != "SUM"
    axes = sorted(set(map(node.axis, numbers)))
    if node.is_int8 and node.kind != "REDUCE_MAX":
        y = _reduce_codes(node, x, axes)
    else:
        y = reduce(node.name, _REDUCTIONS[node.kind], x, axes)
    if node.has_options and node.options("ReducerOptions").KeepDims():
        return y
    dropped = {range(len(x.shape))[number] for number in numbers}
    return _viewed(node, y, [size for axis, size in enumerate(plain_shape(y.shape)) if axis not in dropped])
