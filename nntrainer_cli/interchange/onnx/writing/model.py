"""From a finalized graph and its weights to an ONNX model."""

import json
from collections.abc import Sequence

from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

import nntrainer_cli.interchange.onnx.writing.sequences
import nntrainer_cli.interchange.onnx.writing.texts  # noqa: F401
from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.column_transforms import get_input_dims
from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.graph_export import GraphExport, describe_layers, merge_lora, trace_inference
from nntrainer_cli.interchange.metadata import METADATA_KEY
from nntrainer_cli.interchange.onnx.writing.preprocessing import write_calibration, write_transforms
from nntrainer_cli.interchange.onnx.writing.writer import BATCH, RULES, Writer, reachable
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.version import __version__

OPSET = 17
_IR_VERSION = 8


def onnx_model(export: GraphExport) -> ModelProto:
    """Inputs and outputs are float32 [batch, channel, height, width], in the model's order."""
    weight_bytes = sum(4 * weight.size for weight in export.model.graph.weights.values())
    if obstacles := export.find_obstacles(weight_bytes):
        raise InputError("\n  ".join(obstacles))
    (graph, merged), transforms = merge_lora(export), export.transforms
    (schedule, weights), (larger, _) = trace_inference(graph, BATCH), trace_inference(graph, BATCH + 1)
    grown = {a: b.shape for a, b in zip(_tensors(schedule), _tensors(larger), strict=True)}
    writer = Writer(grown, schedule.calls, list(schedule.results.values()))
    writer.constants = {
        t.buffer: merged[w] if w in merged else export.read_weight(w) for w, t in weights.items()
    }
    if export.model.settings.uses_quantization:
        from nntrainer_cli.interchange.onnx.writing.int8 import write_weight_codes

        write_weight_codes(writer, weights, export.sources)
    inputs: list[ValueInfoProto] = []
    for node, tensor, own in zip(graph.inputs, schedule.input_buffers, transforms.inputs, strict=True):
        writer.layer = name = writer.fresh(node.name)
        writer.inputs.append(name)
        dims = Dims(*tensor.shape[1:])
        writer.define(tensor, write_transforms(writer, own, name, dims))
        inputs.append(_describe(name, get_input_dims(own, dims)))
    outputs = {writer.fresh(name): tensor for name, tensor in schedule.results.items()}
    _translate(graph, schedule, writer)
    described: list[ValueInfoProto] = []
    for index, (name, tensor) in enumerate(outputs.items()):
        writer.layer = name
        value, dims = writer.value(tensor), Dims(*tensor.shape[1:])
        if export.scores_anomalies and not described:
            error = writer.op("Sub", value, writer.value(schedule.input_buffers[0]))
            value = writer.op("ReduceMean", writer.op("Mul", error, error), axes=[1, 2, 3])
            dims = Dims(1, 1, 1)
        elif index == graph.find_label_output():
            value = write_transforms(writer, transforms.output, value, dims)
        if calibration := export.calibrations.get(index):
            value = write_calibration(writer, calibration, value)
        writer.nodes.append(helper.make_node("Identity", [value], [name], name))
        described.append(_describe(name, dims))
    nodes, used = reachable(writer.nodes, set(outputs))
    initializers = [
        numpy_helper.from_array(a, name) for name, a in writer.initializers.items() if name in used
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "nntrainer", inputs, described, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nntrainer-cli",
        producer_version=__version__,
    )
    if export.metadata:
        helper.set_model_props(model, {METADATA_KEY: json.dumps(export.metadata)})
    return model


def _describe(name: str, dims: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *dims])


def _tensors(schedule: Schedule) -> list[Tensor]:
    operands = [tensor for call in schedule.calls for tensor in (*call.reads, *call.writes)]
    return [*schedule.input_buffers, *operands, *schedule.results.values()]


def _translate(graph: NetworkGraph, schedule: Schedule, writer: Writer) -> None:
    external: dict[str, str] = {}
    for call in schedule.calls:
        writer.layer = call.layer
        if writer.fold(call):
            continue
        if rule := RULES.get(type(call.kernel)):
            result = rule(writer, call.kernel, call)
        else:
            external.setdefault(call.layer, f"its kernel {call.kernel.name} has no ONNX form")
            result = ["absent"] * len(call.outputs)  # so that the layers behind it are looked at too
        for tensor, name in zip(call.outputs, [result] if isinstance(result, str) else result, strict=False):
            if tensor and name:
                writer.define(tensor, name)
    if external:
        lines = describe_layers(graph, external)
        raise InputError("\n  ".join(["ONNX cannot express these layers:", *lines]))
