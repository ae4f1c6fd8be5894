"""What the ONNX and TFLite exporters share: the weights and preprocessing of a request, and the inference trace."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.features.transforms import ModelTransforms
from nntrainer_cli.data.sections.model_features import TRANSFORM_KEYS, get_model_transforms, has_file_columns
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.interchange.calibration import drop_calibrations, fold_calibrations
from nntrainer_cli.interchange.export import ExportRequest
from nntrainer_cli.interchange.metadata import METADATA_KEY
from nntrainer_cli.layers.dense import FullyConnected
from nntrainer_cli.ops.kernel import STEP, Call, Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array, Buffer, Spec, Tensor
from nntrainer_cli.tasks.calibration.transform import Calibrate

#: A protobuf message and a FlatBuffer end at 2 GiB; the rest is reserved for the operators.
MAX_WEIGHT_BYTES = 2000 << 20


@dataclass(frozen=True)
class GraphExport:
    """A model to be written as a graph of operators."""

    model: CompiledModel
    sources: Mapping[str, WeightSource]
    #: The class names, and the preprocessing that the graph does not include.
    metadata: Mapping[str, Any]
    with_preprocessing: bool
    #: What the graph includes. The lists are empty unless `with_preprocessing`.
    transforms: ModelTransforms
    #: Whether the first output is to be the mean squared error between it and the first input.
    scores_anomalies: bool
    #: A part of the preprocessing that no graph can include, or "".
    external_step: str
    #: By the index of an output: a calibration that is not in `sources`. It is written in any case.
    calibrations: Mapping[int, Calibrate]

    def read_weight(self, weight: Weight) -> Array:
        return np.asarray(self.sources[weight.name](0, weight.size), np.float32).reshape(weight.shape)

    def find_obstacles(self, weight_bytes: int) -> list[str]:
        """Return the reasons against the export that concern no single layer."""
        obstacles = []
        if self.with_preprocessing and self.external_step:
            obstacles.append(f"--with-preprocessing does not cover {self.external_step}; export without it")
        if weight_bytes > MAX_WEIGHT_BYTES:
            limit = format_size(MAX_WEIGHT_BYTES)
            obstacles.append(f"the weights take {format_size(weight_bytes)}; the file can hold {limit}")
        return obstacles

    def format_advice(self) -> str:
        """Return the steps that a caller must apply before the graph, or "" if there are none."""
        steps = [key for key in TRANSFORM_KEYS if key in self.metadata]
        steps += ["division of pixels by 255"] * ("pictures" in self.metadata)
        steps += [key for key in ("picture_mean", "picture_std") if key in self.metadata]
        steps += ["tokenizer"] * self.model.data.accepts_texts
        option = "" if self.external_step else ", or use --with-preprocessing"
        advice = (
            f"the graph starts after the data reader: apply its {', '.join(steps)} first{option}. "
            f"The values are in the model's metadata, under '{METADATA_KEY}'"
        )
        return advice if steps else ""


def prepare_graph_export(request: ExportRequest, with_preprocessing: bool) -> GraphExport:
    """Reserve the output file of `request`, and open its weights."""
    request = request.resolve_weights()
    request.reserve_targets([request.output])
    model = request.model
    sources, preprocessing = request.read_weights()
    for name, weight in model.graph.weights.items():
        sources.setdefault(name, partial(weight.initial_values, 0))
    preprocessing = model.data.for_use(preprocessing) if preprocessing.lost else preprocessing
    external_step = "a tokenizer" if model.data.accepts_texts else ""
    if has_file_columns(preprocessing):
        external_step = "a table of files"
    metadata = model.data.describe_preprocessing(drop_calibrations(preprocessing))
    transforms, scores_anomalies = ModelTransforms(((),) * len(model.graph.inputs), (), ()), False
    if with_preprocessing and not external_step:
        transforms = get_model_transforms(model.data, preprocessing)
        scores_anomalies = model.bind_output_tasks(preprocessing)[0].labels_are_inputs
        metadata = {key: value for key, value in metadata.items() if key not in (*TRANSFORM_KEYS, "edges")}
    sources, calibrations = fold_calibrations(model, preprocessing, sources)
    return GraphExport(
        model,
        sources,
        metadata,
        with_preprocessing,
        transforms,
        scores_anomalies,
        external_step,
        calibrations,
    )


def merge_lora(export: GraphExport) -> tuple[NetworkGraph, dict[Weight, Array]]:
    """Return a copy of the graph in which weight + scale * loraA @ loraB is one matrix, and those matrices."""
    graph, read = export.model.graph, export.read_weight
    merged, nodes = {}, {node: node for node in graph.nodes}
    for node in graph.nodes:
        if isinstance(node.layer, FullyConnected) and node.layer.lora_rank:
            base, a, b = (node.weights[role] for role in ("weight", "loraA", "loraB"))
            weight, layer = replace(base, name=f"{node.name}:merged"), copy.copy(node.layer)
            merged[weight], layer.lora_rank = read(base) + layer.lora_scale * read(a) @ read(b), None
            nodes[node] = replace(node, layer=layer, weights=node.weights | {"weight": weight})
    plain = copy.copy(graph)
    plain.nodes, plain.inputs = list(nodes.values()), [nodes[node] for node in graph.inputs]
    return plain, merged


def name_outputs(graph: NetworkGraph, outputs: Iterable[Tensor]) -> dict[str, Tensor]:
    """Return the model's `outputs` by the names of the sections that the user wrote."""
    remaining, named = iter(outputs), dict[str, Tensor]()
    for node in graph.outputs:
        name = node.origin if node.origin and node.origin not in named else node.name
        for index in range(len(node.output_dims)):
            named[f"{name}({index})" if index else name] = next(remaining)
    return named


def trace_inference(graph: NetworkGraph, batch_size: int) -> tuple[Schedule, dict[Weight, Tensor]]:
    """Return the float32 calls that inference needs, and the tensor of each weight."""
    weights: dict[Weight, Tensor] = {}

    def create_tensor(weight: Weight) -> Tensor:
        weights[weight] = Tensor.new(weight.name, "weight", Spec(weight.shape, np.float32))
        return weights[weight]

    schedule = Schedule(Trace(Tensor.new("step", "state", STEP)), training=False)
    traced = graph.trace(schedule.trace, batch_size, False, np.float32, cache(create_tensor))
    schedule.input_buffers = traced.inputs
    schedule.results = name_outputs(graph, (y for node in graph.outputs for y in traced.values[node.name]))
    schedule.drop_dead_calls()
    return schedule, weights


def fold_call(call: Call, constants: dict[Buffer, Array]) -> bool:
    """If `call` reads only `constants`, run it, add its outputs to them, and return True."""
    if any(x.buffer not in constants for x in call.reads):
        return False
    outputs = [y and np.empty(y.shape, y.dtype) for y in call.outputs]
    scratch = [np.empty(*spec) for spec in call.kernel.scratch(*call.inputs)]
    call.kernel.run(*(x and constants[x.buffer].reshape(x.shape) for x in call.inputs), *outputs, *scratch)
    constants |= {y.buffer: array for y, array in zip(call.outputs, outputs, strict=True) if y}
    return True


def describe_layers(graph: NetworkGraph, reasons: Mapping[str, str]) -> Sequence[str]:
    """Return a line for each of `reasons`, which are by layer name, with that layer's source location."""
    return [graph.by_name[name].layer.section.about("type", reason) for name, reason in reasons.items()]
