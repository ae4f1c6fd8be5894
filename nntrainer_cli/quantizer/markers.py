"""Choosing the layers that compute in int8, and the tensors that get a scale and a zero point."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from nntrainer_cli.compiler.int8 import find_float_layers
from nntrainer_cli.config.values import Connection, format_quantization
from nntrainer_cli.layers.selection import Clip
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.ops.int8_activation import SIGMOID_OUTPUT, SOFTMAX_OUTPUT, TANH_OUTPUT
from nntrainer_cli.quantizer.editable import EditableModel, LayerSection

#: The types whose outputs have the quantization of their input.
_SCALE_PRESERVING_TYPES = frozenset({
    "channel_shuffle", "clip", "dropout", "flatten", "identity", "multiout", "output", "permute", "pooling2d",
    "preprocess_flip", "preprocess_translate", "reshape", "slice", "split", "upsample2d",
})  # fmt: skip
_CLAMPS = ("none", "relu", "relu6")
_FIXED_OUTPUTS = {
    "softmax": SOFTMAX_OUTPUT,
    "sigmoid": SIGMOID_OUTPUT,
    "tanh": TANH_OUTPUT,
    "cross_softmax": SOFTMAX_OUTPUT,
    "cross_pixel": SOFTMAX_OUTPUT,
    "cross_sigmoid": SIGMOID_OUTPUT,
    "detection": SIGMOID_OUTPUT,
}
#: Beyond these inputs, an activation's int8 output no longer changes, so its input needs no codes there.
_SATURATION_LIMITS = {
    "relu": (0.0, math.inf),
    "relu6": (0.0, 6.0),
    "hard_swish": (-3.0, math.inf),
    "hard_sigmoid": (-3.0, 3.0),
    "sigmoid": (-8.0, 8.0),
    "tanh": (-4.0, 4.0),
    "swish": (-10.0, math.inf),
    "mish": (-10.0, math.inf),
    "gelu": (-4.0, math.inf),
    "tanh_gelu": (-4.0, math.inf),
    "sigmoid_gelu": (-6.0, math.inf),
}
_UNLIMITED = -math.inf, math.inf
_PLACEHOLDER = Quantization(1 / 16, 0)


class Marker(NamedTuple):
    """A tensor that has a quantization: the section, and its key that gives it."""

    section: str
    key: str


@dataclass(frozen=True, eq=False)
class MarkedModel:
    #: With an `identity` section wherever the output of a float32 layer is quantized.
    model: EditableModel
    int8_names: frozenset[str]
    #: The markers to calibrate, each with the range outside which no reader tells its values apart.
    limits: dict[Marker, tuple[float, float]]
    #: The markers whose quantization TFLite prescribes.
    fixed: dict[Marker, Quantization]
    #: The calibrated markers. Those of one group get the same quantization, since a concatenation joins them.
    groups: list[list[Marker]]
    #: For each int8 section: the marker that gives each of its outputs its quantization, and that of its first input.
    output_markers: dict[str, Marker]
    input_markers: dict[str, Marker]

    def get_matrix_sections(self) -> list[LayerSection]:
        return [
            each for each in self.model.layers.values() if each.has_matrix and each.name in self.int8_names
        ]

    def apply(self, quantizations: Mapping[Marker, Quantization], compute_type: str) -> EditableModel:
        """Return the model with `quantizations` as the keys of its sections."""
        layers = self.model.unfreeze_layers(each.name for each in self.get_matrix_sections()).layers
        for (name, key), quantization in quantizations.items():
            layers[name] = layers[name].with_keys(**{key: format_quantization(*quantization)})
        return replace(self.model, layers=layers).with_settings(compute_type=compute_type)

    def create_placeholders(self) -> dict[Marker, Quantization]:
        """Return quantizations that give the calls, and so the memory, of the calibrated model."""
        return self.fixed | {
            marker: _PLACEHOLDER._replace(scale=_PLACEHOLDER.scale * (1 + index / len(self.groups)))
            for index, group in enumerate(self.groups)
            for marker in group
        }


def get_linear_marker(section: LayerSection) -> Marker:
    """Return the marker of the section's values before its activation. Before a clamp, it has no quantization."""
    return Marker(
        section.name, "quantization" if section.activation == "none" else "preactivation_quantization"
    )


def _preserves_scale(section: LayerSection) -> bool:
    is_clamp = section.type == "activation" or section.type in _SCALE_PRESERVING_TYPES
    return is_clamp and section.activation in _CLAMPS


def _is_global_average(section: LayerSection) -> bool:
    """Its outputs are much smaller than its largest inputs, and its kernel can round them to a finer scale."""
    return section.type == "pooling2d" and section.keys["pooling"].lower() == "global_average"


def _is_source(section: LayerSection) -> bool:
    return section.type in ("input", "weight") and section.activation == "none"


def find_computing_readers(model: EditableModel, name: str, with_concats: bool = False) -> list[str]:
    """Return the nearest sections after `name` that do not just pass its codes on.

    `with_concats` adds the concatenations before those, which round all their inputs if any is int8.
    """
    readers, pending = model.get_readers(), [name]
    names: dict[str, None] = {}
    while pending:
        for reader in readers[pending.pop()]:
            if _preserves_scale(reader) or reader.type == "concat":
                pending.append(reader.name)
                if with_concats and reader.type == "concat":
                    names[reader.name] = None
            elif not reader.node.layer.takes_label:
                names[reader.name] = None
    return list(names)


def mark_model(model: EditableModel, kept: Mapping[str, str]) -> tuple[MarkedModel | None, dict[str, str]]:
    """Return the model with its markers, None if nothing can be int8; and why each float32 layer is one.

    `kept` has the sections that must stay in float32, with the reason. The int8 pass names the others.
    """
    unfolded = (name for name, section in model.layers.items() if section.type == "batch_normalization")
    reasons = dict.fromkeys(unfolded, "no convolution or dense layer before it can absorb it") | dict(kept)
    while int8_names := _select_int8_sections(model, reasons):
        marked = _place_markers(model, int8_names)
        compiled = marked.apply(marked.create_placeholders(), "INT8").compile()
        rejected = {
            name: reason for name, reason in find_float_layers(compiled).items() if name in int8_names
        }
        if not rejected:
            break
        reasons |= rejected
    else:
        marked = None
    for section in model.layers.values():
        is_free = _preserves_scale(section) or _is_source(section) or section.node.layer.takes_label
        if not (is_free or section.name in int8_names):
            reasons.setdefault(section.name, "it is not connected to an int8 convolution or dense layer")
    return marked, {name: reasons[name] for name in model.layers if name in reasons}


def _select_int8_sections(model: EditableModel, excluded: Collection[str]) -> frozenset[str]:
    """A section that only moves values is int8 if its input is, or if all its readers are."""
    ordered, readers = model.sort_layers(), model.get_readers()
    names: set[str] = set()
    for section in ordered:
        if section.name in excluded or _is_source(section):
            continue
        has_int8_input = any(source.name in names for source in section.inputs)
        if section.node.layer.takes_label:
            is_int8 = has_int8_input and section.type in _FIXED_OUTPUTS
        else:
            is_int8 = has_int8_input or not (_preserves_scale(section) or section.type == "concat")
        if is_int8:
            names.add(section.name)
    for section in reversed(ordered):
        own_readers = readers[section.name]
        if section.name not in excluded and own_readers and all(each.name in names for each in own_readers):
            names.add(section.name)
    # Without a matrix, a connected group of int8 layers would lose precision and gain no speed.
    pending = [model.layers[name] for name in names if model.layers[name].has_matrix]
    connected = {section.name for section in pending}
    while pending:
        section = pending.pop()
        neighbours = {each.name for each in section.inputs} | {each.name for each in readers[section.name]}
        neighbours &= names - connected
        connected |= neighbours
        pending += (model.layers[name] for name in neighbours)
    return frozenset(connected)


def _insert_identities(model: EditableModel, int8_names: Collection[str]) -> tuple[EditableModel, set[str]]:
    """Give int8 layers their own copy of a float32 output, so that its other readers get it unrounded."""
    layers: dict[str, LayerSection] = {}
    copies: dict[Connection, Connection] = {}
    for name, section in model.layers.items():
        if name in int8_names:
            for source in section.inputs:
                if source.name not in int8_names and source not in copies:
                    copy_name = model.create_name(f"{source.name}/quantize{source.output or ''}")
                    node = model.layers[source.name].node
                    layers[copy_name] = LayerSection(
                        copy_name, {"type": "identity"}, [source], {}, copy_name, node
                    )
                    copies[source] = Connection(copy_name)
            section = replace(section, inputs=[copies.get(source, source) for source in section.inputs])
        layers[name] = section
    return replace(model, layers=layers), {copy.name for copy in copies.values()}


def _get_reader_limits(readers: Iterable[LayerSection]) -> tuple[float, float]:
    limits = []
    for reader in readers:
        if isinstance(layer := reader.node.layer, Clip) and reader.type == "clip":
            limits.append((layer.min, layer.max))
        else:
            limits.append(
                _SATURATION_LIMITS.get(reader.activation if reader.type == "activation" else "", _UNLIMITED)
            )
    lows, highs = zip(*limits or [_UNLIMITED], strict=True)
    return min(lows), max(highs)


def _place_markers(model: EditableModel, int8_names: frozenset[str]) -> MarkedModel:
    model, identities = _insert_identities(model, int8_names)
    shared = model.find_sharing_names()
    # Equalization and bias correction give each matrix a bias, which costs an int8 kernel nothing.
    matrices = (each for each in map(model.layers.__getitem__, int8_names) if each.has_matrix)
    model = model.with_layers(
        each.with_bias(each.read_bias()) for each in matrices if each.name not in shared
    )
    marked = MarkedModel(model, int8_names | identities, {}, {}, [], {}, {})
    readers = model.get_readers()
    joined: list[list[Marker]] = []
    for section in model.sort_layers():
        name = section.name
        if name not in marked.int8_names:
            continue
        inputs = [] if name in identities else [marked.output_markers[each.name] for each in section.inputs]
        if "input_shape" in section.keys and not _is_source(section):
            inputs = [Marker(name, "input_quantization")]
            marked.limits[inputs[0]] = _UNLIMITED
        if inputs:
            marked.input_markers[name] = inputs[0]
        if inputs and _preserves_scale(section) and not _is_global_average(section):
            marked.output_markers[name] = inputs[0]
            joined.append(inputs)
            continue
        output = marked.output_markers[name] = Marker(name, "quantization")
        if fixed := _FIXED_OUTPUTS.get(section.type) or _FIXED_OUTPUTS.get(section.activation):
            marked.fixed[output] = fixed
        else:
            marked.limits[output] = _get_reader_limits(readers[name])
        if section.activation not in _CLAMPS and section.type != "activation":
            output = Marker(name, "preactivation_quantization")
            marked.limits[output] = _SATURATION_LIMITS.get(section.activation, _UNLIMITED)
        if section.type in ("concat", *_SCALE_PRESERVING_TYPES) and not _is_global_average(section):
            joined.append([output, *inputs])
    marked.groups.extend(_merge_groups(marked.limits, joined))
    return marked


def _merge_groups(markers: Collection[Marker], joined: Iterable[list[Marker]]) -> list[list[Marker]]:
    """Partition `markers` so that those in one list of `joined` are in one group."""
    groups = {marker: [marker] for marker in markers}
    for members in joined:
        merged = list(dict.fromkeys(each for marker in members for each in groups.get(marker, ())))
        groups |= dict.fromkeys(merged, merged)
    return list({group[0]: group for group in groups.values()}.values())
