"""Granite."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architectures.llama import Llama
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class Granite(Llama):
    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        metadata.require("rope.scaling.finetuned", True)  # false turns the rotation off
        fields = super().read_config(metadata, tensors)
        metadata.defaults["attention.scale"] = fields["head_dim"] ** -0.5
        return fields | {field: metadata.get(key, float, 1.0) for field, key in _MULTIPLIERS.items()}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        multipliers = {key: float(config.get(field, float, 1.0)) for field, key in _MULTIPLIERS.items()}
        return super().write_metadata(config, graph, tensors) | multipliers


ARCHITECTURE = Granite("granite", "granite")
