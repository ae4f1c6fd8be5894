"""Gemma 4's text models."""

from typing import Any, ClassVar

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    WINDOW,
    WINDOW_PATTERN,
    Architecture,
    get_logit_softcap,
    list_attention_layers,
    read_layer_types,
    write_windows,
)
from nntrainer_cli.interchange.gguf.experts import export_expert_tensors, import_expert_tensors
from nntrainer_cli.interchange.gguf.rope import (
    DIVISORS,
    convert_to_fraction,
    pop_divisors,
)
from nntrainer_cli.interchange.huggingface.decoder import FULL, SLIDING, depth_of
from nntrainer_cli.interchange.huggingface.families.gemma4_text import adapt_scalar
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

#: The divisor that stands for a frequency of 0.
_UNROTATED = 1e30
_LOCAL_WIDTH_KEYS = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_SHARED_KEY, _INPUT_WIDTH_KEY = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_EXPERT_KEYS = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_EXPERT_TENSOR_NAMES = {
    "router.norm.weight": "gate_inp.scale",
    "router.proj.weight": "gate_inp.weight",
    "experts.gate_up_proj.weight": "gate_up_exps.weight",
    "experts.down_proj.weight": "down_exps.weight",
    "experts.down_proj.expert_scale": "down_exps.scale",
}


def _read_experts(architecture: Architecture, metadata: Config) -> dict[str, Any]:
    if not metadata.get_count("expert_count"):
        return {}
    fields = {field: architecture.read_size(metadata, key) for field, key in _EXPERT_KEYS.items()}
    return fields | {"enable_moe_block": True}


def _write_experts(config: Config, tensors: Tensors) -> dict[str, int]:
    if not (down := tensors.get("blk.0.ffn_down_exps.weight")):
        return {}
    sizes = down.shape[0], config.get("top_k_experts", int), down.shape[2]
    return dict(zip(_EXPERT_KEYS.values(), sizes, strict=True))


def _read_sizes(metadata: Config, key: str) -> list[int]:
    layer_count = depth_of(metadata, "block_count")
    if isinstance(metadata.values.get(key), list):
        return metadata.get_list(key, int, layer_count)
    return [metadata.get(key, int)] * layer_count


def _read_rotated_fraction(metadata: Config, tensors: Tensors) -> float:
    divisors = pop_divisors(tensors, DIVISORS, metadata.get("attention.key_length", int), metadata.origin)
    count = divisors.count(1)
    if divisors != [1] * count + [_UNROTATED] * (len(divisors) - count):
        raise InputError(f"{metadata.origin}: expected '{DIVISORS}' to hold 1 and then {_UNROTATED}")
    return convert_to_fraction(count, len(divisors))


def _read_layer_types(metadata: Config) -> list[str]:
    """Reject the layouts in which llama.cpp and Transformers would differ."""
    layer_types, shared_count = read_layer_types(metadata), metadata.get_count(_SHARED_KEY)
    if layer_types[-1] != FULL:
        raise metadata.error(WINDOW_PATTERN, "the last layer must have full attention")
    if shared_count and layer_types[:-shared_count][-2:] != [SLIDING, FULL]:
        raise metadata.error(
            _SHARED_KEY, "the shared layers must follow one with a window and then one without"
        )
    return layer_types


class Gemma4(Architecture):
    tensor_names: ClassVar = {
        f"model.layers.{{}}.{name}": f"blk.{{}}.ffn_{own_name}"
        for name, own_name in _EXPERT_TENSOR_NAMES.items()
    }

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fraction, layer_types = _read_rotated_fraction(metadata, tensors), _read_layer_types(metadata)
        fields = super().read_config(metadata, tensors)
        local_width = metadata.get(_LOCAL_WIDTH_KEYS[0], int)
        for key in _LOCAL_WIDTH_KEYS[1:]:
            metadata.require(key, local_width)
        key_head_counts = _read_sizes(metadata, "attention.head_count_kv")
        full_indices = [index for index, layer_type in enumerate(layer_types) if layer_type == FULL]
        ropes = {
            FULL: {
                "rope_type": "proportional",
                "rope_theta": fields.pop("rope_theta"),
                "partial_rotary_factor": fraction,
            },
            SLIDING: {
                "rope_type": "default",
                "rope_theta": metadata.get("rope.freq_base_swa", float, 10000.0),
            },
        }
        return fields | {
            **_read_experts(self, metadata),
            "head_dim": local_width,
            "per_layer_config": {
                str(index): {"head_dim": fields["head_dim"], "num_key_value_heads": key_head_counts[index]}
                for index in full_indices
            },
            "layer_types": layer_types,
            "rope_parameters": ropes,
            "sliding_window": metadata.get(WINDOW, int),
            "attention_k_eq_v": f"blk.{full_indices[0]}.attn_v.weight" not in tensors,
            "num_kv_shared_layers": metadata.get_count(_SHARED_KEY),
            "use_double_wide_mlp": len(set(_read_sizes(metadata, "feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": metadata.get_count(_INPUT_WIDTH_KEY),
            "vocab_size_per_layer_input": tensors.get(
                "per_layer_token_embd.weight", tensors["token_embd.weight"]
            ).shape[0],
            "final_logit_softcapping": metadata.get("final_logit_softcapping", float, None),
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        metadata, layers = super().write_metadata(config, graph, tensors), list_attention_layers(graph)
        frequencies = layers[-1].compute_frequencies(metadata["attention.key_length"])
        tensors[DIVISORS] = ExternalTensor.of(np.where(frequencies > 0, 1, _UNROTATED))
        blocks = [f"blk.{index}" for index in range(len(layers))]
        widths = [tensors[f"{block}.attn_q_norm.weight"].shape[0] for block in blocks]
        key_widths = [node.input_dims[1].width for node in graph.nodes if node.layer in layers]
        local_index = max(range(len(layers)), key=lambda index: layers[index].window)
        return metadata | {
            **_write_experts(config, tensors),
            **write_windows(graph, 0),
            WINDOW_PATTERN: [bool(layer.window) for layer in layers],
            **dict.fromkeys(_LOCAL_WIDTH_KEYS, widths[local_index]),
            "attention.head_count_kv": [
                total // width for total, width in zip(key_widths, widths, strict=True)
            ],
            "feed_forward_length": [tensors[f"{block}.ffn_down.weight"].shape[1] for block in blocks],
            _SHARED_KEY: config.get_count("num_kv_shared_layers"),
            _INPUT_WIDTH_KEY: config.get_count("hidden_size_per_layer_input"),
            "final_logit_softcapping": get_logit_softcap(graph),
        }

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        """llama.cpp's converter keeps the unused projections of the layers that share keys and values."""
        import_expert_tensors(config, tensors, config.get_count("num_experts"))
        layer_count = depth_of(config)
        for index in range(layer_count):
            name = f"blk.{index}.layer_output_scale.weight"
            tensors[name] = adapt_scalar(tensors.get(name))
        for index in range(layer_count - config.get_count("num_kv_shared_layers"), layer_count):
            for module in ("attn_k", "attn_v", "attn_k_norm"):
                tensors.pop(f"blk.{index}.{module}.weight", None)

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            if name.endswith("layer_output_scale.weight"):
                tensors[name] = ExternalTensor((1,), tensor.source)
        export_expert_tensors(tensors)
        super().export_tensors(config, tensors)


ARCHITECTURE = Gemma4("gemma4", "gemma4_text")
