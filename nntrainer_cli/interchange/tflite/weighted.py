"""Convolutions, pooling, dense layers and resizing."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir import resize, weighted
from nntrainer_cli.interchange.ir.arithmetic import combine
from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.ir.shapes import reduce, transpose
from nntrainer_cli.interchange.tflite.file import Stored, find_field
from nntrainer_cli.interchange.tflite.node import Node, converts, held, plain
from nntrainer_cli.ops.tensor import Shape
from nntrainer_cli.ops.window import Pair, Window

#: The index of `FullyConnectedOptions.quant_spec`, which is newer than the package `tflite`.
_QUANT_SPEC_FIELD = 5


def _get_weight(node: Node, input_position: int, *order: int) -> Stored:
    """Return operand 1 with its axes in `order`.

    In a hybrid operator, which has a float32 input and integer weights, LiteRT reads each byte as int8 and applies
    no zero point: early converters labelled those bytes as uint8.
    """
    weight = node.weight(1, *order)
    x, tensor = node.operator.inputs[input_position], node.operator.inputs[1]
    assert x is not None and tensor is not None
    if x.is_quantised or not tensor.is_quantised:
        return weight
    is_dense = node.kind == "FULLY_CONNECTED"
    accepts_uint8 = is_dense or (node.kind == "CONV_2D" and tensor.scales.size == 1)
    require(
        tensor.type == "int8" or (tensor.type == "uint8" and accepts_uint8),
        f"a float32 input with {tensor.type} weights of {tensor.scales.size} scale(s), for which LiteRT has no kernel",
    )
    require(
        not (is_dense and tensor.zeros.any()),
        "a float32 input with weights whose zero point is not 0, which LiteRT rejects too",
    )
    return replace(weight, dtype=np.dtype(np.int8), zero=np.zeros(()))


def _window(options: Any, image: Dims, size: Shape, dilation: Pair = (1, 1)) -> Window:
    """SAME puts an odd pixel at the end."""
    window = Window((size[0], size[1]), (options.StrideH(), options.StrideW()), dilation=dilation)
    if min(*window.size, *window.stride, *dilation) < 1:
        raise ValueError(
            f"its window has the size {size}, the stride {window.stride} and the dilation {dilation}"
        )
    if options.Padding() == tflite.Padding.VALID:
        return window
    if options.Padding() != tflite.Padding.SAME:
        raise ValueError("its padding is neither SAME nor VALID")
    rows, columns = (max(0, total) for total in weighted.same_padding(window, image))
    return replace(window, padding=(rows // 2, rows - rows // 2, columns // 2, columns - columns // 2))


@converts("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node) -> Value:
    """Filters are [filters, height, width, channels / groups]; depthwise ones are [1, height, width, filters]."""
    x, is_depthwise = node.image(), node.kind != "CONV_2D"
    options = node.options("DepthwiseConv2DOptions" if is_depthwise else "Conv2DOptions")
    node.fuse(options)
    filters = _get_weight(node, 0, *((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)))
    groups, rest = divmod(x.shape[1], filters.shape[1])
    if rest or filters.shape[0] % groups or (is_depthwise and filters.shape[1] != 1):
        raise ValueError(f"filters of shape {filters.stored_shape} meet {x.shape[1]} channels")
    dilation = options.DilationHFactor(), options.DilationWFactor()
    window = _window(options, weighted.image_of(x), filters.shape[2:], dilation)
    return weighted.convolution(node.name, x, filters, node.bias(2), window, groups)


@converts("TRANSPOSE_CONV")
def _transposed_convolution(node: Node) -> Value:
    """It is the gradient of a convolution over its output."""
    x, options = node.image(2), node.options("TransposeConvOptions")
    filters = _get_weight(node, 2, 3, 0, 1, 2)
    node.fuse(options)
    _, height, width, _ = node.integers(0) if node.inputs[0] else node.operator.outputs[0].shape
    window = _window(options, Dims(1, height, width), filters.shape[2:])
    if window.output_size(height, width) != x.shape[2:]:
        raise ValueError(f"an output of {height}x{width} does not fit its input")
    (top, bottom, left, right), (rows, columns) = window.padding, window.image_size(*x.shape[2:])
    bottom, right, values = bottom + rows - height, right + columns - width, np.asarray(filters)
    if (
        node.is_int8
    ):  # A larger filter gives the outputs that no input reaches, so that they round with the rest.
        values = np.pad(values, ((0, 0), (0, 0), (0, max(0, -bottom)), (0, max(0, -right))))
        bottom, right = max(0, bottom), max(0, right)
    window = replace(window, size=(values.shape[2], values.shape[3]), padding=(top, bottom, left, right))
    return weighted.transposed_convolution(node.name, x, values, node.bias(3), window)


@converts("MAX_POOL_2D", "AVERAGE_POOL_2D")
def _pooling(node: Node) -> Value:
    x, options, is_max = node.image(), node.options("Pool2DOptions"), node.kind == "MAX_POOL_2D"
    node.fuse(options)
    node.stays_within = True
    window = _window(options, weighted.image_of(x), (options.FilterHeight(), options.FilterWidth()))
    if window.size == x.shape[2:] and not any(window.padding):
        return reduce(node.name, "max" if is_max else "mean", x, (2, 3))
    return weighted.pooling(node.name, "max" if is_max else "average", x, window)


@converts("FULLY_CONNECTED")
def _dense(node: Node) -> Value:
    """It cuts its input into rows as long as the matrix needs, whatever its shape."""
    x, weight = plain(node.value()), _get_weight(node, 0, 1, 0)
    options = node.options("FullyConnectedOptions")
    node.fuse(options)
    require(not options.WeightsFormat(), "shuffled weights")
    require(not find_field(options._tab, _QUANT_SPEC_FIELD), "the option quant_spec")
    rows, rest = divmod(math.prod(x.shape), weight.shape[0])
    if rest:
        raise ValueError(f"an input of shape {x.shape} meets a matrix of {weight.shape[0]} rows")
    y = weighted.dense(node.name, x if options.KeepNumDims() else x.view((rows, weight.shape[0])), weight)
    if (bias := node.bias(2)) is not None:
        y = combine(f"{node.name}_bias", "addition", y, bias.reshape(y.shape[-1]))
    return held(node.name, y)


@converts("BATCH_MATMUL")
def _batched_matmul(node: Node) -> Value:
    options, operands = node.options("BatchMatMulOptions"), list[Operand]()
    for x, is_transposed in zip(node.inputs, (options.AdjX(), options.AdjY()), strict=True):
        operand = plain(x) if isinstance(x, Value) else np.asarray(node.stored(len(operands)))
        rank = len(operand.shape)
        require(rank >= 2, "a product with a vector")
        if is_transposed:
            order = *range(rank - 2), rank - 1, rank - 2
            operand = (
                transpose(f"{node.name}_transposed", operand, order)
                if isinstance(operand, Value)
                else operand.transpose(order)
            )
        operands.append(operand)
    return held(node.name, weighted.build_matmul(node.name, *operands))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(node: Node) -> Value:
    x, is_linear = node.image(), node.kind == "RESIZE_BILINEAR"
    corners = centres = False
    if node.has_options:
        options = node.options("ResizeBilinearOptions" if is_linear else "ResizeNearestNeighborOptions")
        corners, centres = options.AlignCorners(), options.HalfPixelCenters()
    require(not (corners and centres), "both align_corners and half_pixel_centers")
    node.stays_within = True
    for axis, outputs in zip((2, 3), node.integers(1), strict=True):
        pixels = x.shape[axis]
        resize.require_resizable(pixels, outputs)
        if node.is_int8 and is_linear and centres and outputs % pixels == 0 and outputs > pixels:
            x = resize.upsample_axis(node.name, x, axis, outputs // pixels, "bilinear")
            continue
        inset = corners and outputs > 1
        # In float32, as LiteRT has it: that decides to which side an output goes that lies between two pixels.
        step = np.float32(pixels - inset) / np.float32(outputs - inset)
        places = (np.arange(outputs, dtype=np.float32) + np.float32(centres / 2)) * step
        if is_linear:
            shares = resize.linear_shares(places.astype(float) - centres / 2, pixels)
        else:
            shares = resize.nearest_shares(np.floor(places.astype(float) + corners / 2), pixels)
        x = resize.resample(node.name, x, axis, shares)
    return x
