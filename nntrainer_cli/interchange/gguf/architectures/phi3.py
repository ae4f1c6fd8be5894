"""Phi-3 and Phi-4."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    WINDOW,
    Architecture,
    list_attention_layers,
)
from nntrainer_cli.interchange.gguf.rope import (
    LONG_DIVISORS,
    ORIGINAL_LENGTH_KEY,
    SHORT_DIVISORS,
)
from nntrainer_cli.interchange.huggingface.family import Config, Tensors
from nntrainer_cli.interchange.huggingface.rope import ORIGINAL_LENGTH


class Phi3(Architecture):
    ignores_windows = True
    rope_tensors = SHORT_DIVISORS, LONG_DIVISORS

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors)
        return fields | {
            ORIGINAL_LENGTH: metadata.get(ORIGINAL_LENGTH_KEY, int, fields["max_position_embeddings"]),
            "sliding_window": metadata.get_count(WINDOW) or None,
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        return super().write_metadata(config, graph, tensors) | {
            WINDOW: list_attention_layers(graph)[0].window
        }


ARCHITECTURE = Phi3("phi3", "phi3")
