"""Operators that view, reorder, join, cut, pad and reduce."""

import math
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.ir.shapes import cut, join, pad, reduce, take, transpose
from nntrainer_cli.interchange.ir.weighted import build_matmul
from nntrainer_cli.interchange.onnx.reading.batch import BatchAxis, find_batch_axis
from nntrainer_cli.interchange.onnx.reading.folding import require_makeable
from nntrainer_cli.interchange.onnx.reading.node import Node, converts, folds, require_inference
from nntrainer_cli.ops.tensor import Array, Shape

#: The end of a slice from here on means the end of the axis, whatever its size.
_OPEN_END = 2**31 - 1


@folds("Shape")
@converts("Shape")
def _shape(node: Node) -> Array:
    return np.array(node.full_shape()[node.get("start") : node.get("end")], np.int64)


@folds("Identity", "Dropout")
@converts("Identity", "Dropout")
def _identity(node: Node) -> Operand:
    require_inference(node.get("is_test", True) and not any(node.integers(2)))
    node.accept("ratio", "seed")
    return node.operand()


def _new_shape(node: Node) -> Shape:
    old = node.full_shape()
    if node.operator == "Flatten":
        return math.prod(old[: node.get("axis")]), math.prod(old[node.get("axis") :])
    if node.operator == "Squeeze":
        axes = [range(len(old))[axis] for axis in node.integers(1, "axes")]
        sizes = [size for axis, size in enumerate(old) if (axis not in axes if axes else size != 1)]
    elif node.operator == "Unsqueeze":
        sizes, axes = list(old), node.integers(1, "axes")
        for axis in sorted(range(len(old) + len(axes))[axis] for axis in axes):
            sizes.insert(axis, 1)
    else:
        sizes, zero_is_zero = node.integers(1, "shape"), node.get("allowzero")
        sizes = [size if size or zero_is_zero else old[axis] for axis, size in enumerate(sizes)]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = math.prod(old) // -math.prod(sizes)
    if math.prod(sizes) != math.prod(old) or min(sizes, default=0) < 0 or len(sizes) > 16:
        raise ValueError(f"cannot view {math.prod(old)} values as {sizes[:16]}")
    return tuple(sizes)


# Constants come here too: before opset 13, onnx.reference misplaces axes that are not in ascending order.
@folds("Reshape", "Flatten", "Squeeze", "Unsqueeze")
@converts("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _view(node: Node) -> Operand:
    x, shape = node.operand(), _new_shape(node)
    if not isinstance(x, Value):
        return x.reshape(shape)
    if node.batch_axes:
        node.output_batch_axes = [find_batch_axis(shape, node.batch_axes[0].before(x.shape), node.batch)]
        shape = node.output_batch_axes[0].of_sample(shape, node.batch)
    return x if shape == x.shape else x.view(shape)


@converts("Transpose")
def _transpose(node: Node) -> Value:
    x = node.value()
    order = list(node.get("perm", range(len(x.shape))[::-1]))
    y = transpose(node.name, x, order)
    node.output_batch_axes = [BatchAxis(order.index(axis), runs) for axis, runs in node.output_batch_axes]
    return y


@converts("Concat")
def _concat(node: Node) -> Value:
    first = next(position for position, part in enumerate(node.inputs) if isinstance(part, Value))
    axis = node.axis(node.get("axis", 1), first)
    if len({len(node.operand(position).shape) for position in range(len(node.inputs))}) > 1:
        raise ValueError("its inputs differ in their number of axes")
    for batch_axis in node.output_batch_axes:
        sizes = {node.full_shape(position)[batch_axis.axis] for position in range(len(node.inputs))}
        require(len(sizes) == 1, "a constant that fits only one batch size")
    return join(node.name, node.operands(), axis)


@converts("Slice")
def _slice(node: Node) -> Value:
    x, starts, ends = node.value(), node.integers(1, "starts"), node.integers(2, "ends")
    axes, steps = node.integers(3, "axes") or range(len(starts)), node.integers(4) or [1] * len(starts)
    if len({range(len(x.shape))[axis] for axis in axes}) < len(axes):
        raise ValueError("it names an axis twice")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = node.full_shape()[axis]
        if step == 1 and start in (0, -size) and (end == size or end >= _OPEN_END):
            continue
        # Unlike Python, ONNX starts at the first position if a backward slice starts before it.
        kept = range(size)[max(start, -size) : end : step]
        if step == 1:
            x = cut(node.name, x, node.axis(axis), kept.start, kept.stop)
        else:
            require_makeable((len(kept),))
            x = take(node.name, x, node.axis(axis), np.array(kept))
    return x


@converts("Split")
def _split(node: Node) -> list[Value]:
    x, axis = node.value(), node.axis(node.get("axis", 0))
    count, size = node.get("num_outputs", len(node.proto.output)), x.shape[axis]
    if count != len(node.proto.output):
        raise ValueError(f"num_outputs = {count} for {len(node.proto.output)} outputs")
    part = -(-size // count)
    sizes = node.integers(1, "split") or [min(part, max(0, size - i * part)) for i in range(count)]
    if len(sizes) != count or sum(sizes) != size or min(sizes) < 0:
        raise ValueError(f"cannot cut {size} positions into {count} parts of {sizes[:16]}")
    return [cut(node.name, x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@converts("Pad")
def _pad(node: Node) -> Value:
    x, mode = node.value(), node.get("mode")
    require(node.opset >= 2, "its form in opset 1")
    require(mode == b"constant", f"mode = {mode.decode(errors='replace')}")
    amounts, axes = node.integers(1, "pads"), node.integers(3) or range(len(x.shape))
    before, after = [0] * len(x.shape), [0] * len(x.shape)
    for axis, first, last in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        if first or last:
            before[node.axis(axis)], after[axis] = first, last
    return pad(node.name, x, before, after, node.number(2, "value", 0.0))


@converts("ReduceMean", "ReduceSum", "ReduceMax", "ReduceSumSquare", "ReduceL2")
@converts("GlobalAveragePool", "GlobalMaxPool")
def _reduce(node: Node) -> Value:
    x, name, operator = node.value(), node.name, node.operator
    numbers = range(2, len(x.shape)) if operator.startswith("Global") else node.integers(1, "axes")
    keeps_axes, none_means_none = node.get("keepdims", 1), node.get("noop_with_empty_axes")
    if not numbers and not none_means_none and not operator.startswith("Global"):
        numbers = range(len(x.shape))
    axes = sorted(set(map(node.axis, numbers)))
    kind: Literal["mean", "sum", "max"] = "max" if "Max" in operator else "mean"
    if operator in ("ReduceSum", "ReduceSumSquare", "ReduceL2"):
        x, kind = x if operator == "ReduceSum" else x.then(f"{name}_square", "pow", exponent=2.0), "sum"
    y = reduce(name, kind, x, axes)
    y = y.then(f"{name}_root", "sqrt") if operator == "ReduceL2" else y
    if keeps_axes:
        return y
    node.output_batch_axes = [
        batch_axis.shifted(-sum(axis < batch_axis.axis for axis in axes))
        for batch_axis in node.output_batch_axes
    ]
    return y.view([size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("CumSum")
def _running_sum(node: Node) -> Value:
    """Of whole numbers, as where positions are counted, it is a product with a triangle of ones."""
    x, axis = node.value(), node.axis(int(node.number(1, "", 0)))
    require(x.dtype.kind == "i", "of anything but whole numbers")
    before, size, after = x.around(axis, axis)
    require_makeable((size, size))
    counted = np.tri(size, k=-bool(node.get("exclusive")), dtype=np.float32)
    counted = counted.T if node.get("reverse") else counted
    if after == 1:
        return build_matmul(node.name, x.view((before, size)), counted.T).view(x.shape)
    return build_matmul(node.name, counted, x.view((before, size, after))).view(x.shape)
