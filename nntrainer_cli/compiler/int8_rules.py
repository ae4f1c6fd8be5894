"""For each float kernel that has an int8 form: the function that traces that form.

A rule raises `StaysFloatError` before it traces anything.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nntrainer_cli.compiler.derived import FilterSource
from nntrainer_cli.compiler.int8_rewriter import (
    CHANNELS_LAST,
    Codes,
    Constant,
    Epilogue,
    Int8Rewriter,
    Order,
    StaysFloatError,
    get_clamp_range,
)
from nntrainer_cli.compiler.layout import Axis, Layout
from nntrainer_cli.graph.int8 import is_quantized
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.activation import Activation, Softmax
from nntrainer_cli.ops.arithmetic import Binary, Broadcast, SumTo
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.convolution import Conv2d, Conv2dInputGradient
from nntrainer_cli.ops.elementwise import Add, Affine, Permute
from nntrainer_cli.ops.image import Upsample
from nntrainer_cli.ops.int8 import FULL_RANGE, FakeQuantize, Quantization, Quantize
from nntrainer_cli.ops.int8_activation import SOFTMAX_OUTPUT, Int8Lookup, Int8Softmax
from nntrainer_cli.ops.int8_arithmetic import Int8Add, Int8Multiply
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Int8ConvolveTransposed, create_dense_geometry
from nntrainer_cli.ops.int8_image import Int8Mean, Int8Pool, Int8Upsample
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.pooling import AveragePool2d, GlobalAveragePool, GlobalMaxPool, MaxPool2d, Pooling
from nntrainer_cli.ops.selection import Clip
from nntrainer_cli.ops.shape import Concat, Slice, Split
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.window import Window

type Rule = Callable[[Int8Rewriter, Call], None]

RULES: dict[type[Kernel], Rule] = {}
NO_KERNEL = "it has no int8 kernel"
#: The most codes whose sum, each less its zero point, fits int32.
_MAX_SUMMED_COUNT = (2**31 - 1) // 255


def lowers(*kernel_types: type[Kernel]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kernel_types, rule))
        return rule

    return register


def _get_declared_order(x: Tensor) -> Order:
    return tuple(range(len(x.shape)))


def _look_up(rewriter: Int8Rewriter, function: str, codes: Codes, epilogue: Epilogue) -> None:
    tensor = codes.tensor
    if (function, epilogue.quantization, epilogue.bounds) != ("none", codes.quantization, FULL_RANGE):
        tensor = rewriter.emit(
            Int8Lookup(function, codes.quantization, epilogue.quantization, epilogue.bounds), tensor
        )
    rewriter.store_with_layout(epilogue, tensor, codes.layout)


def quantize(x: Tensor, quantization: Quantization) -> Codes:
    tensor = Quantize(quantization)(x).reshape(x.shape[0], -1)
    return Codes(tensor, Layout.create(tensor.shape[1:]), quantization)


@lowers(FakeQuantize)
def _lower_marker(rewriter: Int8Rewriter, call: Call) -> None:
    """A marker that is in no epilogue: after a float call, a constant, or codes of another quantization."""
    assert isinstance(call.kernel, FakeQuantize)
    (x,), (y,), quantization = call.inputs, call.outputs, call.kernel.quantization
    value, node = rewriter.values.get(x.buffer), rewriter.options.graph.by_name[call.layer]
    if isinstance(value, Codes):
        if x.shape[0] != value.tensor.shape[0]:
            raise StaysFloatError("it computes across samples")
        _look_up(rewriter, "none", value, rewriter.find_epilogue(y, quantization))
    elif node.type == "weight" or (value and value.quantization == quantization):
        rewriter.keep(call)  # for float readers; without any it is dropped
        rewriter.values[y.buffer] = value or Constant(next(iter(node.weights.values())), quantization)
    else:
        rewriter.store(y, quantize(x, quantization))


def _lower_leaky_relu(rewriter: Int8Rewriter, call: Call, slope: float) -> None:
    """`call` is the relu of a layer with a `negative_slope`, which adds that to the scaled negative part."""
    addition, codes = rewriter.sole_readers[call.outputs[0].buffer], rewriter.get_codes(call.inputs[0])
    scaling = rewriter.producers[addition.inputs[1].buffer]
    epilogue = rewriter.find_epilogue(addition.outputs[0])
    kernel = Int8Lookup("leaky_relu", codes.quantization, epilogue.quantization, epilogue.bounds, slope)
    rewriter.fused_calls.update((rewriter.producers[scaling.inputs[0].buffer], scaling, addition))
    rewriter.store_with_layout(epilogue, rewriter.emit(kernel, codes.tensor), codes.layout)


def _find_concat_quantization(rewriter: Int8Rewriter, call: Call) -> Quantization | None:
    """Return the quantization of the layer's output if that is a concatenation of the call's result with others."""
    reader = rewriter.sole_readers.get(call.outputs[0].buffer)
    if reader and isinstance(reader.kernel, Concat) and reader.layer == call.layer:
        return rewriter.find_epilogue(reader.outputs[0]).quantization
    return None


@lowers(Activation, Clip, Affine)
def _lower_activation(rewriter: Int8Rewriter, call: Call) -> None:
    x, y, kernel = call.inputs[0], call.outputs[0], call.kernel
    slope = getattr(rewriter.options.graph.by_name[call.layer].layer, "negative_slope", None)
    if slope is not None and kernel == Activation("relu"):
        _lower_leaky_relu(rewriter, call, slope)
        return
    if not (limits := get_clamp_range(kernel)):
        if not isinstance(kernel, Activation):
            raise StaysFloatError(NO_KERNEL)
        epilogue = rewriter.find_epilogue(y, _find_concat_quantization(rewriter, call))
        _look_up(rewriter, kernel.function, rewriter.get_codes(x), epilogue)
        return
    codes = rewriter.get_codes(x)
    try:
        epilogue = rewriter.find_epilogue(y)
    except StaysFloatError:
        epilogue = rewriter.find_epilogue(y, codes.quantization)
    low, high = epilogue.bounds
    first, last = (min(max(code, low), high) for code in epilogue.quantization.compute_bounds(*limits))
    _look_up(rewriter, "none", codes, epilogue._replace(bounds=(first, last)))


@lowers(Softmax)
def _lower_softmax(rewriter: Int8Rewriter, call: Call) -> None:
    (x,), (y,) = call.inputs, call.outputs
    rewriter.find_epilogue(y)  # Without a key, the probabilities keep their float32 precision.
    codes, order = rewriter.get_codes(x), _get_declared_order(x)
    tensor = rewriter.emit(Int8Softmax(codes.quantization), rewriter.load(x, order))
    rewriter.store_result(Epilogue(y, SOFTMAX_OUTPUT, FULL_RANGE, ()), tensor, order, codes.tensor.shape[0])


def _get_int8_weights(rewriter: Int8Rewriter, call: Call) -> tuple[Weight, Weight | None]:
    """Return the filter or matrix of the layer of `call`, and its bias."""
    node = rewriter.options.graph.by_name[call.layer]
    weight = next((each for each in node.weights.values() if each.has_int8_codes), None)
    if weight is None:
        is_supported = node.layer.is_dense or "filter" in node.weights
        raise StaysFloatError("it has no 'quantization' key" if is_supported else NO_KERNEL)
    if "loraA" in node.weights:
        raise StaysFloatError("it has a LoRA adapter")
    return weight, node.weights.get("bias")


def _find_weighted_epilogue(rewriter: Int8Rewriter, call: Call) -> Epilogue:
    try:
        return rewriter.find_epilogue(call.outputs[0])
    except StaysFloatError:
        raise StaysFloatError("its activation needs the key 'preactivation_quantization'") from None


def _fuse_residual(
    rewriter: Int8Rewriter, kernel: Int8Convolve, y: Tensor, epilogue: Epilogue
) -> tuple[Int8Convolve, Tensor | None, Epilogue]:
    """If only an addition reads the result `y`, and its other term exists, return the kernel that performs it too."""
    addition = rewriter.sole_readers.get(epilogue.result.buffer)
    if addition and isinstance(addition.kernel, Add):
        other = next(x for x in addition.inputs if x.buffer is not epilogue.result.buffer)
        with suppress(StaysFloatError):
            codes, final = rewriter.get_codes(other), rewriter.find_epilogue(addition.outputs[0])
            fused = replace(
                kernel, residual=Int8Add(kernel.output, codes.quantization, final.quantization, final.bounds)
            )
            if rewriter.options.engine.fuses_int8_residual(fused):
                return (
                    fused,
                    other.reshape(*y.shape),
                    final._replace(calls=(*epilogue.calls, addition, *final.calls)),
                )
    return kernel, None, epilogue


def _emit_convolution(
    rewriter: Int8Rewriter,
    call: Call,
    geometry: Geometry,
    x: Tensor,
    filters: FilterSource,
    epilogue: Epilogue,
) -> None:
    y, batch_size = call.outputs[0], rewriter.get_batch_size(call.inputs[:1])
    order = CHANNELS_LAST if len(y.shape) == 4 else _get_declared_order(y)
    kernel = Int8Convolve(geometry, filters.input, filters.output, epilogue.bounds)
    kernel, addend, epilogue = _fuse_residual(rewriter, kernel, y, epilogue)
    kernel = replace(kernel, packing=rewriter.options.engine.select_int8_packing(kernel) or kernel.packing)
    residual = addend and rewriter.load(addend, order).reshape(*geometry.shape(of_x=False))
    tensor = rewriter.emit(kernel, x.reshape(*geometry.shape(of_x=True)), residual, filters=filters)
    rewriter.store_result(epilogue, tensor.reshape(*(y.shape[axis] for axis in order)), order, batch_size)


@lowers(Conv2d, Conv2dInputGradient)
def _lower_convolution(rewriter: Int8Rewriter, call: Call) -> None:
    kernel, x, y = call.kernel, call.inputs[0], call.outputs[0]
    assert isinstance(kernel, Conv2d | Conv2dInputGradient)
    weight, bias = _get_int8_weights(rewriter, call)
    epilogue, codes = _find_weighted_epilogue(rewriter, call), rewriter.get_codes(x)
    channel_count, *size = weight.shape[1:]
    quantizations = codes.quantization, epilogue.quantization
    filters = FilterSource(weight, bias, *quantizations, weight.shape[1:], (1, 2, 0), (*size, channel_count))
    image, positions = (x, y) if isinstance(kernel, Conv2d) else (y, x)
    sizes = x.shape[0], (image.shape[2], image.shape[3]), image.shape[1], positions.shape[1]
    geometry = Geometry(kernel.window(weight.shape), *sizes, kernel.groups)
    source = rewriter.load(x, CHANNELS_LAST)
    if isinstance(kernel, Conv2d):
        _emit_convolution(rewriter, call, geometry, source, filters, epilogue)
        return
    transposed = Int8ConvolveTransposed(geometry, *quantizations, epilogue.bounds)
    packing = rewriter.options.engine.select_int8_packing(transposed.convolution) or transposed.packing
    tensor = rewriter.emit(replace(transposed, packing=packing), source, filters=filters)
    rewriter.store_result(epilogue, tensor, CHANNELS_LAST, codes.tensor.shape[0])


@lowers(MatMul)
def _lower_dense(rewriter: Int8Rewriter, call: Call) -> None:
    """If each row lies in one piece, in whatever order, the weights take that order and the codes stay."""
    weight, bias = _get_int8_weights(rewriter, call)
    x, epilogue = call.inputs[0], _find_weighted_epilogue(rewriter, call)
    codes = rewriter.get_codes(x)
    row_count, width = codes.get_sample_shape(x)
    groups = codes.layout.split_axes((row_count, width))
    if groups and Layout.merge_axes(groups[0]) == Layout.merge_axes([Axis(row_count, width)]):
        columns = Layout.merge_axes(groups[1])
    else:
        codes, columns = rewriter.make_contiguous(codes), Layout.create((width,))
    order = columns.get_shape(), columns.get_stored_order(), (1, 1, width)
    filters = FilterSource(weight, bias, codes.quantization, epilogue.quantization, *order)
    geometry = create_dense_geometry(x.shape[0], width, call.outputs[0].shape[1])
    _emit_convolution(rewriter, call, geometry, codes.tensor, filters, epilogue)


def _find_binary_epilogue(rewriter: Int8Rewriter, call: Call) -> Epilogue:
    """In an `addition` of more than two inputs, a partial sum gets the range that its terms can reach."""
    y, node = call.outputs[0], rewriter.options.graph.by_name[call.layer]
    successor = rewriter.sole_readers.get(y.buffer)
    is_partial = successor and successor.layer == call.layer and isinstance(successor.kernel, Add | Binary)
    if not (is_partial and node.type == "addition" and is_quantized(node)):
        return rewriter.find_epilogue(y)
    a, b = (rewriter.get_value(x).quantization for x in call.inputs)
    scale = float(np.float32(a.scale + b.scale))
    zero_point = round((a.scale * a.zero_point + b.scale * b.zero_point) / scale)
    return Epilogue(y, Quantization(scale, zero_point), FULL_RANGE, ())


@lowers(Add, Binary)
def _lower_binary(rewriter: Int8Rewriter, call: Call) -> None:
    operation = call.kernel.operation if isinstance(call.kernel, Binary) else "add"
    if operation == "divide":
        raise StaysFloatError(NO_KERNEL)
    epilogue, order = _find_binary_epilogue(rewriter, call), rewriter.select_order(*call.inputs)
    a, b = (rewriter.get_value(x).quantization for x in call.inputs)
    settings = a, b, epilogue.quantization, epilogue.bounds
    kernel = (
        Int8Multiply(*settings) if operation == "multiply" else Int8Add(*settings, operation == "subtract")
    )
    tensor = kernel(*(rewriter.load(x, order) for x in call.inputs))
    rewriter.store_result(epilogue, tensor, order, rewriter.get_batch_size(call.inputs))


def _require_summable(count: int) -> None:
    if count > _MAX_SUMMED_COUNT:
        raise StaysFloatError(f"its sum of {count} codes could overflow int32")


@lowers(MaxPool2d, AveragePool2d, GlobalAveragePool, GlobalMaxPool)
def _lower_pooling(rewriter: Int8Rewriter, call: Call) -> None:
    """Pooling keeps its input's quantization, but a global average can round once to another."""
    kernel, x, y = call.kernel, call.inputs[0], call.outputs[0]
    codes, (batch, channel_count, height, width) = rewriter.get_codes(x), x.shape
    window = kernel.window if isinstance(kernel, Pooling) else Window((height, width))
    is_average = isinstance(kernel, AveragePool2d | GlobalAveragePool)
    _require_summable(is_average * math.prod(window.size))
    epilogue = rewriter.find_epilogue(y, codes.quantization)
    if isinstance(kernel, GlobalAveragePool):
        with suppress(StaysFloatError):
            epilogue = rewriter.find_epilogue(y)
    source = rewriter.load(x, CHANNELS_LAST)
    if epilogue.quantization == codes.quantization:
        geometry = Geometry(window, batch, (height, width), channel_count, channel_count)
        tensor = Int8Pool(geometry, is_average, codes.quantization, epilogue.bounds)(source)
    else:
        mean = Int8Mean(1, codes.quantization, epilogue.quantization, bounds=epilogue.bounds)
        tensor = mean(source.reshape(batch, -1, channel_count)).reshape(batch, 1, 1, channel_count)
    rewriter.store_result(epilogue, tensor, CHANNELS_LAST, codes.tensor.shape[0])


@lowers(SumTo)
def _lower_reduction(rewriter: Int8Rewriter, call: Call) -> None:
    """A mean is traced as a sum that an `Affine` then divides."""
    (x,), (y,) = call.inputs, call.outputs
    axes = [axis for axis, size in enumerate(x.shape) if size != y.shape[axis]]
    if 0 in axes or (len(axes) != 1 and y.size != y.shape[0]):
        raise StaysFloatError(NO_KERNEL)
    _require_summable(x.size // y.size)
    divider = rewriter.sole_readers.get(y.buffer)
    dividers = (divider,) if divider and divider.kernel == Affine(y.size / x.size) else ()
    epilogue = rewriter.find_epilogue(dividers[0].outputs[0] if dividers else y)
    codes, order = rewriter.get_codes(x), rewriter.select_order(x)
    source = rewriter.load(x, order)
    axis, source = (order.index(axes[0]), source) if len(axes) == 1 else (1, source.reshape(x.shape[0], -1))
    tensor = Int8Mean(axis, codes.quantization, epilogue.quantization, bool(dividers), epilogue.bounds)(
        source
    )
    rewriter.fused_calls.update(dividers)
    rewriter.store_result(
        epilogue, tensor.reshape(*(y.shape[axis] for axis in order)), order, codes.tensor.shape[0]
    )


def _store_moved(rewriter: Int8Rewriter, y: Tensor, tensor: Tensor, order: Order, codes: Codes) -> None:
    """Record `tensor`, which has the quantization of `codes`, as the float tensor `y`."""
    rewriter.store_result(
        Epilogue(y, codes.quantization, FULL_RANGE, ()), tensor, order, codes.tensor.shape[0]
    )


@lowers(Upsample)
def _lower_upsampling(rewriter: Int8Rewriter, call: Call) -> None:
    """The layer's calls for the width and the height become one, which rounds once."""
    x, calls = call.inputs[0], [call]
    assert isinstance(call.kernel, Upsample)
    codes, successor = rewriter.get_codes(x), rewriter.sole_readers.get(call.outputs[0].buffer)
    if successor and successor.layer == call.layer and isinstance(successor.kernel, Upsample):
        calls.append(successor)
    y = calls[-1].outputs[0]
    if len(y.shape) != 4 or y.shape[:2] != x.shape[:2]:
        raise StaysFloatError(NO_KERNEL)
    kernel = Int8Upsample((y.shape[2] // x.shape[2], y.shape[3] // x.shape[3]), call.kernel.linear)
    rewriter.fused_calls.update(calls)
    _store_moved(rewriter, y, kernel(rewriter.load(x, CHANNELS_LAST)), CHANNELS_LAST, codes)


@lowers(Permute)
def _lower_permute(rewriter: Int8Rewriter, call: Call) -> None:
    assert isinstance(call.kernel, Permute)
    if call.kernel.axes[0]:
        raise StaysFloatError(NO_KERNEL)
    rewriter.store(call.outputs[0], rewriter.permute(call.inputs[0], call.kernel.axes))


def _reorder_axis(kernel: Any, order: Order) -> Any:
    """Return `kernel`, which works along one axis, for operands whose axes are in `order`."""
    if not kernel.axis:
        raise StaysFloatError(NO_KERNEL)
    return replace(kernel, axis=order.index(kernel.axis))


@lowers(Slice, Split)
def _lower_slice(rewriter: Int8Rewriter, call: Call) -> None:
    (x,) = call.inputs
    codes, order = rewriter.get_codes(x), rewriter.select_order(x)
    kernel = _reorder_axis(call.kernel, order)
    for y, tensor in zip(call.outputs, kernel.emit(rewriter.load(x, order)), strict=True):
        _store_moved(rewriter, y, tensor, order, codes)


@lowers(Concat)
def _lower_concat(rewriter: Int8Rewriter, call: Call) -> None:
    """Parts of another quantization than the result's are requantized first."""
    y, order = call.outputs[0], rewriter.select_order(*call.inputs)
    kernel = _reorder_axis(call.kernel, order)
    quantizations = {rewriter.get_value(x).quantization for x in call.inputs}
    quantization = quantizations.pop() if len(quantizations) == 1 else rewriter.find_epilogue(y).quantization
    parts = []
    for x in call.inputs:
        part = rewriter.load(x, order, quantization)
        is_constant = isinstance(rewriter.get_value(x), Constant)
        parts.append(Broadcast((x.shape[0], *part.shape[1:]))(part) if is_constant else part)
    epilogue = Epilogue(y, quantization, FULL_RANGE, ())
    rewriter.store_result(epilogue, kernel(*parts), order, rewriter.get_batch_size(call.inputs))
