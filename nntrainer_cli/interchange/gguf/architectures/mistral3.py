"""Ministral 3, and the text model of Mistral Small 3."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    list_attention_layers,
)
from nntrainer_cli.interchange.gguf.architectures.llama import Llama
from nntrainer_cli.interchange.gguf.rope import (
    ORIGINAL_LENGTH_KEY,
)
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.huggingface.rope import ORIGINAL_LENGTH, compute_yarn_amplitude

_GROWTH_KEY = "attention.temperature_scale"


class Mistral3(Llama):
    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors) | {"sliding_window": None}
        rope: dict[str, Any] = fields.get("rope_scaling") or {"rope_type": "default"}
        if rope["rope_type"] == "yarn" and metadata.values.get(key := "rope.scaling.yarn_log_multiplier"):
            rope["attention_factor"] /= compute_yarn_amplitude(rope["factor"], metadata.get(key, float))
        if not metadata.values.get(_GROWTH_KEY):
            return fields | {"model_type": "mistral"}
        span = metadata.get(ORIGINAL_LENGTH_KEY, int, fields["max_position_embeddings"])
        growth = {"llama_4_scaling_beta": metadata.get(_GROWTH_KEY, float), ORIGINAL_LENGTH: span}
        return fields | {"rope_scaling": rope | growth}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        metadata = super().write_metadata(config, graph, tensors)
        if growth := list_attention_layers(graph)[0].rope_query_growth:
            metadata |= {_GROWTH_KEY: growth[0], ORIGINAL_LENGTH_KEY: int(growth[1])}
        return metadata


ARCHITECTURE = Mistral3("mistral3", "ministral3")
