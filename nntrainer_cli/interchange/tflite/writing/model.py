"""From a compiled model and its weights to a .tflite file."""

import json
from collections.abc import Sequence

import nntrainer_cli.interchange.tflite.writing.sequences  # noqa: F401
from nntrainer_cli.compiler.layout import Layout
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.column_transforms import EncodeColumns, get_input_dims
from nntrainer_cli.data.features.transforms import find_transform
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.graph_export import (
    MAX_WEIGHT_BYTES,
    GraphExport,
    describe_layers,
    fold_call,
    merge_lora,
    trace_inference,
)
from nntrainer_cli.interchange.metadata import METADATA_KEY
from nntrainer_cli.interchange.tflite.writing.boundary import (
    describe_boundary,
    describe_tensor,
)
from nntrainer_cli.interchange.tflite.writing.flatbuffer import serialize_graph
from nntrainer_cli.interchange.tflite.writing.node import (
    FLOAT32,
    INT8,
    Node,
    create_integers,
    reduce,
    reshape,
    sort_nodes,
)
from nntrainer_cli.interchange.tflite.writing.preprocessing import write_calibration, write_transforms
from nntrainer_cli.interchange.tflite.writing.writer import (
    RULES,
    Placed,
    Result,
    UntranslatableError,
    Writer,
)
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import Tensor


class _Translation:
    """The trace of one sample, and the nodes that are made from it."""

    def __init__(self, export: GraphExport) -> None:
        self.export = export
        graph, merged = merge_lora(export)
        self.schedule, weights = trace_inference(graph, 1)
        self.file_inputs, self.file_outputs = describe_boundary(graph, self.schedule)
        if export.model.settings.uses_quantization:
            from nntrainer_cli.interchange.tflite.writing.int8 import create_int8_writer

            self.schedule, self.writer = create_int8_writer(export)
        else:
            constants = {
                x.buffer: merged[w] if w in merged else export.read_weight(w) for w, x in weights.items()
            }
            self.writer = Writer(self.schedule, constants)

    def write_input(self, index: int, name: str) -> Node:
        x, transforms = self.schedule.input_buffers[index], self.export.transforms.inputs[index]
        dims = Dims(*x.shape[1:])
        file_dims = get_input_dims(transforms, dims)
        shape, order = (
            describe_tensor(file_dims)
            if find_transform(transforms, EncodeColumns)
            else self.file_inputs[index]
        )
        quantization = None if self.export.with_preprocessing else self.writer.find_input_quantization(x)
        node = Node(shape, INT8 if quantization else FLOAT32, quantization=quantization)
        placed = Placed(node, Layout.create((1, *file_dims), order))
        self.writer.define(x, write_transforms(transforms, placed, dims), name)
        return node

    def write_calls(self) -> dict[str, str]:
        """Return the reason for each layer that has no TFLite form."""
        reasons: dict[str, str] = {}
        for call in self.schedule.calls:
            if fold_call(call, self.writer.constants):
                continue
            try:
                results = self._apply_rule(call)
            except UntranslatableError as error:
                reasons.setdefault(call.layer, str(error))
                # Placeholders, so that the later calls are checked too.
                results = [y and Node(y.shape) for y in call.outputs]
            for y, result in zip(call.outputs, results, strict=False):
                if y and result:
                    self.writer.define(y, result, call.layer)
        return reasons

    def _apply_rule(self, call: Call) -> list[Result]:
        if not (rule := RULES.get(type(call.kernel))):
            raise UntranslatableError(f"its kernel {call.kernel.name} has no TFLite form")
        result = rule(self.writer, call.kernel, call)
        return result if isinstance(result, list) else [result]

    def write_output(self, index: int, y: Tensor) -> Node:
        export, writer = self.export, self.writer
        if export.scores_anomalies and not index:
            x = self.schedule.input_buffers[0].reshape(*y.shape)
            order = writer.find_order(y)
            error = writer.read(y, order, (1, -1)) - writer.read(x, order, (1, -1))
            return reduce("MEAN", error.apply("SQUARE"), 1)
        shape, order = self.file_outputs[index]
        if calibration := export.calibrations.get(index):
            return reshape(write_calibration(calibration, writer.read(y, order, (1, y.size))), shape)
        if not export.with_preprocessing:
            y = writer.find_output_codes(y)
        transforms = export.transforms.output if index == export.model.graph.find_label_output() else ()
        placed = Placed.create(writer.read(y, order, shape), y, order)
        return write_transforms(transforms, placed, Dims(*y.shape[1:])).node


def _reject(reasons: Sequence[str]) -> None:
    if reasons:
        raise InputError("\n  ".join(["cannot export the model to TFLite:", *reasons]))


def write_tflite(export: GraphExport) -> bytes:
    """Return the file, which takes one sample. Raise an `InputError` with every reason against it."""
    graph = export.model.graph
    weight_bytes = sum(weight.size * (1 if weight.has_int8_codes else 4) for weight in graph.weights.values())
    obstacles = export.find_obstacles(weight_bytes)
    if weight_bytes > MAX_WEIGHT_BYTES:  # before they are read
        _reject(obstacles)
    translation = _Translation(export)
    inputs = {
        layer.name: translation.write_input(index, layer.name) for index, layer in enumerate(graph.inputs)
    }
    _reject([*obstacles, *describe_layers(graph, translation.write_calls())])
    outputs: dict[str, Node] = {}
    for index, (name, y) in enumerate(translation.schedule.results.items()):
        node = translation.write_output(index, y)
        # An output needs a tensor of its own, whose name is not a description.
        if not node.kind or node.description or node in outputs.values():
            node = node.apply("RESHAPE", create_integers(node.shape))
        for each in sort_nodes([node], skip_named=True):
            each.layer = name
        outputs[f"{name}:output" if name in inputs else name] = node
    metadata = {METADATA_KEY: json.dumps(export.metadata).encode()} if export.metadata else {}
    return serialize_graph(inputs, outputs, metadata)
