"""Rewrites that keep a model's function in inference, and leave it with layers that int8 kernels can compute."""

from dataclasses import replace

import numpy as np

from nntrainer_cli.config.values import Connection
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.layers.batch_norm import BatchNormalization
from nntrainer_cli.layers.dense import LoraLayer, Projection
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.editable import EditableModel, LayerSection
from nntrainer_cli.quantizer.lazy_weights import LazyWeight

#: With the matrices: the types whose int8 kernels apply an activation's clamp themselves.
_ARITHMETIC_TYPES = ("addition", "add", "subtract", "multiply")
_OUTPUT_KEYS = ("activation", "flatten")


def fold_model(model: EditableModel) -> EditableModel:
    """Merge LoRA adapters, batch normalization and separate activations into the sections that they follow."""
    model = replace(model, layers={name: _merge_adapter(each) for name, each in model.layers.items()})
    readers = model.get_readers()
    for section in list(model.layers.values()):
        if chain := _convert_member_layer(model, section):
            _replace_sections(model, readers, section, chain)
    readers = model.get_readers()
    #: Earlier layers keep batch normalization in float32, where it scales the input before it is quantized.
    follows_matrix: set[LayerNode] = set()
    for section in model.sort_layers():
        producers = [model.layers[source.name] for source in section.inputs]
        if section.has_matrix or any(producer.node in follows_matrix for producer in producers):
            follows_matrix.add(section.node)
        if len(producers) == 1 and (merged := _merge_into_producer(producers[0], section, readers)):
            _replace_sections(model, readers, section, [merged], producers[0])
        elif section.node in follows_matrix and (chain := _convert_to_depthwise(model, section)):
            _replace_sections(model, readers, section, chain)
    return model


def _merge_into_producer(
    producer: LayerSection, section: LayerSection, readers: dict[str, list[LayerSection]]
) -> LayerSection | None:
    """Inputs and labels go by the names of their sections, so those names stay. Otherwise the producer's does."""
    is_head = not readers[section.name] or any(each.node.layer.takes_label for each in readers[section.name])
    if len(readers[producer.name]) > 1 or (is_head and not producer.inputs):
        return None
    merged = _merge_sections(producer, section)
    name = section.name if is_head else producer.name
    return merged and replace(merged, name=name, merged_nodes=(*producer.merged_nodes, section.node))


def _replace_sections(
    model: EditableModel,
    readers: dict[str, list[LayerSection]],
    old: LayerSection,
    chain: list[LayerSection],
    absorbed: LayerSection | None = None,
) -> None:
    """Put `chain` at the position of `old`, whose readers then read its last section. Remove `absorbed`."""
    sections = [
        new
        for section in model.layers.values()
        if section is not absorbed
        for new in (chain if section is old else [section])
    ]
    model.layers.clear()
    model.layers.update((section.name, section) for section in sections)
    name = chain[-1].name
    readers[name] = readers[old.name]
    for reader in readers[name]:
        reader.inputs = [
            each._replace(name=name) if each.name == old.name else each for each in reader.inputs
        ]
    for source in chain[0].inputs:
        readers[source.name] = [chain[0] if r is (absorbed or old) else r for r in readers[source.name]]


def _merge_adapter(section: LayerSection) -> LayerSection:
    """Return a copy of `section`."""
    layer, weights = section.node.layer, dict(section.weights)
    if not (isinstance(layer, LoraLayer) and layer.lora_rank):
        return replace(section)
    if not isinstance(layer, Projection):
        raise layer.error(
            "type", "quantize cannot merge the LoRA adapter of this layer; train it without one"
        )
    left, right = weights.pop("loraA"), weights.pop("loraB")
    weights["weight"] = weights["weight"].add_product(left, right, layer.lora_scale, layer.transposed)
    keys = {key: text for key, text in section.keys.items() if not key.startswith("lora_")}
    return replace(section, keys=keys, weights=weights, scope=(section.scope, layer.lora_scale))


def _merge_sections(producer: LayerSection, section: LayerSection) -> LayerSection | None:
    """Return one section that computes both, if there is one. `section` is the only reader of `producer`."""
    if any(key in producer.keys for key in _OUTPUT_KEYS):
        return None
    keys = producer.keys | {key: section.keys[key] for key in _OUTPUT_KEYS if key in section.keys}
    if "flatten" in keys and producer.node.layer.distribute:
        return None
    is_plain_activation = section.type == "activation" and "negative_slope" not in section.keys
    if is_plain_activation and (producer.has_matrix or producer.type in _ARITHMETIC_TYPES):
        return replace(producer, keys=keys)
    if not (producer.has_matrix and _get_normalized_axis(section) == (1 if "filters" in keys else 3)):
        return None
    scale, shift = _compute_affine(section)
    scaled = producer.scale_outputs(scale)
    weights = scaled.with_bias(scaled.read_bias() + shift).weights
    keys.pop("disable_bias", None)
    keys.pop("weight_dtype", None)
    scope = producer.scope, section.scope, section.keys.get("epsilon")
    return replace(producer, keys=keys, weights=weights, scope=scope)


def _get_normalized_axis(section: LayerSection) -> int | None:
    layer = section.node.layer
    if section.type != "batch_normalization" or not isinstance(layer, BatchNormalization):
        return None
    return layer.kept_axis(section.node.input_dims[0].channel)


def _compute_affine(section: LayerSection) -> tuple[Array, Array]:
    """Return the scale and the shift that a batch normalization applies in inference."""
    assert isinstance(section.node.layer, BatchNormalization)
    mean, variance, gamma, beta = (
        section.weights[role].read_all() for role in ("moving_mean", "moving_variance", "gamma", "beta")
    )
    scale = gamma / np.sqrt(variance + section.node.layer.epsilon)
    return scale, beta - mean * scale


def _convert_to_depthwise(model: EditableModel, section: LayerSection) -> list[LayerSection] | None:
    """Return sections that compute a batch normalization as a 1 x 1 depthwise convolution, if it is one."""
    axis = _get_normalized_axis(section)
    dims = section.node.input_dims[0] if axis else None
    if (
        not dims
        or section.node.layer.distribute
        or not (axis == 1 or (axis == 3 and dims.size == dims.width))
    ):
        return None
    scale, shift = _compute_affine(section)
    count = str(len(scale))
    keys = {"type": "conv2d", "filters": count, "kernel_size": "1", "groups": count}
    keys |= {key: section.keys[key] for key in (*_OUTPUT_KEYS, "trainable") if key in section.keys}
    weights = {
        "filter": LazyWeight.from_array(scale.reshape(-1, 1, 1, 1)),
        "bias": LazyWeight.from_array(shift),
    }
    scope = section.scope, section.keys.get("epsilon")
    if axis == 1:
        return [replace(section, keys=keys, weights=weights, scope=scope)]
    if section.activation == "softmax":  # It runs along the width, which would be 1.
        return None
    name = model.create_name(f"{section.name}/channels")
    reshape = {"type": "reshape", "target_shape": f"{count}:1:1"}
    return [
        LayerSection(name, reshape, section.inputs, {}, name, section.node),
        LayerSection(
            section.name, keys | {"flatten": "true"}, [Connection(name)], weights, scope, section.node
        ),
    ]


def _convert_member_layer(model: EditableModel, section: LayerSection) -> list[LayerSection] | None:
    """Return general sections that compute an ensemble's layer as in inference, if it is one."""
    keys = {key: text for key, text in section.keys.items() if key != "members"}
    if section.type == "member_mean":
        return [replace(section, keys=keys | {"type": "reduce_mean", "axis": "2"})]
    if section.type != "member_scale":
        return None
    name, scale = model.create_name(f"{section.name}/scale"), section.weights["scale"]
    source_keys = {"type": "weight", "dim": "1:{}:{}".format(*scale.shape)}
    source_keys |= {"trainable": keys["trainable"]} if "trainable" in keys else {}
    weights = {"weight": replace(scale, shape=(1, 1, *scale.shape))}
    inputs = [*section.inputs, Connection(name)]
    return [
        LayerSection(name, source_keys, [], weights, section.scope, section.node),
        LayerSection(section.name, keys | {"type": "multiply"}, inputs, {}, section.name, section.node),
    ]
