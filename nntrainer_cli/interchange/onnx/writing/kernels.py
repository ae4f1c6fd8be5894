"""ONNX for the kernels of dense, image and arithmetic layers."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from nntrainer_cli.interchange.onnx.writing.writer import Writer, around, translates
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


def _gelu(w: Writer, x: str) -> str:
    return w.op("Mul", w.op("Mul", x, w.op("Add", w.op("Erf", w.op("Div", x, math.sqrt(2))), 1.0)), 0.5)


def _tanh_gelu(w: Writer, x: str) -> str:
    cubic = w.op("Add", x, w.op("Mul", w.op("Pow", x, 3.0), 0.044715))
    return w.op("Mul", x, w.op("Sigmoid", w.op("Mul", cubic, 2 * math.sqrt(2 / math.pi))))


_ACTIVATIONS: dict[str, Callable[[Writer, str], str]] = {
    "none": lambda w, x: x,
    "relu": lambda w, x: w.op("Relu", x),
    "relu6": lambda w, x: w.op("Clip", x, 0.0, 6.0),
    "leaky_relu": lambda w, x: w.op("LeakyRelu", x, alpha=0.01),
    "sigmoid": lambda w, x: w.op("Sigmoid", x),
    "hard_sigmoid": lambda w, x: w.op("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "tanh": lambda w, x: w.op("Tanh", x),
    "swish": lambda w, x: w.op("Mul", x, w.op("Sigmoid", x)),
    "hard_swish": lambda w, x: w.op("HardSwish", x),
    "gelu": _gelu,
    "tanh_gelu": _tanh_gelu,
    "sigmoid_gelu": lambda w, x: w.op("Mul", x, w.op("Sigmoid", w.op("Mul", x, 1.702))),
    "softplus": lambda w, x: w.op("Softplus", x),
    "elu": lambda w, x: w.op("Elu", x),
    "selu": lambda w, x: w.op("Selu", x),
    "mish": lambda w, x: w.op("Mul", x, w.op("Tanh", w.op("Softplus", x))),
    "softmax": lambda w, x: w.op("Softmax", x, axis=-1),
}
_OPERATORS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
#: The kernels that need only their settings and the names of their inputs.
_FORMULAS: dict[type[Kernel], Callable[..., str | list[str]]] = {
    activation.Activation: lambda w, k, x: activate(w, k.function, x),
    activation.Softmax: lambda w, k, x: w.op("Softmax", x),
    activation.LogSoftmax: lambda w, k, x: w.op("LogSoftmax", x),
    elementwise.Add: lambda w, k, a, b: w.op("Add", a, b),
    elementwise.Permute: lambda w, k, x: w.op("Transpose", x, perm=k.axes),
    arithmetic.Binary: lambda w, k, a, b: w.op(_OPERATORS[k.operation], a, b),
    arithmetic.Unary: lambda w, k, x: w.op(k.function.capitalize(), x),
    arithmetic.Power: lambda w, k, x: w.op("Pow", x, k.exponent),
    arithmetic.RoundToHalf: lambda w, k, x: w.cast(w.cast(x, TensorProto.FLOAT16)),
    selection.Compare: lambda w, k, a, b: w.cast(w.op(k.relation.title().replace("_", "Or"), a, b)),
    selection.Where: lambda w, k, condition, a, b: w.op("Where", w.op("Equal", condition, 0.0), b, a),
    selection.Clip: lambda w, k, x: w.op("Clip", x, k.low, k.high),
    linear.MatMul: lambda w, k, *xs: w.op("Gemm", *xs, transA=int(k.transpose_a), transB=int(k.transpose_b)),
    pooling.GlobalAveragePool: lambda w, k, x: w.op("GlobalAveragePool", x),
    pooling.GlobalMaxPool: lambda w, k, x: w.op("GlobalMaxPool", x),
    shape.Concat: lambda w, k, *parts: w.op("Concat", *parts, axis=k.axis),
    shape.Slice: lambda w, k, x: w.op("Slice", x, *map(w.integers, (k.start, k.stop, k.axis))),
    shape.Split: lambda w, k, x: w.split(x, k.axis, k.sizes),
    embedding.ToIndices: lambda w, k, x: w.cast(x, TensorProto.INT32),
}


def activate(w: Writer, function: str, x: str) -> str:
    return _ACTIVATIONS[function](w, x)


@translates(*_FORMULAS)
def _write_formula(w: Writer, kernel: Kernel, call: Call) -> str | list[str]:
    return _FORMULAS[type(kernel)](w, kernel, *w.values(call))


@translates(elementwise.Affine)
def _affine(w: Writer, kernel: elementwise.Affine, call: Call) -> str:
    y = w.op("Mul", *w.values(call), kernel.scale)
    return w.op("Add", y, kernel.shift) if kernel.shift else y


@translates(arithmetic.Broadcast)
def _broadcast(w: Writer, kernel: arithmetic.Broadcast, call: Call) -> str:
    return w.op("Expand", *w.values(call), w.sizes(call.outputs[0]))


@translates(arithmetic.SumTo)
def _sum(w: Writer, kernel: arithmetic.SumTo, call: Call) -> str:
    axes = [axis for axis, size in enumerate(kernel.shape) if size == 1]
    return w.op("ReduceSum", *w.values(call), w.integers(*axes))


@translates(arithmetic.BatchedMatMul)
def _batched_matmul(w: Writer, kernel: arithmetic.BatchedMatMul, call: Call) -> str:
    operands = zip(w.values(call), (kernel.transpose_a, kernel.transpose_b), strict=True)
    return w.op("MatMul", *(w.op("Transpose", x, perm=(0, 1, 3, 2)) if flip else x for x, flip in operands))


@translates(convolution.Conv2d, convolution.Conv2dInputGradient)
def _convolution(w: Writer, kernel: convolution.Convolution, call: Call) -> str:
    x, filters, bias = call.inputs
    top, bottom, left, right = kernel.padding
    return w.op(
        "Conv" if isinstance(kernel, convolution.Conv2d) else "ConvTranspose",
        w.value(x),
        w.value(filters),
        w.value(bias, bias and (bias.size,)),
        kernel_shape=filters.shape[2:],
        strides=kernel.stride,
        pads=(top, left, bottom, right),
        dilations=kernel.dilation,
        group=kernel.groups,
    )


@translates(pooling.MaxPool2d, pooling.AveragePool2d)
def _pooling(w: Writer, kernel: pooling.Pooling, call: Call) -> str:
    # Padding past the last window changes nothing, and ONNX Runtime rejects any that is as wide as a window.
    top, bottom, left, right = kernel.padding
    pads = top, left, min(bottom, kernel.size[0] - 1), min(right, kernel.size[1] - 1)
    operator = "MaxPool" if isinstance(kernel, pooling.MaxPool2d) else "AveragePool"
    return w.op(operator, *w.values(call), kernel_shape=kernel.size, strides=kernel.stride, pads=pads)


@translates(image.Upsample)
def _upsample(w: Writer, kernel: image.Upsample, call: Call) -> str:
    scales = w.constant([kernel.factor if axis == kernel.axis else 1 for axis in range(4)])
    return w.op("Resize", *w.values(call), "", scales, mode="linear" if kernel.linear else "nearest")


@translates(batch_norm.Normalize)
def _batch_norm(w: Writer, kernel: batch_norm.Normalize, call: Call) -> str:
    x, moments, gamma, beta = call.inputs
    mean, variance = w.values(w.producers[moments.buffer])
    rows = w.value(x, None if kernel.axis == 1 else around(x.shape, kernel.axis))
    y = w.op(
        "BatchNormalization", rows, w.value(gamma), w.value(beta), mean, variance, epsilon=kernel.epsilon
    )
    return y if kernel.axis == 1 else w.reshape(y, w.shape(x))


@translates(layer_norm.LayerNorm)
def _layer_norm(w: Writer, kernel: layer_norm.LayerNorm, call: Call) -> str:
    x, gamma, beta = w.values(call)
    if kernel.centred and gamma:
        return w.op("LayerNormalization", x, gamma, beta, epsilon=kernel.epsilon)
    if kernel.centred:
        x = w.op("Sub", x, w.op("ReduceMean", x, axes=[1]))
    variance = w.op("ReduceMean", w.op("Mul", x, x), axes=[1])
    y = w.op("Div", x, w.op("Sqrt", w.op("Add", variance, kernel.epsilon)))
    y = w.op("Mul", y, gamma) if gamma else y
    return w.op("Add", y, beta) if beta else y


@translates(embedding.Gather)
def _gather(w: Writer, kernel: embedding.Gather, call: Call) -> str:
    x, indices = w.values(call)
    indices = w.op("Expand", indices, w.sizes(call.outputs[0]))
    return w.op("GatherElements", x, indices, axis=kernel.axis)


def _divide_unless_zero(w: Writer, x: str, divisor: str) -> str:
    return w.op("Div", x, w.op("Where", w.op("Equal", divisor, 0.0), 1.0, divisor))


@translates(preprocess.MinMaxScale)
def _min_max_scale(w: Writer, kernel: preprocess.MinMaxScale, call: Call) -> str:
    shifted = w.op("Sub", *w.values(call), w.op("ReduceMin", *w.values(call)))
    return _divide_unless_zero(w, shifted, w.op("ReduceMax", shifted))


@translates(preprocess.UnitLength)
def _unit_length(w: Writer, kernel: preprocess.UnitLength, call: Call) -> str:
    (x,) = w.values(call)
    return _divide_unless_zero(w, x, w.op("Add", w.op("ReduceL2", x, axes=[1]), kernel.epsilon))


@translates(knn.CentroidScores)
def _centroid_scores(w: Writer, kernel: knn.CentroidScores, call: Call) -> str:
    x, centroids, seen = call.inputs
    differences = w.op("Sub", w.value(x, (-1, 1, x.shape[1])), w.value(centroids))
    scores = w.op("Neg", w.op("ReduceL2", differences, axes=[2], keepdims=0))
    return w.op("Where", w.op("Equal", w.value(seen), 0.0), float(np.finfo(np.float32).min), scores)


@translates(audio.LogMel)
def _log_mel(w: Writer, kernel: audio.LogMel, call: Call) -> str:
    (x,) = call.inputs
    filters = np.empty((kernel.size // 2 + 1, kernel.bands))
    kernel.fill_filters(filters)
    hop, size = (w.constant(count, dtype=np.int64) for count in (kernel.hop, kernel.size))
    spectra = w.op(
        "STFT", w.value(x, (-1, x.shape[1], 1)), hop, w.constant(kernel.window()), size, onesided=1
    )
    # For the way back: the sample rate, and where the bands start and end, in hertz.
    hertz = 700 * kernel.size / kernel.corner, 700 * math.expm1(kernel.low), 700 * math.expm1(kernel.high)
    w.nodes[-1].doc_string = " ".join(f"{each:.12g}" for each in hertz)
    powers = w.op("ReduceSumSquare", spectra, axes=[3], keepdims=0)
    return w.op("Log", w.op("Add", w.op("MatMul", powers, w.constant(filters)), kernel.epsilon))
