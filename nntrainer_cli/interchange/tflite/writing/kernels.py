"""The rules of the float32 kernels of dense, image and arithmetic layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from nntrainer_cli.compiler.layout import Layout
from nntrainer_cli.interchange.tflite.writing import windows
from nntrainer_cli.interchange.tflite.writing.activations import activate, write_power
from nntrainer_cli.interchange.tflite.writing.audio import write_log_mel
from nntrainer_cli.interchange.tflite.writing.node import (
    INT32,
    LOWEST_FLOAT,
    Node,
    apply_dense,
    cast,
    clip,
    combine,
    compare,
    concatenate,
    create_constant,
    cut,
    gather,
    multiply_matrices,
    reduce,
    reshape,
    select,
)
from nntrainer_cli.interchange.tflite.writing.writer import (
    CHANNELS_LAST,
    Placed,
    Result,
    UntranslatableError,
    Writer,
    translates,
)
from nntrainer_cli.ops import (
    activation,
    arithmetic,
    audio,
    batch_norm,
    convolution,
    elementwise,
    embedding,
    image,
    knn,
    layer_norm,
    linear,
    pooling,
    preprocess,
    selection,
    shape,
)
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.tensor import Array, Tensor

_OPERATORS = {"add": "ADD", "subtract": "SUB", "multiply": "MUL", "divide": "DIV"}
#: For each operator with weights, the axis of its output channels in input 1. Its bias is its last input.
_OUTPUT_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
#: Indices are computed in float32, which holds every integer up to this.
_MAX_INDEX_COUNT = 2**24


def _write_unary(kernel: arithmetic.Unary, x: Node) -> Node:
    return x.apply("SIN") / x.apply("COS") if kernel.function == "tan" else x.apply(kernel.function.upper())


def _divide_unless_zero(x: Node, divisor: Node) -> Node:
    return x / select(compare("EQUAL", divisor, 0.0), 1.0, divisor)


def _write_min_max_scale(kernel: Kernel, x: Node) -> Node:
    shifted = x - reduce("REDUCE_MIN", x, *range(len(x.shape)))
    return _divide_unless_zero(shifted, reduce("REDUCE_MAX", shifted, *range(len(x.shape))))


#: The kernels that work in any layout, as functions of their settings and their inputs.
_ELEMENT_WISE: dict[type[Kernel], Callable[..., Node]] = {
    elementwise.Add: lambda kernel, a, b: a + b,
    arithmetic.Binary: lambda kernel, a, b: combine(_OPERATORS[kernel.operation], a, b),
    arithmetic.Unary: _write_unary,
    arithmetic.Power: lambda kernel, x: write_power(x, kernel.exponent),
    selection.Compare: lambda kernel, a, b: cast(compare(kernel.relation.upper().replace("_OR", ""), a, b)),
    selection.Where: lambda kernel, condition, a, b: select(compare("NOT_EQUAL", condition, 0.0), a, b),
    embedding.ToIndices: lambda kernel, x: x.apply("FLOOR") if kernel.truncate else x,
    preprocess.MinMaxScale: _write_min_max_scale,
}


@translates(*_ELEMENT_WISE)
def _write_element_wise(writer: Writer, kernel: Kernel, call: Call) -> Placed:
    return writer.map_elements(call, partial(_ELEMENT_WISE[type(kernel)], kernel))


@translates(activation.Activation)
def _write_activation(writer: Writer, kernel: activation.Activation, call: Call) -> Placed:
    return writer.map_elements(
        call, partial(activate, kernel.function, may_fuse=writer.has_one_reader(call.inputs[0]))
    )


@translates(selection.Clip)
def _write_clip(writer: Writer, kernel: selection.Clip, call: Call) -> Placed:
    return writer.map_elements(
        call, lambda x: clip(x, kernel.low, kernel.high, writer.has_one_reader(call.inputs[0]))
    )


@translates(arithmetic.RoundToHalf)
def _reject_rounding(writer: Writer, kernel: Kernel, call: Call) -> Node:
    raise UntranslatableError("TFLite Micro cannot round to float16")


def _scale_and_shift(writer: Writer, x: Tensor, scale: Array, shift: Array) -> Placed:
    """Return `x` * `scale` + `shift`. If they are by output channel, they go into the weights that gave `x`."""
    placed = writer.get_placed(x)
    node = placed.node
    scale, shift = (placed.arrange_operand(each, x.shape) for each in (scale, shift))
    is_by_channel = all(math.prod(each.shape[:-1]) == 1 for each in (scale, shift))
    if (
        is_by_channel
        and node.kind in _OUTPUT_CHANNEL_AXES
        and node.can_fuse_activation
        and writer.has_one_reader(x)
    ):
        first, filters, *others, bias = node.inputs
        assert filters.data is not None and bias.data is not None
        factors = scale.reshape(-1, *[1] * (len(filters.shape) - 1 - _OUTPUT_CHANNEL_AXES[node.kind]))
        bias = create_constant(bias.data * scale.reshape(-1) + shift.reshape(-1))
        return placed.with_node(
            replace(node, inputs=(first, create_constant(filters.data * factors), *others, bias), layer="")
        )
    node = node * scale if (scale != 1).any() else node
    return placed.with_node(node + shift if shift.any() else node)


@translates(elementwise.Affine)
def _write_affine(writer: Writer, kernel: elementwise.Affine, call: Call) -> Placed:
    return _scale_and_shift(writer, call.inputs[0], np.array(kernel.scale), np.array(kernel.shift))


@translates(batch_norm.Normalize)
def _write_batch_norm(writer: Writer, kernel: batch_norm.Normalize, call: Call) -> Placed:
    x, moments, gamma, beta = call.inputs
    sizes = -1, *[1] * (len(x.shape) - 1 - kernel.axis)
    operands = *writer.producers[moments.buffer].inputs, gamma, beta
    mean, variance, gain, offset = (writer.get_array(each).astype(float).reshape(sizes) for each in operands)
    scale = gain / np.sqrt(variance + kernel.epsilon)
    return _scale_and_shift(writer, x, scale, offset - mean * scale)


@translates(layer_norm.LayerNorm)
def _write_layer_norm(writer: Writer, kernel: layer_norm.LayerNorm, call: Call) -> Node:
    x, (_, gamma, beta) = writer.read_rows(call.inputs[0]), call.inputs
    x = x - reduce("MEAN", x, -1) if kernel.centred else x
    y = x * (reduce("MEAN", x.apply("SQUARE"), -1) + kernel.epsilon).apply("RSQRT")
    y = y * writer.read(gamma) if gamma else y
    return y + writer.read(beta) if beta else y


@translates(activation.Softmax)
def _write_softmax(writer: Writer, kernel: Kernel, call: Call) -> Node:
    return activate("softmax", writer.read_rows(call.inputs[0]))


@translates(activation.LogSoftmax)
def _write_log_softmax(writer: Writer, kernel: Kernel, call: Call) -> Node:
    (x,) = call.inputs
    return writer.read(x, shape=(-1, x.shape[-1])).apply("LOG_SOFTMAX")


@translates(elementwise.Permute)
def _write_permute(writer: Writer, kernel: elementwise.Permute, call: Call) -> Placed:
    return writer.permute(call.inputs[0], kernel.axes)


@translates(shape.Concat)
def _write_concat(writer: Writer, kernel: shape.Concat, call: Call) -> Placed:
    parts, order, axis = writer.read_aligned(call.inputs, kernel.axis)
    return Placed.create(concatenate(parts, axis), call.outputs[0], order)


@translates(shape.Slice, shape.Split)
def _write_slices(writer: Writer, kernel: shape.Slice | shape.Split, call: Call) -> list[Result]:
    (x,), order, axis = writer.read_aligned(call.inputs, kernel.axis)
    edges = (
        (kernel.start, kernel.stop)
        if isinstance(kernel, shape.Slice)
        else accumulate(kernel.sizes, initial=0)
    )
    return [
        Placed.create(cut(x, axis, *span), y, order)
        for span, y in zip(pairwise(edges), call.outputs, strict=True)
    ]


@translates(arithmetic.Broadcast)
def _write_broadcast(writer: Writer, kernel: arithmetic.Broadcast, call: Call) -> Placed:
    """A sum with zeros, which more runtimes accelerate than BROADCAST_TO."""
    (x,), order = call.inputs, writer.find_order(*call.inputs)
    zeros = np.zeros([kernel.shape[axis] // x.shape[axis] for axis in order])
    node = writer.read(x, order)
    return Placed.create(node + zeros if zeros.size > 1 else node, call.outputs[0], order)


def write_reduction(
    writer: Writer, kind: str, call: Call, axes: Sequence[int], finish: Callable[[Node], Node]
) -> Placed:
    """Reduce the declared `axes` of the input of `call`, and pass the operator's node through `finish`."""
    (x,), (y, *_) = call.inputs, call.outputs
    node, layout = writer.get_placed(x)
    is_image = layout.is_contiguous and len(node.shape) == 4 and node.shape[0] == 1
    if is_image and [*axes] == [1] and x.shape == (1, node.shape[1] * node.shape[2], node.shape[3]):
        # The trace sees the image as a list of pixels. Its own two axes save a RESHAPE, which copies.
        return Placed.create(finish(reduce(kind, node, 1, 2)), y)
    order = writer.find_order(x)
    reduced = reduce(kind, writer.read(x, order), *sorted(map(order.index, axes)))
    return Placed.create(finish(reduced), y, order)


@translates(arithmetic.SumTo)
def _write_sum(writer: Writer, kernel: arithmetic.SumTo, call: Call) -> Placed:
    axes = [axis for axis, size in enumerate(call.inputs[0].shape) if size != kernel.shape[axis]]
    return (
        write_reduction(writer, "SUM", call, axes, lambda y: y) if axes else writer.get_placed(call.inputs[0])
    )


@translates(pooling.GlobalAveragePool, pooling.GlobalMaxPool)
def _write_global_pooling(writer: Writer, kernel: Kernel, call: Call) -> Placed:
    kind = "MEAN" if isinstance(kernel, pooling.GlobalAveragePool) else "REDUCE_MAX"
    return write_reduction(writer, kind, call, (2, 3), lambda y: y)


@translates(linear.MatMul)
def _write_matmul(writer: Writer, kernel: linear.MatMul, call: Call) -> Node:
    """For a single row, such as a flattened image, the matrix takes the order of that row's elements."""
    a, b, bias = call.inputs
    if kernel.transpose_a or not all(map(writer.is_constant, call.reads[1:])):
        y = multiply_matrices(writer.read(a), writer.read(b), kernel.transpose_a, kernel.transpose_b)
        return y + writer.read(bias) if bias else y
    matrix, placed = (
        writer.get_array(b) if kernel.transpose_b else writer.get_array(b).T,
        writer.get_placed(a),
    )
    if a.shape[0] == 1 and not placed.layout.is_contiguous:
        x, matrix = placed.node, matrix[:, placed.arrange(np.arange(a.size)).reshape(-1)]
    else:
        x = writer.read(a)
    return apply_dense(x, create_constant(matrix), bias and writer.read(bias, shape=(-1,)))


@translates(arithmetic.BatchedMatMul)
def _write_batched_matmul(writer: Writer, kernel: arithmetic.BatchedMatMul, call: Call) -> Node:
    a, b = map(writer.read, call.inputs)
    return multiply_matrices(a, b, kernel.transpose_a, kernel.transpose_b)


def _place_image(node: Node, call: Call) -> Placed:
    return Placed(node, Layout.create(call.outputs[0].shape, CHANNELS_LAST))


@translates(convolution.Conv2d)
def _write_convolution(writer: Writer, kernel: convolution.Conv2d, call: Call) -> Placed:
    x, weight, bias = call.inputs
    filters = create_constant(writer.get_array(weight).transpose(CHANNELS_LAST))
    offsets = bias and create_constant(writer.get_array(bias).reshape(-1))
    return _place_image(
        windows.convolve(writer.read(x, CHANNELS_LAST), filters, offsets, kernel.window(weight.shape)), call
    )


@translates(convolution.Conv2dInputGradient)
def _write_transposed_convolution(
    writer: Writer, kernel: convolution.Conv2dInputGradient, call: Call
) -> Placed:
    x, weight, bias = call.inputs
    if kernel.groups > 1:
        raise UntranslatableError("TFLite's transposed convolution has no groups")
    filters = create_constant(writer.get_array(weight).transpose(1, 2, 3, 0))
    offsets = create_constant(writer.get_array(bias).reshape(-1) if bias else np.zeros(weight.shape[1]))
    window = kernel.window(weight.shape)
    y, start = windows.convolve_transposed(
        writer.read(x, CHANNELS_LAST), filters, offsets, window, kernel.size
    )
    return _place_image(windows.crop_image(y, start, kernel.size), call)


@translates(pooling.MaxPool2d, pooling.AveragePool2d)
def _write_pooling(writer: Writer, kernel: pooling.Pooling, call: Call) -> Placed:
    x = writer.read(call.inputs[0], CHANNELS_LAST)
    return _place_image(windows.pool(x, kernel.window, isinstance(kernel, pooling.AveragePool2d)), call)


def _is_other_axis(first: Kernel, second: image.Upsample) -> bool:
    return isinstance(first, image.Upsample) and first.linear == second.linear and first.axis != second.axis


@translates(image.Upsample)
def _write_upsample(writer: Writer, kernel: image.Upsample, call: Call) -> Placed:
    """The layer has a call for each axis, and the second replaces the first's operator."""
    (x,), (y,) = call.inputs, call.outputs
    previous = writer.producers.get(x.buffer)
    if previous and previous.layer == call.layer and _is_other_axis(previous.kernel, kernel):
        x = previous.inputs[0]
    return _place_image(
        windows.resize(writer.read(x, CHANNELS_LAST), (y.shape[2], y.shape[3]), kernel.linear), call
    )


def convert_indices(indices: Node, count: int) -> Node:
    """Return int32 indices below `count`. They are clamped, since TFLite Micro would read outside the table."""
    if count > _MAX_INDEX_COUNT:
        raise UntranslatableError(f"it indexes {count} values, and the limit is {_MAX_INDEX_COUNT}")
    return cast(clip(indices, 0, count - 1, may_fuse=False), INT32)


@translates(embedding.Gather)
def _write_gather(writer: Writer, kernel: embedding.Gather, call: Call) -> Node:
    (x, indices), (y,) = call.inputs, call.outputs
    count = x.shape[kernel.axis]
    if indices.size == indices.shape[kernel.axis]:
        return gather(writer.read(x), kernel.axis, convert_indices(writer.read(indices, shape=(-1,)), count))
    offsets = np.arange(x.size).reshape(x.shape).take([0], kernel.axis)
    stride = math.prod(x.shape[kernel.axis + 1 :])
    flat_indices = reshape(writer.read(indices) * stride + offsets, (y.size,))
    return gather(writer.read(x, shape=(-1,)), 0, convert_indices(flat_indices, x.size))


@translates(preprocess.UnitLength)
def _write_unit_length(writer: Writer, kernel: preprocess.UnitLength, call: Call) -> Node:
    x = writer.read_rows(call.inputs[0])
    divisor = reduce("SUM", x.apply("SQUARE"), -1).apply("SQRT")
    return x / (divisor + kernel.epsilon) if kernel.epsilon else _divide_unless_zero(x, divisor)


@translates(knn.CentroidScores)
def _write_centroid_scores(writer: Writer, kernel: knn.CentroidScores, call: Call) -> Node:
    x, centroids, seen = call.inputs
    differences = writer.read(x, shape=(-1, 1, x.shape[1])) - writer.read(centroids)
    scores = reduce("SUM", differences.apply("SQUARE"), -1).apply("SQRT").apply("NEG")
    return scores.apply("MINIMUM", np.where(writer.get_array(seen)[:, None] == 0, LOWEST_FLOAT, 0))


@translates(audio.LogMel)
def _write_log_mel(writer: Writer, kernel: audio.LogMel, call: Call) -> Node:
    return write_log_mel(kernel, writer.read(call.inputs[0]))
