"""Qwen3 MoE."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.experts import MixtureOfExperts, name_expert_tensors
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

_EXPERT_WIDTH = "expert_feed_forward_length"
#: Only so that `export_tensors` can reject a dense block.
_DENSE_NAMES = {
    f"model.layers.{{}}.mlp.{name}_proj.weight": f"blk.{{}}.ffn_{name}.weight"
    for name in ("gate", "up", "down")
}


class Qwen3Moe(MixtureOfExperts):
    tensor_names = name_expert_tensors("mlp.gate") | _DENSE_NAMES

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors)
        default_width = fields["intermediate_size"] // fields["num_experts_per_tok"]
        expert_width = self.read_size(metadata, _EXPERT_WIDTH, default_width)
        return fields | {"moe_intermediate_size": expert_width, "norm_topk_prob": True}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        expert_width = tensors["blk.0.ffn_down_exps.weight"].shape[2]
        return super().write_metadata(config, graph, tensors) | {_EXPERT_WIDTH: expert_width}


ARCHITECTURE = Qwen3Moe("qwen3moe", "qwen3_moe")
