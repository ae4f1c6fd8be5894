"""Small TensorFlow Lite models, written with LiteRT's own classes of the schema, and running them there."""

import re

import flatbuffers
import numpy as np

from tests.oracles import import_oracle

schema = import_oracle("ai_edge_litert.schema_py_generated")
litert = import_oracle("ai_edge_litert.interpreter")

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
FUSED = schema.ActivationFunctionType
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_KEEPS_GRID = ("PAD", "RESHAPE", "AVERAGE_POOL_2D", "MAX_POOL_2D")
#: Those of version 1 take neither int8 nor quantised weights with float input.
_VERSIONS = {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 4, "DEQUANTIZE": 3}


def interpreter(content):
    runtime = litert.Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    runtime.allocate_tensors()
    return runtime


def run_lite(path, *inputs):
    """A list of outputs for a batch. Quantised ends are given and taken as the numbers that they stand for."""
    runtime, results = interpreter(path.read_bytes()), []
    for sample in zip(*inputs, strict=True):
        for details, x in zip(runtime.get_input_details(), sample, strict=True):
            scale, zero = details["quantization"]
            codes = np.rint(x / scale) + zero if scale else x
            runtime.set_tensor(details["index"], codes[None].astype(details["dtype"]))
        runtime.invoke()
        results.append(
            [
                (runtime.get_tensor(each["index"]).astype("f") - zero) * (scale or 1)
                for each in runtime.get_output_details()
                for scale, zero in [each["quantization"]]
            ]
        )
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def serialize(table, identifier):
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder), identifier)
    return bytes(builder.Output())


def channels_first(x):
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x


class Lite:
    """`lite.ADD(a, b, Add={...})` adds an operator with `AddOptions`, and gives its output.

    A tensor is a number, of which the inputs have the first. An array or a list among the operands is a constant.
    """

    def __init__(self, *shapes):
        self.tensors, self.operators, self.data = [], [], {}
        self._random = np.random.default_rng(0)
        self.inputs = [self.tensor(f"x{index}", (1, *shape)) for index, shape in enumerate(shapes)]

    def random(self, *shape, low=-0.6, high=0.6):
        return self._random.uniform(low, high, shape).astype(np.float32)

    def tensor(self, name, shape=()):
        self.tensors.append(tensor := schema.TensorT())
        tensor.name, tensor.shape = name, list(shape)
        return len(self.tensors) - 1

    def fill(self, number, array):
        self.data[number], self.tensors[number].shape = array, list(array.shape)
        self.tensors[number].type = getattr(schema.TensorType, array.dtype.name.upper())
        return number

    def _operand(self, operand):
        if isinstance(operand, int):
            return operand
        array = np.asarray(operand)
        return self.fill(self.tensor("constant"), array.astype("f" if array.dtype.kind == "f" else "i"))

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, name="", **options):
            operator = schema.OperatorT()
            operator.inputs = [*map(self._operand, inputs)]
            operator.outputs = [self.tensor(name or f"y{len(self.tensors)}") for _ in range(outputs)]
            if re.search("EQUAL|GREATER|LESS", kind):
                self.tensors[-1].type = schema.TensorType.BOOL
            for table, fields in options.items():
                operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
                operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**fields)
            self.operators.append((kind, operator))
            return operator.outputs[0] if outputs == 1 else operator.outputs

        return add

    def conv(self, x, channels, filters, size, stride=1, fused=0, name="", **more):
        options = {"strideH": stride, "strideW": stride, "fusedActivationFunction": fused} | more
        weights = self.random(filters, size, size, channels), self.random(filters)
        return self.CONV_2D(x, *weights, Conv2D=options, name=name)

    def depthwise(self, x, filters, stride=1, fused=0, **more):
        options = {"strideH": stride, "strideW": stride, "fusedActivationFunction": fused} | more
        weights = self.random(1, 3, 3, filters), self.random(filters)
        return self.DEPTHWISE_CONV_2D(x, *weights, DepthwiseConv2D={"depthMultiplier": 1} | options)

    def dense(self, x, width, unit, **options):
        return self.FULLY_CONNECTED(x, self.random(unit, width), self.random(unit), FullyConnected=options)

    def content(self, *outputs):
        kinds = sorted({kind for kind, _ in self.operators})
        model, graph = schema.ModelT(), schema.SubGraphT()
        model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
        model.operatorCodes = [
            schema.OperatorCodeT(min(code, 127), "Mystery" * (kind == "CUSTOM"), _VERSIONS.get(kind, 1), code)
            for kind in kinds
            for code in [getattr(schema.BuiltinOperator, kind)]
        ]
        for number, array in self.data.items():
            self.tensors[number].buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        for kind, operator in self.operators:
            operator.opcodeIndex = kinds.index(kind)
        graph.tensors, graph.inputs, graph.outputs = self.tensors, self.inputs, list(outputs)
        graph.operators = [operator for _, operator in self.operators]
        return serialize(model, b"TFL3")

    def save(self, path, *outputs, kind="float32"):
        """With the shapes that LiteRT finds, and in the form that TensorFlow's converter gives a `kind` of weights."""
        runtime = interpreter(self.content(*outputs))
        for details in runtime.get_tensor_details()[: len(self.tensors)]:
            self.tensors[details["index"]].shape = details["shape"].tolist()
        if kind == "float16":
            self._halve()
        elif kind != "float32":
            self._quantise(kind, runtime)
        path.write_bytes(self.content(*outputs))
        return path

    def _halve(self):
        for number, array in [*self.data.items()]:
            if array.dtype.kind == "f":
                del self.data[number]
                self.tensors[number].buffer = 0
                half = self.fill(self.tensor("half"), array.astype("e"))
                self.operators.insert(0, ("DEQUANTIZE", schema.OperatorT(inputs=[half], outputs=[number])))

    def grid(self, number, dtype, scales, zero, axis=0):
        """It encodes a constant."""
        tensor, scales = self.tensors[number], np.atleast_1d(scales).astype("f")
        tensor.type = getattr(schema.TensorType, dtype.upper())
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=np.full(len(scales), zero), quantizedDimension=axis
        )
        if (array := self.data.get(number)) is not None:
            steps = scales.reshape(-1, *[1] * (array.ndim - axis - 1))
            self.fill(number, (np.rint(array / steps) + zero).astype(dtype))

    def _quantise(self, kind, runtime):
        """`weights` leaves the activations in float32. `int8` has a scale for each filter, and `uint8` has one."""
        made = [*self.inputs, *(number for _, operator in self.operators for number in operator.outputs)]
        seen = {number: [0.0] for number in made}
        for _ in range(50):
            for number in self.inputs:
                runtime.set_tensor(number, self.random(*self.tensors[number].shape, low=-1, high=1))
            runtime.invoke()
            for number, values in seen.items():
                values += [runtime.get_tensor(number).min(), runtime.get_tensor(number).max()]
        for number, values in seen.items() if kind != "weights" else ():
            scale = np.ptp(values) / 255
            self.grid(number, kind, scale, np.iinfo(kind).min + round(-min(values) / scale))
        for name, operator in self.operators:
            x, y = self.tensors[operator.inputs[0]], self.tensors[operator.outputs[0]]
            if name in _KEEPS_GRID:
                y.quantization = x.quantization
            elif name in _WEIGHTED:
                _, filters, bias = operator.inputs
                array, axis = np.abs(self.data[filters]), 3 * (name == "DEPTHWISE_CONV_2D")
                by_filter = kind != "uint8" and "CONV" in name
                scales = (array.max(tuple({0, 1, 2, 3} - {axis})) if by_filter else array.max()) / 127
                self.grid(
                    filters, *(("uint8", scales, 128) if kind == "uint8" else ("int8", scales, 0, axis))
                )
                if kind != "weights":
                    self.grid(bias, "int32", scales * x.quantization.scale, 0)


def mobilenet(t):
    """For images of 8:8:3."""
    x = t.conv(0, 3, 4, 3, 2, FUSED.RELU6, name="net/stem_relu/Relu6;net/other/Conv2D;net/stem/Conv2D")
    y = t.conv(t.depthwise(t.conv(x, 4, 8, 1, fused=FUSED.RELU6), 8, fused=FUSED.RELU6), 8, 4, 1)
    x = t.PAD(t.ADD(x, y, Add={}), [[0, 0], [0, 1], [0, 1], [0, 0]])
    x = t.HARD_SWISH(t.depthwise(x, 4, 2, padding=VALID))
    return t.dense(t.MEAN(x, [1, 2], Reducer={}), 4, 3)
