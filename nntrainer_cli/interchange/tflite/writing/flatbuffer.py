"""From a graph of nodes to the bytes of a .tflite file."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from nntrainer_cli.interchange.tflite.file import PRODUCER
from nntrainer_cli.interchange.tflite.writing.batch import open_batch_axis
from nntrainer_cli.interchange.tflite.writing.node import FUSED_ACTIVATION, INT8, Node, sort_nodes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.version import __version__

_SCHEMA_VERSION = 3
#: Runtimes read constants in place, with vector instructions.
_DATA_ALIGNMENT_BYTES = 16
#: The table of each operator that has options.
OPTION_TABLES = {
    **{
        kind: f"{kind.title()}Options"
        for kind in ("ADD", "SUB", "MUL", "DIV", "CONCATENATION", "GATHER", "SOFTMAX")
    },
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2DOptions"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), "ReducerOptions"),
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
}
#: The version that an operator needs with the options that are written, and on int8 tensors. The defaults are 1 and 2.
_VERSIONS = {"RESIZE_BILINEAR": 3, "RESIZE_NEAREST_NEIGHBOR": 3, "TRANSPOSE_CONV": 3}
_INT8_VERSIONS = {
    **dict.fromkeys(("RESHAPE", "QUANTIZE", "HARD_SWISH", "ELU", "CAST"), 1),
    **{"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4},
}


def _get_version(node: Node) -> int:
    """Return the version of the operator of `node`, by which a runtime that is too old rejects the model."""
    if node.kind == "CONV_2D" and node.inputs[0].shape[3] != node.inputs[1].shape[3]:
        return 6
    if node.kind == "TRANSPOSE_CONV" and FUSED_ACTIVATION in node.options:
        return 4
    is_dilated = (
        node.kind == "DEPTHWISE_CONV_2D"
        and node.options["DilationHFactor"] * node.options["DilationWFactor"] > 1
    )
    is_int8 = any(each.dtype == INT8 for each in node.inputs)
    return max(_VERSIONS.get(node.kind, 1 + is_dilated), _INT8_VERSIONS.get(node.kind, 2) * is_int8)


class _FileBuilder:
    """Each method returns the offset of what it adds, unless it says otherwise. Equal constants are stored once."""

    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.buffers = [self.add_table("Buffer")]
        self.tensors: list[int] = []
        self.operator_codes: dict[tuple[str, int], int] = {}
        self.indices: dict[Node, int] = {}
        self._constant_indices: dict[Hashable, int] = {}
        self._shared: dict[Hashable, int] = {}

    def add_table(self, table: str, **fields: Any) -> int:
        """A field that is None is left out."""
        getattr(tflite, f"{table}Start")(self.builder)
        for name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{table}Add{name}")(self.builder, value)
        return int(getattr(tflite, f"{table}End")(self.builder))

    def add_tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def add_string(self, text: str) -> int:
        return int(self.builder.CreateSharedString(text, errors="replace"))

    def add_numbers(self, values: Any, dtype: str = "<i4") -> int:
        array = np.asarray(values, dtype).reshape(-1)
        if (key := (dtype, array.tobytes())) not in self._shared:
            self._shared[key] = self.builder.CreateNumpyVector(array)
        return self._shared[key]

    def add_buffer(self, content: Array) -> int:
        """Return the buffer's index."""
        self.builder.Prep(_DATA_ALIGNMENT_BYTES, content.size)
        self.buffers.append(self.add_table("Buffer", Data=self.builder.CreateNumpyVector(content)))
        return len(self.buffers) - 1

    def _add_quantization(self, node: Node) -> int | None:
        scales, zero_point = node.quantization or (node.scales, 0)
        if scales is None:
            return None
        return self.add_table(
            "QuantizationParameters",
            Scale=self.add_numbers(scales, "<f4"),
            ZeroPoint=self.add_numbers(np.full(np.size(scales), zero_point), "<i8"),
            QuantizedDimension=node.scale_axis,
        )

    def add_tensor(self, node: Node, name: str, has_open_batch: bool) -> None:
        self.indices[node], buffer_index = len(self.tensors), 0
        if node.data is not None:
            content = np.ascontiguousarray(node.data).reshape(-1).view(np.uint8)
            scales = None if node.scales is None else node.scales.tobytes()
            key = hashlib.sha256(content.data).digest(), node.shape, node.dtype, node.quantization, scales
            self.indices[node] = self._constant_indices.setdefault(key, len(self.tensors))
            if self.indices[node] < len(self.tensors):
                return
            buffer_index = self.add_buffer(content)
        tensor = self.add_table(
            "Tensor",
            Shape=self.add_numbers(node.shape),
            ShapeSignature=self.add_numbers((-1, *node.shape[1:])) if has_open_batch else None,
            Type=getattr(tflite.TensorType, node.dtype.name.upper()),
            Buffer=buffer_index,
            Name=self.add_string(name),
            Quantization=self._add_quantization(node),
        )
        self.tensors.append(tensor)

    def add_indices(self, nodes: Sequence[Node]) -> int:
        return self.add_numbers([self.indices[node] for node in nodes])

    def add_operator(self, node: Node) -> int:
        table = OPTION_TABLES.get(node.kind)
        return self.add_table(
            "Operator",
            OpcodeIndex=self.operator_codes.setdefault(
                (node.kind, _get_version(node)), len(self.operator_codes)
            ),
            Inputs=self.add_indices(node.inputs),
            Outputs=self.add_indices([node]),
            BuiltinOptionsType=table and getattr(tflite.BuiltinOptions, table),
            BuiltinOptions=table and self.add_table(table, **node.options),
        )

    def add_operator_code(self, kind: str, version: int) -> int:
        code = getattr(tflite.BuiltinOperator, kind)
        small_code = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        return self.add_table(
            "OperatorCode", DeprecatedBuiltinCode=small_code, Version=version, BuiltinCode=code
        )

    def add_tensor_map(self, nodes: Mapping[str, Node]) -> int:
        entries = [
            self.add_table("TensorMap", Name=self.add_string(name), TensorIndex=self.indices[node])
            for name, node in nodes.items()
        ]
        return self.add_tables(entries)

    def add_metadata(self, name: str, content: bytes) -> int:
        buffer_index = self.add_buffer(np.frombuffer(content, np.uint8))
        return self.add_table("Metadata", Name=self.add_string(name), Buffer=buffer_index)


def serialize_graph(
    inputs: Mapping[str, Node], outputs: Mapping[str, Node], metadata: Mapping[str, bytes]
) -> bytes:
    """`inputs` and `outputs` are distinct nodes. Other tensors are named `model/LAYER/OPERATION`, as Keras does."""
    ends = [*inputs.values(), *outputs.values()]
    has_open_batch = open_batch_axis(sort_nodes(ends))
    file, nodes = _FileBuilder(), sort_nodes(ends)
    names = {node: name for name, node in (*inputs.items(), *outputs.items())}
    for node in nodes:
        operation = node.description.replace(" ", ";", 1) or node.kind.lower() or "constant"
        file.add_tensor(
            node, names.get(node, f"model/{node.layer}/{operation}"), has_open_batch and node.data is None
        )
    subgraph = file.add_table(
        "SubGraph",
        Operators=file.add_tables([file.add_operator(node) for node in nodes if node.kind]),
        Tensors=file.add_tables(file.tensors),
        Inputs=file.add_indices([*inputs.values()]),
        Outputs=file.add_indices([*outputs.values()]),
        Name=file.add_string("main"),
    )
    signature = file.add_table(
        "SignatureDef",
        Inputs=file.add_tensor_map(inputs),
        Outputs=file.add_tensor_map(outputs),
        SignatureKey=file.add_string("serving_default"),
    )
    model = file.add_table(
        "Model",
        Version=_SCHEMA_VERSION,
        OperatorCodes=file.add_tables([file.add_operator_code(*key) for key in file.operator_codes]),
        Subgraphs=file.add_tables([subgraph]),
        Description=file.add_string(f"{PRODUCER} {__version__}"),
        Metadata=file.add_tables([file.add_metadata(*entry) for entry in metadata.items()]),
        SignatureDefs=file.add_tables([signature]),
        Buffers=file.add_tables(file.buffers),
    )
    file.builder.Finish(model, b"TFL3")
    return bytes(file.builder.Output())
