"""Reordering, joining, cutting, padding and reducing. An axis is a position in a value's shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Literal, cast

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import (
    MAX_MADE_ELEMENTS,
    ROUNDING,
    IrNode,
    Operand,
    Value,
    constant,
    constant_of,
    layer_of,
    require,
)
from nntrainer_cli.ops.tensor import Array, Shape


def resized(sizes: Sequence[int], axis: int, size: int) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def axes_of(permute: IrNode) -> list[int]:
    """Its `direction`, counted from 0."""
    return [axis - 1 for axis in cast(Sequence[int], permute.keys["direction"])]


def _permuted(name: str, x: Value, dims: Dims, axes: Sequence[int]) -> IrNode:
    """A `permute` of x in the shape `dims`. It joins one that has just made x, and the two may cancel."""
    before = x.layer.source
    if before.type == "permute":
        own, seen = ([axis for axis in range(3) if each[axis] > 1] for each in (before.dims, dims))
        if [before.dims[axis] for axis in own] == [dims[axis] for axis in seen]:
            first = [axes_of(before)[own[seen.index(axis)]] for axis in axes if axis in seen]
            source = before.inputs[0]
            if first == sorted(first):
                return source
            x, dims = Value.of(source, source.dims), source.dims
            axes = [*(axis for axis in range(3) if axis not in first), *first]
    keys: dict[str, object] = {"direction": [axis + 1 for axis in axes]}
    return IrNode(name, "permute", (x.layer_as(dims),), Dims(*(dims[axis] for axis in axes)), keys)


def transpose(name: str, x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{list(order)[:16]} is no order of {len(x.shape)} axes")
    shape = tuple(x.shape[axis] for axis in order)
    real = [axis for axis in range(len(shape)) if x.shape[axis] > 1]
    moved = [real.index(axis) for axis in order if axis in real]
    if moved == sorted(moved):
        return x.view(shape)
    if len(shape) == 4 and order[0] == 0 and shape[0] == 1:
        return Value.of(_permuted(name, x, Dims(*x.shape[1:]), [axis - 1 for axis in order[1:]]), shape)
    # Axes that stay side by side move as one.
    starts = [axis for at, axis in enumerate(moved) if at == 0 or axis != moved[at - 1] + 1]
    if len(starts) > 3:  # beyond one layer: turn the axes around, so that one more of the first is in place
        at = next(at for at, axis in enumerate(order) if at != axis)
        step = [*range(at), *range(order[at], len(order)), *range(at, order[at])]
        return transpose(name, transpose(name, x, step), [step.index(axis) for axis in order])
    edges = [*sorted(starts), len(real)]
    sizes = [math.prod(x.shape[axis] for axis in real[a:b]) for a, b in pairwise(edges)]
    axes = [0, *(edges.index(start) + 3 - len(starts) for start in starts)][-3:]
    return Value.of(_permuted(name, x, Dims(*[1, *sizes][-3:]), axes), shape)


def _is_rounded_constant(layer: IrNode) -> bool:
    return layer.source.type == ROUNDING and layer.source.inputs[0].type == "weight"


def join(name: str, parts: Sequence[Operand], axis: int) -> Value:
    first = next(part for part in parts if isinstance(part, Value) and not _is_rounded_constant(part.layer))
    if len({resized(part.shape, axis, 0) for part in parts}) > 1:
        raise ValueError(f"cannot join the shapes {[part.shape for part in parts[:16]]}")
    if len(parts) == 1:
        return first
    dims, number = first.place(axis)
    sized = ((part, Dims(*resized(dims, number - 1, part.shape[axis]))) for part in parts if part.shape[axis])
    inputs = [layer_of(name, part, own) for part, own in sized]
    size = sum(part.shape[axis] for part in parts)
    layer = IrNode(name, "concat", tuple(inputs), Dims(*resized(dims, number - 1, size)), {"axis": number})
    return Value.of(layer, resized(first.shape, axis, size))


def cut(name: str, x: Value, axis: int, start: int, stop: int) -> Value:
    """The end is excluded."""
    require(start < stop, "an empty result")
    if (start, stop) == (0, x.shape[axis]):
        return x
    if (joined := x.layer.source).type == "concat":  # one of its parts may have all that is wanted
        own = int(str(joined.keys["axis"])) - 1
        if Value.of(joined, joined.dims).around(own, own) == x.around(axis, axis):
            edges = pairwise(accumulate((part.dims[own] for part in joined.inputs), initial=0))
            for (first, end), part in zip(edges, joined.inputs, strict=True):
                if (
                    first <= start < stop <= end
                    and constant_of(part) is None
                    and not _is_rounded_constant(part)
                ):
                    whole = Value.of(part, resized(x.shape, axis, end - first))
                    return cut(name, whole, axis, start - first, stop - first)
    dims, number = x.place(axis)
    keys: dict[str, object] = {"axis": number, "start_index": start + 1, "end_index": stop + 1}
    layer = IrNode(name, "slice", (x.layer_as(dims),), Dims(*resized(dims, number - 1, stop - start)), keys)
    return Value.of(layer, resized(x.shape, axis, stop - start))


def take(name: str, x: Value, axis: int, positions: Array) -> Value:
    """As `np.take`, with positions from 0."""
    require(positions.size, "an empty result")
    if not 0 <= positions.min() <= positions.max() < x.shape[axis]:
        raise ValueError(f"it reads beyond an axis of {x.shape[axis]} positions")
    shape, start = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]), int(positions.flat[0])
    if (np.diff(positions.reshape(-1)) == 1).all():
        return cut(name, x, axis, start, start + positions.size).view(shape)
    dims, number = x.place(axis)
    indices = constant(name, positions.reshape(resized((1, 1, 1), number - 1, positions.size)))
    result = Dims(*resized(dims, number - 1, positions.size))
    return Value.of(IrNode(name, "gather", (x.layer_as(dims), indices), result, {"axis": number}), shape)


def pad(
    name: str,
    x: Value,
    before: Sequence[int],
    after: Sequence[int],
    fill: float = 0.0,
    create_border: Callable[[Array], Operand] = np.asarray,
) -> Value:
    """Amounts for every axis. The result remembers its source, so that a convolution can do the work itself."""
    require(min(*before, *after) >= 0, "negative amounts")
    y = x
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        if any(amounts):
            first, last = (resized(y.shape, axis, amount) for amount in amounts)
            require(max(map(math.prod, (first, last))) <= MAX_MADE_ELEMENTS, "so wide a border")
            borders = [create_border(np.broadcast_to(np.float32(fill), shape)) for shape in (first, last)]
            y = join(name, [borders[0], y, borders[1]], axis)
    if fill == 0 and len(x.shape) in (3, 4) and not any((*before[:2], *after[:2])):
        sides = (0, 0, *(amount for pair in zip(before[2:], after[2:], strict=True) for amount in pair))
        return replace(y, unpadded=(x, sides[-4:]))
    return y


def reduce(name: str, kind: Literal["mean", "sum", "max"], x: Value, axes: Sequence[int]) -> Value:
    """The axes, in ascending order, stay with size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if math.prod(shape) == x.layer.dims.size:
        return x
    gaps = [axis for axis in range(axes[0], axes[-1]) if shape[axis] > 1]
    if gaps:
        behind = reduce(name, kind, x, [axis for axis in axes if axis > gaps[-1]])
        return reduce(name, kind, behind, [axis for axis in axes if axis < gaps[-1]])
    before, size, after = around = x.around(axes[0], axes[-1])
    if kind == "max" and after > 1:
        keys: dict[str, object] = {"pooling": "max", "pool_size": (size, 1)}
        layer = IrNode(name, "pooling2d", (x.layer_as(around),), Dims(before, 1, after), keys)
    elif kind == "max" or (kind == "mean" and after == 1 and axes[0] == 2):
        dims = x.layer.dims if x.layer.dims.channel == before else Dims(before, 1, size)
        keys = {"pooling": "global_max" if kind == "max" else "global_average"}
        layer = IrNode(name, "pooling2d", (x.layer_as(dims),), Dims(before, 1, 1), keys)
    else:
        dims, number = x.place(axes[0]) if len(axes) == 1 else (around, 2)
        result = Dims(*resized(dims, number - 1, 1))
        layer = IrNode(name, f"reduce_{kind}", (x.layer_as(dims),), result, {"axis": number})
    return Value.of(layer, shape)
