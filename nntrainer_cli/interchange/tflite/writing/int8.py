"""The trace of an int8 model, and the rules of the int8 kernels. Each operator gives our codes in TFLite Micro."""

from dataclasses import replace
from functools import partial

import numpy as np

from nntrainer_cli.compiler.derived import FilterFileReader, KernelConstants
from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.int8 import lower_to_int8
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.interchange.graph_export import GraphExport, name_outputs
from nntrainer_cli.interchange.tflite.writing import windows
from nntrainer_cli.interchange.tflite.writing.activations import CLIP_RANGES, OPERATORS
from nntrainer_cli.interchange.tflite.writing.kernels import write_reduction
from nntrainer_cli.interchange.tflite.writing.node import (
    FLOAT32,
    FUSED_ACTIVATION,
    FUSED_RANGES,
    INT8,
    INT32,
    Node,
    apply_dense,
    cast,
    combine,
    create_constant,
    create_integers,
    gather,
    pad,
    reshape,
)
from nntrainer_cli.interchange.tflite.writing.writer import Placed, Writer, translates
from nntrainer_cli.ops.int8 import (
    FULL_RANGE,
    Bounds,
    Dequantize,
    FakeQuantize,
    Filters,
    Quantization,
    Quantize,
)
from nntrainer_cli.ops.int8_activation import (
    SIGMOID_OUTPUT,
    SOFTMAX_OUTPUT,
    TANH_OUTPUT,
    Int8Lookup,
    Int8Softmax,
)
from nntrainer_cli.ops.int8_arithmetic import Int8Add, Int8Binary, Int8Multiply
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Int8ConvolveTransposed
from nntrainer_cli.ops.int8_image import Int8Mean, Int8Pad, Int8Pool, Int8Upsample
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.window import Window


class Int8Writer(Writer):
    def __init__(self, schedule: Schedule, export: GraphExport, parameters: Parameters) -> None:
        super().__init__(schedule, {})
        self._export, self._parameters = export, parameters
        self._readers, self._results = schedule.readers(), schedule.kept()
        for name, weight in export.model.graph.weights.items():
            if name in parameters.tensors:
                self.constants[parameters.tensors[name].buffer] = export.read_weight(weight)
        for derivation in dict.fromkeys(parameters.derived.values()):
            arrays = {x.buffer: np.empty(*x.spec) for x in derivation.tensors}
            derivation.contents.fill(export.sources.__getitem__, *arrays.values())
            self.constants |= arrays

    def read_filters(self, call: Call, channel_count: int) -> Filters:
        """Return the weights of a convolution or a dense layer."""
        contents = self._parameters.derived[call.inputs[-1].buffer.name].contents
        assert isinstance(contents, KernelConstants) and contents.filters is not None
        return FilterFileReader(contents.filters, self._export.sources.__getitem__)(0, channel_count)

    def find_input_quantization(self, x: Tensor) -> Quantization | None:
        kernels = {call.kernel for call in self._readers[x.buffer]}
        kernel = next(iter(kernels), None)
        is_only_quantized = len(kernels) == 1 and x.buffer not in self._results
        return kernel.output if isinstance(kernel, Quantize) and is_only_quantized else None

    def find_output_codes(self, y: Tensor) -> Tensor:
        call = self.producers.get(y.buffer)
        is_dequantized = call and isinstance(call.kernel, Dequantize) and not self.is_constant(y)
        return call.inputs[0].reshape(*y.shape) if call and is_dequantized else y


def create_int8_writer(export: GraphExport) -> tuple[Schedule, Writer]:
    """Trace one sample, and run the int8 pass as the `numpy` engine does."""
    model = export.model
    weights = [replace(weight, storage="FP32") for weight in model.graph.weights.values()]
    parameters = Parameters(weights, "float32", None, training=False)
    options = CompileOptions(model, parameters, create_engine(this_machine("numpy")))
    schedule = trace_forward(options, "infer", 1)
    schedule.drop_dead_calls()
    if model.settings.compute_type == "INT8":
        lower_to_int8(schedule, options)
    schedule.results = name_outputs(model.graph, schedule.results.values())
    return schedule, Int8Writer(schedule, export, parameters)


def _quantize(x: Node, quantization: Quantization) -> Node:
    if x.quantization == quantization:
        return x
    return Node(x.shape, INT8, "QUANTIZE", (x,), quantization=quantization)


def _dequantize(x: Node) -> Node:
    return Node(x.shape, FLOAT32, "DEQUANTIZE", (x,))


def _clamp(x: Node, bounds: Bounds) -> Node:
    """Clamp codes to `bounds`, if possible with an option of the operator of `x`, which must have no other reader."""
    assert x.quantization is not None
    if bounds == FULL_RANGE:
        return x
    for option, limits in FUSED_RANGES.items():
        if x.can_fuse_activation and Quantization(*x.quantization).compute_bounds(*limits) == bounds:
            return replace(x, options={**x.options, FUSED_ACTIVATION: option})
    for kind, code, limit in zip(("MAXIMUM", "MINIMUM"), bounds, FULL_RANGE, strict=True):
        x = x if code == limit else x.apply(kind, create_constant(code, INT8, quantization=x.quantization))
    return x


def _finish(x: Node, output: Quantization, bounds: Bounds) -> Node:
    """Give the operator of `x` the quantization of its result, and its clamp."""
    return _clamp(replace(x, quantization=output), bounds)


@translates(Quantize)
def _write_quantize(writer: Writer, kernel: Quantize, call: Call) -> Placed:
    return writer.map_elements(call, lambda x: _quantize(x, kernel.output))


@translates(Dequantize)
def _write_dequantize(writer: Writer, kernel: Dequantize, call: Call) -> Placed:
    return writer.map_elements(call, _dequantize)


@translates(FakeQuantize)
def _write_fake_quantize(writer: Writer, kernel: FakeQuantize, call: Call) -> Placed:
    return writer.map_elements(call, lambda x: _dequantize(_quantize(x, kernel.quantization)))


def _create_weights(filters: Filters, input_scale: float, is_dense: bool = False) -> tuple[Node, Node]:
    """A dense layer whose scales are all equal gets a single one, which older runtimes require."""
    scales = filters.scales[:1] if is_dense and not np.ptp(filters.scales) else filters.scales
    codes = create_constant(filters.codes, INT8, scales=scales)
    bias = create_constant(filters.bias, INT32, scales=scales * np.float32(input_scale))
    return reshape(codes, (len(filters.codes), -1)) if is_dense else codes, bias


@translates(Int8Convolve)
def _write_convolution(writer: Writer, kernel: Int8Convolve, call: Call) -> Node:
    assert isinstance(writer, Int8Writer)
    geometry, x = kernel.geometry, writer.read(call.inputs[0])
    is_dense = (geometry.window, geometry.image, geometry.groups) == (Window((1, 1)), (1, 1), 1)
    codes, bias = _create_weights(writer.read_filters(call, geometry.filters), kernel.input.scale, is_dense)
    y = apply_dense(x, codes, bias) if is_dense else windows.convolve(x, codes, bias, geometry.window)
    return _finish(y, kernel.output, kernel.bounds)


@translates(Int8ConvolveTransposed)
def _write_transposed_convolution(writer: Writer, kernel: Int8ConvolveTransposed, call: Call) -> Node:
    assert isinstance(writer, Int8Writer)
    geometry, x = kernel.geometry, writer.read(call.inputs[0])
    codes, bias = _create_weights(writer.read_filters(call, geometry.channels), kernel.input.scale)
    y, start = windows.convolve_transposed(x, codes, bias, geometry.window, geometry.image)
    return windows.crop_image(_finish(y, kernel.output, kernel.bounds), start, geometry.image)


@translates(Int8Add, Int8Multiply)
def _write_binary(writer: Writer, kernel: Int8Binary, call: Call) -> Placed:
    kind = ("SUB" if kernel.subtract else "ADD") if isinstance(kernel, Int8Add) else "MUL"

    def write(*operands: Node) -> Node:
        pairs = zip(operands, (kernel.a, kernel.b), strict=True)
        a, b = (x if x.data is None else replace(x, quantization=quantization) for x, quantization in pairs)
        return _finish(combine(kind, a, b), kernel.output, kernel.bounds)

    return writer.map_elements(call, write)


def _write_clip(kernel: Int8Lookup, x: Node) -> Node:
    output, (low, high) = kernel.output, kernel.bounds
    first, last = (min(max(code, low), high) for code in output.compute_bounds(*CLIP_RANGES[kernel.function]))
    if (first, last) == (output.zero_point, FULL_RANGE[1]):
        return replace(x.apply("RELU"), quantization=output)
    if x.quantization == output and last < FULL_RANGE[1] and (first, last) == output.compute_bounds(0, 6):
        return x.apply("RELU6")
    return _clamp(_quantize(x, output), (first, last))


def write_table(kernel: Int8Lookup, x: Node) -> Node:
    """Return `kernel` as a look-up in its table."""
    table = np.empty(256, np.int8)
    kernel.fill_constants(None, table)
    codes = create_constant(np.roll(table, -FULL_RANGE[0]), INT8, quantization=kernel.output)
    y = gather(codes, 0, cast(x, INT32).apply("ADD", create_integers(-FULL_RANGE[0])))
    return replace(y, description=f"table {kernel.function} {kernel.bounds[0]} {kernel.bounds[1]}")


def _write_function(kernel: Int8Lookup, x: Node) -> Node:
    if kernel.function in CLIP_RANGES:
        return _write_clip(kernel, x)
    if kernel.function == "leaky_relu":
        return _finish(x.apply("LEAKY_RELU", Alpha=kernel.alpha), kernel.output, kernel.bounds)
    has_operator = {
        "sigmoid": kernel.output == SIGMOID_OUTPUT,
        "tanh": kernel.output == TANH_OUTPUT,
        "hard_swish": kernel.input.scale < 128 * kernel.output.scale,
        "elu": True,
    }
    if has_operator.get(kernel.function):
        return _finish(x.apply(OPERATORS[kernel.function]), kernel.output, kernel.bounds)
    return write_table(kernel, x)


@translates(Int8Lookup)
def _write_lookup(writer: Writer, kernel: Int8Lookup, call: Call) -> Placed:
    return writer.map_elements(call, partial(_write_function, kernel), 1)


@translates(Int8Softmax)
def _write_softmax(writer: Writer, kernel: Int8Softmax, call: Call) -> Node:
    return replace(writer.read_rows(call.inputs[0]).apply("SOFTMAX", Beta=1.0), quantization=SOFTMAX_OUTPUT)


@translates(Int8Pool)
def _write_pooling(writer: Writer, kernel: Int8Pool, call: Call) -> Node:
    return _clamp(
        windows.pool(writer.read(call.inputs[0]), kernel.geometry.window, kernel.average), kernel.bounds
    )


@translates(Int8Mean)
def _write_mean(writer: Writer, kernel: Int8Mean, call: Call) -> Placed:
    finish = partial(_finish, output=kernel.output, bounds=kernel.bounds)
    return write_reduction(writer, "MEAN" if kernel.average else "SUM", call, [kernel.axis], finish)


@translates(Int8Pad)
def _write_pad(writer: Writer, kernel: Int8Pad, call: Call) -> Node:
    x = writer.read(call.inputs[0])
    return pad(x, kernel.widths, None if x.quantization and x.quantization[1] == kernel.code else kernel.code)


@translates(Int8Upsample)
def _write_upsample(writer: Writer, kernel: Int8Upsample, call: Call) -> Node:
    _, height, width, _ = call.outputs[0].shape
    return windows.resize(writer.read(call.inputs[0]), (height, width), kernel.bilinear)
