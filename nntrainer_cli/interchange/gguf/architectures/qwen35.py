"""Qwen3.5."""

from typing import Any, ClassVar

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.gguf.convolution import export_filters, import_filters
from nntrainer_cli.interchange.gguf.reordering import reorder_columns, reorder_rows
from nntrainer_cli.interchange.huggingface.decoder import FULL, depth_of
from nntrainer_cli.interchange.huggingface.families.qwen3_5_text import LINEAR, list_periodic_layer_types
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

_FILTERS, _RECURRENT, _PERIOD = "ssm_conv1d.weight", "attention.recurrent_layers", "full_attention_interval"
#: GGUF's name for each tensor of a Gated DeltaNet.
_DELTA_NET_NAMES = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "conv1d.weight": _FILTERS,
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}
_SIZES = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
}


def _reorder_value_heads(config: Config, tensors: Tensors, inverse: bool) -> None:
    """The layer has the value heads of one key head side by side. GGUF has the first of each, then the second."""
    key_heads, value_heads = (config.get(f"linear_num_{part}_heads", int) for part in ("key", "value"))
    head_width = config.get("linear_value_head_dim", int)
    if value_heads % key_heads or key_heads in (1, value_heads):
        return
    order = np.arange(value_heads).reshape(key_heads, -1).T.reshape(-1)
    heads = (np.argsort(order) if inverse else order).tolist()
    for name, tensor in tensors.items():
        role = name.split(".", 2)[-1]
        if role in ("attn_qkv.weight", "attn_gate.weight", _FILTERS):
            tensors[name] = reorder_rows(tensor, heads, head_width)
        elif role in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            tensors[name] = reorder_rows(tensor, heads, 1)
        elif role == "ssm_out.weight":
            tensors[name] = reorder_columns(tensor, heads, head_width)


def _split_merged_tensors(config: Config, tensors: Tensors) -> None:
    """llama.cpp's converter may stack two projections that have the same input."""
    value_heads = config.get("linear_num_value_heads", int)
    value_columns = value_heads * config.get("linear_value_head_dim", int)
    for merged, first, second, second_height in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate", value_columns),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", value_heads),
    ):
        for name in [name for name in tensors if name.endswith(f".{merged}.weight")]:
            tensor = tensors.pop(name)
            rows = range(tensor.shape[0])
            tensors[name.replace(merged, first)] = tensor.rows(rows[:-second_height])
            tensors[name.replace(merged, second)] = tensor.rows(rows[-second_height:])


class Qwen35(Architecture):
    tensor_names: ClassVar = {
        f"model.layers.{{}}.linear_attn.{name}": f"blk.{{}}.{own}" for name, own in _DELTA_NET_NAMES.items()
    }

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        """The last `nextn_predict_layers` blocks are a head for speculative decoding, which is left out."""
        block_count = depth_of(metadata, "block_count")
        layer_count = block_count - metadata.get_count("nextn_predict_layers", 0)
        unused_blocks = tuple(f"blk.{index}." for index in range(block_count)[max(layer_count, 0) :])
        for name in [name for name in tensors if name.startswith(unused_blocks)]:
            del tensors[name]
        layer_types = list_periodic_layer_types(layer_count, metadata.get(_PERIOD, int, 4))
        if _RECURRENT in metadata.values:
            flags = metadata.get_list(_RECURRENT, bool, block_count)
            layer_types = [LINEAR if flag else FULL for flag in flags[:layer_count]]
        sizes = {field: metadata.get(key, int) for field, key in _SIZES.items()}
        metadata.require("ssm.inner_size", sizes["linear_num_value_heads"] * sizes["linear_value_head_dim"])
        metadata.skip("rope.dimension_sections")
        fields = {"partial_rotary_factor": 1.0} | super().read_config(metadata, tensors)
        return fields | sizes | {"num_hidden_layers": layer_count, "layer_types": layer_types}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        metadata = super().write_metadata(config, graph, tensors)
        metadata |= {key: config.get(field, int) for field, key in _SIZES.items()}
        flags = [f"blk.{index}.ssm_a" in tensors for index in range(metadata["block_count"])]
        period, pair_count = flags.index(False) + 1, metadata["rope.dimension_count"] // 2
        is_periodic = flags == [each == LINEAR for each in list_periodic_layer_types(len(flags), period)]
        return metadata | {
            "ssm.inner_size": metadata["ssm.time_step_rank"] * metadata["ssm.state_size"],
            _PERIOD: period,
            _RECURRENT: None if is_periodic else flags,
            # The axes of mRoPE take the rotated pairs in turn. Text has one position on the first three.
            "rope.dimension_sections": [*(len(range(axis, pair_count, 3)) for axis in range(3)), 0],
        }

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        _split_merged_tensors(config, tensors)
        _reorder_value_heads(config, tensors, inverse=True)
        import_filters(tensors, _FILTERS)
        for name in [name for name in tensors if name.endswith(".ssm_a")]:
            if not (tensors[name].whole() < 0).all():
                raise InputError(
                    f"{config.origin}: '{name}' has a value that is not negative; expected -exp(A_log)"
                )
            tensors[name] = tensors[name].mapped(lambda values: np.log(-values))

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        if config.get("linear_key_head_dim", int) != config.get("linear_value_head_dim", int):
            raise self.error(config, "needs linear_key_head_dim = linear_value_head_dim")
        if config.get("attention_bias", bool, False):
            raise self.error(
                config, "has no bias in attn_output, so it cannot load a model with attention_bias"
            )
        for name in [name for name in tensors if name.endswith(".ssm_a")]:
            tensors[name] = tensors[name].mapped(lambda values: -np.exp(values))
        export_filters(tensors, _FILTERS)
        _reorder_value_heads(config, tensors, inverse=False)


ARCHITECTURE = Qwen35("qwen35", "qwen3_5_text")
