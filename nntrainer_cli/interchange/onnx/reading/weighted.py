"""Convolutions, pooling, matmuls and normalisation."""

import math
from dataclasses import replace

import numpy as np

from nntrainer_cli.interchange.ir import weighted
from nntrainer_cli.interchange.ir.arithmetic import combine
from nntrainer_cli.interchange.ir.node import IrNode, Value, require
from nntrainer_cli.interchange.ir.norms import normalization
from nntrainer_cli.interchange.ir.shapes import pad
from nntrainer_cli.interchange.onnx.reading.node import Node, converts, require_inference
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.ops.window import Pair, Window


def _pair(x: Value, values: list[int], minimum: int) -> Pair:
    """A number for each spatial axis. A signal's missing height gets the least."""
    if len(values) != len(x.sample(3, 4)) - 1 or min(values) < minimum:
        raise ValueError(f"expected {len(x.shape) - 2} number(s) of at least {minimum}, not {values[:8]}")
    return [minimum, *values][-2], values[-1]


def _given_window(node: Node, x: Value, size: list[int]) -> tuple[Window, bytes]:
    """And its `auto_pad`, which is yet to be heeded."""
    rank = len(x.shape) - 2
    cells = _pair(x, size, 1)
    stride, dilation = (_pair(x, node.get(name, [1] * rank), 1) for name in ("strides", "dilations"))
    pads = node.get("pads", [0] * 2 * rank)
    before, after = _pair(x, pads[:rank], 0), _pair(x, pads[rank:], 0)
    mode = node.get("auto_pad") or b"NOTSET"
    if mode not in (b"NOTSET", b"VALID", b"SAME_UPPER", b"SAME_LOWER"):
        raise ValueError(f"auto_pad = {mode.decode(errors='replace')}")
    require(mode == b"NOTSET" or not any(pads), "both auto_pad and pads")
    return Window(cells, stride, (before[0], after[0], before[1], after[1]), dilation), mode


def _padded(window: Window, totals: Pair, odd_first: bool) -> Window:
    top, left = ((total + odd_first) // 2 for total in totals)
    return replace(window, padding=(top, totals[0] - top, left, totals[1] - left))


def _window(node: Node, x: Value, size: list[int]) -> Window:
    window, mode = _given_window(node, x, size)
    if not mode.startswith(b"SAME"):
        return window
    rows, columns = weighted.same_padding(window, weighted.image_of(x))
    # Where pixels are left over, some runtimes skip half of them at the start and some skip none.
    require(min(rows, columns) > -2, "auto_pad with a stride so far beyond the window")
    return _padded(window, (max(0, rows), max(0, columns)), mode == b"SAME_LOWER")


def _filters(node: Node) -> Array:
    filters = node.array(1)
    if (size := node.get("kernel_shape")) and tuple(size) != filters.shape[2:]:
        raise ValueError(f"kernel_shape = {size[:8]} for filters of shape {filters.shape}")
    return filters


@converts("Conv")
def _convolution(node: Node) -> Value:
    x, filters = node.batch_first(), _filters(node)
    window = _window(node, x, list(filters.shape[2:]))
    filters = filters.reshape(*filters.shape[:2], *window.size)
    return weighted.convolution(node.name, x, filters, node.optional(2), window, node.get("group"))


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Value:
    x, filters = node.batch_first(), _filters(node)
    (window, mode), (_, height, width) = _given_window(node, x, list(filters.shape[2:])), weighted.image_of(x)
    extra = _pair(x, node.get("output_padding", [0] * (len(x.shape) - 2)), 0)
    expected = node.get("output_shape")
    if expected or mode.startswith(b"SAME"):
        size = _pair(x, expected, 1) if expected else (height * window.stride[0], width * window.stride[1])
        whole = replace(window, padding=(0, 0, 0, 0)).image_size(height, width)
        rows, columns = (a + b - c for a, b, c in zip(whole, extra, size, strict=True))
        # The specification gave the odd pixel to one side up to opset 10, and to the other since.
        require(node.opset > 10 or not (rows | columns) & 1, "uneven automatic padding before opset 11")
        require(
            min(rows, columns) >= -bool(expected and mode != b"SAME_UPPER"),
            "an output beyond the filters' reach",
        )
        window = _padded(window, (rows, columns), mode != b"SAME_UPPER")
    top, bottom, left, right = window.padding
    window = replace(window, padding=(top, bottom - extra[0], left, right - extra[1]))
    filters = filters.reshape(*filters.shape[:2], *window.size)
    return weighted.transposed_convolution(node.name, x, filters, node.optional(2), window, node.get("group"))


@converts("MaxPool", "AveragePool")
def _pooling(node: Node) -> Value:
    x = node.batch_first()
    window = _window(node, x, node.get("kernel_shape"))
    require(window.dilation == (1, 1), "dilations")
    image, padding = weighted.image_of(x), list(window.padding)
    further = [0, 0]
    require(node.get("ceil_mode", 0) in (0, 1), f"ceil_mode = {node.get('ceil_mode')}")
    if node.get("ceil_mode"):  # one more window, if it starts on the image; what it lacks takes no part
        for axis, positions in enumerate(window.output_size(*image[1:])):
            start = positions * window.stride[axis] - padding[2 * axis]
            lacking = start + window.size[axis] - image[axis + 1] - padding[2 * axis + 1]
            if lacking < window.stride[axis] and start < image[axis + 1]:
                further[axis] = lacking
    # Here the specification's formula leaves that window out, and its shape inference keeps it.
    require(not any(further) or node.get("auto_pad") != b"VALID", "ceil_mode with auto_pad = VALID")
    node.accept("storage_order")  # of the second output
    if node.get("count_include_pad") and any(padding):  # ours never counts, so the zeros must be real
        rank = len(x.shape) - 2
        x = pad(f"{node.name}_pad", x, [0, 0, *padding[::2][-rank:]], [0, 0, *padding[1::2][-rank:]])
        padding = [0] * 4
    window = replace(
        window, padding=(padding[0], padding[1] + further[0], padding[2], padding[3] + further[1])
    )
    return weighted.pooling(node.name, "max" if node.operator == "MaxPool" else "average", x, window)


@converts("Gemm")
def _gemm(node: Node) -> Value:
    require(not node.get("transA"), "transA")
    weight, bias = node.array(1).T if node.get("transB") else node.array(1), node.optional(2)
    alpha, beta = node.get("alpha"), node.get("beta")
    node.accept("broadcast")  # without it, the bias has the result's shape
    node.axis(-1)
    y = weighted.dense(node.name, node.value(), weight if alpha == 1 else weight * alpha)
    if bias is None or beta == 0:
        return y
    require(math.prod(bias.shape[:-1]) == 1, "a bias for each sample")
    return combine(f"{node.name}_bias", "addition", y, np.broadcast_to(bias.reshape(-1) * beta, y.shape[-1:]))


@converts("MatMul")
def _convert_matmul(node: Node) -> Value:
    a, b = node.operand(0), node.operand(1)
    if isinstance(a, Value) and isinstance(b, np.ndarray) and b.ndim <= 2:
        node.axis(-1)
        return weighted.dense(node.name, a, b)
    require(min(len(a.shape), len(b.shape)) >= 2, "a product with a vector")
    for position in node.batch_axes:
        for number in (-2, -1):
            node.axis(number, position)
    return weighted.build_matmul(node.name, *node.operands())


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Value:
    x = node.value()
    # The mode is told by `is_test` up to opset 6, then by the outputs, and from 14 on by `training_mode`.
    gives_statistics = node.opset >= 7 and any(node.proto.output[1:])
    require_inference(node.get("is_test", True) and not gives_statistics and not node.get("training_mode"))
    require(node.get("spatial", 1), "spatial = 0")
    require(len(x.shape) > 1, "an input with one axis")
    dims, axis = x.place(node.axis(1))
    keys: dict[str, object] = {"epsilon": node.get("epsilon")}
    if 0 < (momentum := node.get("momentum")) < 1:
        keys["momentum"] = momentum
    if axis != (1 if dims.channel > 1 else 3):
        keys["axis"] = axis
    roles = ("gamma", "beta", "moving_mean", "moving_variance")
    weights = {role: node.array(position) for position, role in enumerate(roles, 1)}
    require((weights["moving_variance"] > -node.get("epsilon")).all(), "a variance that is negative or NaN")
    return Value.of(
        IrNode(node.name, "batch_normalization", (x.layer_as(dims),), dims, keys, dict(weights)), x.shape
    )


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Value:
    x = node.value()
    axis = min(map(node.axis, range(len(x.shape))[node.axis(node.get("axis")) :]))
    beta = node.optional(2)
    given = {"gamma": node.array(1), "beta": np.zeros(1) if beta is None else beta}
    row = (1,) * axis + x.shape[axis:]
    for array in given.values():
        require(math.prod(array.shape[: axis - len(row)]) == 1, "a scale or a bias that differs between rows")
    weights = {role: np.broadcast_to(array, row) for role, array in given.items()}
    return normalization(node.name, x, x.around(axis, len(x.shape) - 1), node.get("epsilon"), weights)
