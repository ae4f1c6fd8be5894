"""What the `quantization` keys mean for the graph: which weights are int8, and which layers are frozen."""

import struct
import zlib
from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.weight_types import storage_of
from nntrainer_cli.ops.encoding import Encoding

if TYPE_CHECKING:
    from nntrainer_cli.graph.network import NetworkGraph

QUANTIZE_HINT = "For compute_type = INT8, use the model and the weights that 'nntrainer quantize' writes"
#: By layer type: the role of the weight that becomes int8 codes, and the type that scales its output channels.
INT8_WEIGHTS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv2dtranspose"), ("filter", "QINT8_AXIS0")),
    "fully_connected": ("weight", "QINT8"),
    "linear": ("weight", "QINT8_AXIS0"),
}


def is_quantized(node: LayerNode) -> bool:
    """Whether the node's section gives the scale of an output."""
    return bool(node.quantization or node.layer.quantization)


def compute_scales_checksum(graph: NetworkGraph) -> int:
    """Return a CRC-32 of the distinct scales and zero points of the tensors, which int8 weights are calibrated with."""
    pairs = {
        pair
        for node in graph.nodes
        for pair in (node.quantization, node.layer.quantization, node.layer.input_quantization)
        if pair
    }
    return zlib.crc32(b"".join(struct.pack("<fi", *pair) for pair in sorted(pairs)))


def find_int8_weights(graph: NetworkGraph) -> dict[str, str]:
    """Return the `Weight.file_type` of each filter, matrix and bias of the layers that have a `quantization` key."""
    file_types = {}
    for node in graph.nodes:
        if is_quantized(node) and node.type in INT8_WEIGHTS:
            role, file_type = INT8_WEIGHTS[node.type]
            file_types[node.weights[role].name] = file_type
            if bias := node.weights.get("bias"):
                file_types[bias.name] = "F64"
    return file_types


def mark_int8_weights(graph: NetworkGraph) -> None:
    """Make weight files hold those weights as int8 codes and exact biases."""
    for name, file_type in find_int8_weights(graph).items():
        weight = graph.weights[name]
        weight.file_type = file_type
        # If a float32 kernel reads it, it is held in a type that has its values exactly.
        weight.storage = "QINT8" if file_type == "QINT8" else "FP32"
    for node in graph.nodes:
        for weight in node.weights.values():
            if weight.file_type or node.always_infers:
                weight.trainable = False  # also if a float32 head shares it


def mark_rounded_weights(graph: NetworkGraph) -> None:
    """Make the layers see the trainable ones among those matrices rounded, for quantization-aware training."""
    for name, file_type in find_int8_weights(graph).items():
        if file_type != "F64" and graph.weights[name].trainable:
            graph.weights[name].rounded_axis = 0 if file_type == "QINT8_AXIS0" else 1


def find_descendants(nodes: Sequence[LayerNode], roots: Iterable[LayerNode]) -> dict[str, str]:
    """Map the names of `roots`, and of the sorted `nodes` that depend on them, to the name of one such root."""
    root_names = {root.name: root.name for root in roots}
    for node in nodes:
        for source in node.inputs:
            if source.name in root_names:
                root_names.setdefault(node.name, root_names[source.name])
    return root_names


def find_adapted_layers(nodes: Sequence[LayerNode]) -> dict[str, str]:
    """Map each layer through which a LoRA adapter's gradient may pass to the layer of that adapter."""
    adapted = (node for node in nodes if getattr(node.layer, "lora_rank", None) and node.layer.trainable)
    return find_descendants(nodes, adapted)


def freeze_int8_body(nodes: Sequence[LayerNode]) -> None:
    """Freeze the quantized layers among the sorted `nodes`, and those before them, except for LoRA adapters.

    Their scales were calibrated for their present weights, and int8 kernels have no gradient.
    """
    body_names = {node.name for node in nodes if is_quantized(node)}
    adapted = find_adapted_layers(nodes)
    for node in reversed(nodes):
        if node.name not in body_names:
            continue
        body_names.update(source.name for source in node.inputs)
        if adapted.get(node.name) != node.name:
            node.layer.trainable = False
            node.always_infers = not (node.layer.takes_label or node.layer.moves_pixels)


def require_int8_weights(graph: NetworkGraph, loaded_names: Container[str]) -> None:
    """Reject training a head or an adapter on int8 layers that no file has given weights, since they stay random."""
    pretrained = {node.name for backbone in graph.pretrained for node in backbone.nodes.values()}
    for name, weight in graph.weights.items():
        if weight.has_int8_codes and name not in loaded_names and weight.owner not in pretrained:
            raise graph.by_name[weight.owner].layer.error(
                "quantization",
                "the int8 layer is frozen, and training would start it from random weights; load the quantized ones "
                "with --weights or load_weights(), or name them as 'weights' in [Model]",
            )


def require_block_weights(graph: NetworkGraph) -> None:
    """Reject a language model under `compute_type = INT8` in which no matmul would compute in integers."""
    if not any(Encoding(storage_of(each), each.shape).has_rows_of_blocks for each in graph.weights.values()):
        raise graph.settings.error(
            "compute_type",
            "INT8 needs weights in a block format, in rows of whole blocks; import the language model with "
            "'--quantize Q8_0' or '--quantize Q4_K_M', or remove this key",
        )


def check_int8_keys(nodes: Sequence[LayerNode], settings: ModelSettings) -> None:
    """Reject a model whose `compute_type` is INT8 or FAKE_INT8, and whose keys cannot give it a meaning."""
    has_keys = any(map(is_quantized, nodes))
    if any(node.layer.predicts_tokens for node in nodes):
        if has_keys or settings.compute_type != "INT8":
            raise settings.error(
                "compute_type",
                "a language model scales its activations as it runs, so it takes neither FAKE_INT8 nor "
                "'quantization' keys; use INT8 alone",
            )
    elif not has_keys:
        raise settings.error(
            "compute_type",
            "no layer has a 'quantization' key; remove this key, and run 'nntrainer quantize' on the trained model",
        )
    if settings.model_tensor_type[1] != "FP32":
        raise settings.error(
            "model_tensor_type", f"compute_type = {settings.compute_type} needs FP32 activations"
        )
    for node in nodes:
        layer = node.layer
        if layer.input_quantization and not node.model_input_dims:
            raise layer.error(
                "input_quantization",
                "the layer reads no model input; set 'quantization' on the layer before it",
            )
        if layer.preactivation_quantization and (layer.owns_activation or layer.activation == "none"):
            raise layer.error(
                "preactivation_quantization",
                "no activation follows the layer in this section; use 'quantization'",
            )
