"""A model as one flat list of sections with their weights, which can be rewritten and compiled again."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel, compile_model
from nntrainer_cli.config.model_file import DATA_SECTIONS, RESERVED, ModelFile
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Connection, parse_int
from nntrainer_cli.errors import quietly
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.int8 import INT8_WEIGHTS
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight_types import storage_of
from nntrainer_cli.interchange.compiled import compiled_sections
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.lazy_weights import LazyWeight

type Sections = dict[str, dict[str, str]]

QUANTIZATION_KEYS = ("input_quantization", "preactivation_quantization", "quantization")
#: Keys of [Model] whose effect is now in the sections and their weights, or that are about the old weight files.
_RESOLVED_SETTINGS = (
    "weights", "save_path", "save_best_path", "continue_train", "shared_weight_position", "lora_rank", "lora_alpha",
    "lora_targets", "model_tensor_type", "loss_scale", "compute_type",
)  # fmt: skip
_RESOLVED_KEYS = ("input_layers", "shared_from", "weight_dtype", "packed", "loss_scale", *QUANTIZATION_KEYS)
_GENERATED_TYPES = ("activation", "flatten", "multiout")


@dataclass(eq=False)
class LayerSection:
    name: str
    #: Without `input_layers` and `shared_from`.
    keys: dict[str, str]
    inputs: list[Connection]
    #: By role.
    weights: dict[str, LazyWeight]
    #: Sections with equal scopes share their weights.
    scope: Hashable
    #: The node of the original model that it stems from.
    node: LayerNode
    #: Those of the sections that were folded into it.
    merged_nodes: tuple[LayerNode, ...] = ()

    @property
    def type(self) -> str:
        return self.keys["type"]

    @property
    def activation(self) -> str:
        return self.keys.get("activation", "none").lower()

    @property
    def has_matrix(self) -> bool:
        """Whether it is a convolution or a dense layer."""
        return self.type in INT8_WEIGHTS

    @property
    def matrix_role(self) -> str:
        return INT8_WEIGHTS[self.type][0]

    @property
    def matrix(self) -> LazyWeight:
        return self.weights[self.matrix_role]

    @property
    def output_axis(self) -> int:
        """The axis of `matrix` that counts the output channels."""
        return 0 if INT8_WEIGHTS[self.type][1] == "QINT8_AXIS0" else 1

    @property
    def channel_count(self) -> int:
        """Of the output of `matrix`."""
        return self.matrix.shape[self.output_axis]

    @property
    def group_count(self) -> int:
        return parse_int(self.keys.get("groups", "1"))

    def compute_channel_maxima(self) -> Array:
        """Return the largest magnitude among the weights of each output channel of `matrix`."""
        maxima = np.zeros(self.channel_count, np.float32)
        for rows, values in self.matrix.read_rows():
            if self.output_axis:
                np.maximum(maxima, np.abs(values).max(axis=0), out=maxima)
            else:
                maxima[rows] = np.abs(values).max(axis=1)
        return maxima

    def with_bias(self, bias: Array) -> LayerSection:
        return replace(
            self.without_keys("disable_bias"), weights=self.weights | {"bias": LazyWeight.from_array(bias)}
        )

    def read_bias(self) -> Array:
        """Return zeros if the matrix has no bias."""
        bias = self.weights.get("bias")
        return bias.read_all() if bias else np.zeros(self.channel_count)

    def scale_outputs(self, factors: Array) -> LayerSection:
        """Return the section with each output channel of its matrix, and its bias, multiplied by its factor."""
        matrix = self.matrix.scale_channels(factors, self.output_axis)
        scaled = replace(self, weights=self.weights | {self.matrix_role: matrix})
        return scaled.with_bias(self.read_bias() * factors)

    def scale_inputs(self, factors: Array) -> LayerSection:
        """Each of `factors` is for an input channel, or for equally many consecutive inputs of a dense layer."""
        if self.group_count > 1:
            matrix = self.matrix.scale_groups(factors.reshape(self.group_count, -1))
        else:
            axis = 1 - self.output_axis
            matrix = self.matrix.scale_channels(factors.repeat(self.matrix.shape[axis] // len(factors)), axis)
        return replace(self, weights=self.weights | {self.matrix_role: matrix})

    def with_keys(self, **keys: str) -> LayerSection:
        return replace(self, keys=self.keys | keys)

    def without_keys(self, *keys: str) -> LayerSection:
        return replace(self, keys={key: text for key, text in self.keys.items() if key not in keys})


@dataclass(frozen=True, eq=False)
class EditableModel:
    #: Where the model file will be. Relative paths in `settings` start from its directory.
    path: Path
    #: The reserved sections, such as `Model` and `train_set`.
    settings: Sections
    #: In file order.
    layers: dict[str, LayerSection]

    def get_readers(self) -> defaultdict[str, list[LayerSection]]:
        """Return the sections that read each section, once for each connection."""
        readers: defaultdict[str, list[LayerSection]] = defaultdict(list)
        for section in self.layers.values():
            for source in section.inputs:
                readers[source.name].append(section)
        return readers

    def sort_layers(self) -> list[LayerSection]:
        """Return the sections, each after those that it reads."""
        from graphlib import TopologicalSorter

        sources = {name: [source.name for source in each.inputs] for name, each in self.layers.items()}
        return [self.layers[name] for name in TopologicalSorter(sources).static_order()]

    def create_name(self, name: str) -> str:
        """Return `name`, extended until no section has it."""
        while name in self.layers:
            name += "_"
        return name

    def get_owners(self) -> dict[Hashable, str]:
        """Return the name under which the weights of each scope are stored: that of its first section."""
        return {section.scope: section.name for section in reversed(self.layers.values())}

    def find_sharing_names(self) -> set[str]:
        """Return the sections that share their weights with another."""
        user_counts = Counter(section.scope for section in self.layers.values())
        return {name for name, section in self.layers.items() if user_counts[section.scope] > 1}

    def get_sources(self) -> dict[str, WeightSource]:
        owners = self.get_owners()
        return {
            f"{owners[section.scope]}:{role}": weight.source
            for section in self.layers.values()
            for role, weight in section.weights.items()
        }

    def with_settings(self, **keys: str) -> EditableModel:
        return replace(self, settings=self.settings | {"Model": self.settings["Model"] | keys})

    def without_settings(self, *keys: str) -> EditableModel:
        kept = {key: text for key, text in self.settings["Model"].items() if key not in keys}
        return replace(self, settings=self.settings | {"Model": kept})

    def with_layers(self, sections: Iterable[LayerSection]) -> EditableModel:
        """Each of `sections` replaces the one of its name."""
        return replace(self, layers=self.layers | {section.name: section for section in sections})

    def freeze_layers(self, names: Iterable[str]) -> EditableModel:
        weighted = (self.layers[name] for name in names if self.layers[name].weights)
        return self.with_layers(
            each.without_keys("update_statistics").with_keys(trainable="false") for each in weighted
        )

    def unfreeze_layers(self, names: Iterable[str]) -> EditableModel:
        """Their weights are then stored in float32."""
        return self.with_layers(self.layers[name].without_keys("trainable", "weight_dtype") for name in names)

    def to_sections(self) -> Sections:
        sections, owners, previous = dict(self.settings), self.get_owners(), ""
        for name, section in self.layers.items():
            keys = {"type": section.type}
            if section.inputs not in ([], [Connection(previous)]):
                keys["input_layers"] = ", ".join(map(str, section.inputs))
            if owners[section.scope] != name:
                keys["shared_from"] = owners[section.scope]
            sections[name], previous = keys | section.keys, name
        return sections

    def compile(self) -> CompiledModel:
        """The original model has given its warnings, so this gives none."""
        location = SourceLocation(self.path, 1)
        sections = {
            name.lower(): Section(name.lower(), location, {k: Entry(v, location) for k, v in keys.items()})
            for name, keys in self.to_sections().items()
        }
        file = ModelFile(
            self.path,
            ModelSettings(sections["model"]),
            sections.get("optimizer"),
            sections.get("learningratescheduler"),
            {split_name: sections[name] for name, split_name in DATA_SECTIONS.items() if name in sections},
            [section for name, section in sections.items() if name not in RESERVED],
        )
        with quietly():
            return compile_model(file)


def create_editable_model(
    model: CompiledModel, sources: Mapping[str, WeightSource], path: Path
) -> EditableModel:
    """Return `model` with its backbones and repeats expanded, and with `sources` as the values of its weights."""
    graph = model.graph
    sections = compiled_sections(model.file, graph, path.parent)
    generated = {node.name: node for node in graph.written if node.origin and node.type in _GENERATED_TYPES}

    def resolve_input(source: Connection) -> Connection:
        return resolve_input(generated[source.name].inputs[0]) if source.name in generated else source

    layers = {}
    for node in graph.written:
        keys = sections.pop(node.name)
        if node.name not in generated:
            weights = {
                role: LazyWeight(w.shape, sources[w.name]) for role, w in node.weights.items() if w.saved
            }
            inputs = list(map(resolve_input, node.inputs))
            layers[node.name] = LayerSection(
                node.name, _get_keys(node, keys), inputs, weights, node.scope, node
            )
    settings = {key: text for key, text in sections["Model"].items() if key not in _RESOLVED_SETTINGS}
    # Rewriting changes the sorted order of the layers, which is the default order of the inputs and the labels.
    if len(graph.inputs) > 1:
        settings["input_layers"] = ", ".join(node.name for node in graph.inputs)
    if len(graph.labels) > 1:
        settings["label_layers"] = ", ".join(node.origin or node.name for node in graph.labels)
    else:
        settings.pop("label_layers", None)
    return EditableModel(path, sections | {"Model": settings}, layers)


def _get_keys(node: LayerNode, compiled_keys: Mapping[str, str]) -> dict[str, str]:
    """`compiled_keys` lack what became generated nodes, and the storage type of the whole model."""
    layer = node.layer
    keys = {key: text for key, text in compiled_keys.items() if key not in _RESOLVED_KEYS}
    if not node.weights:
        keys.pop("trainable", None)
    if layer.activation != "none":
        keys["activation"] = layer.activation
    if layer.flatten and not layer.distribute:
        keys["flatten"] = "true"
    if storage := next((kind for kind in map(storage_of, node.weights.values()) if kind != "FP32"), None):
        keys["weight_dtype"] = storage
    return keys
