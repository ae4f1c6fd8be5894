"""Gemma 3."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    WINDOW,
    Architecture,
    get_logit_softcap,
    read_layer_types,
    write_windows,
)
from nntrainer_cli.interchange.gguf.rope import AMPLITUDE_KEY
from nntrainer_cli.interchange.huggingface.family import Config, Tensors


class Gemma3(Architecture):
    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        metadata.require(AMPLITUDE_KEY, 1)  # llama.cpp would apply it to the layers with a window too
        fields = super().read_config(metadata, tensors)
        # The file has no scale of the scores; llama.cpp knows the 27B model by its 62 layers.
        is_27b = fields["num_hidden_layers"] == 62
        scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
        return fields | {
            "sliding_window": metadata.get(WINDOW, int),
            "layer_types": read_layer_types(metadata, 6),
            "rope_local_base_freq": metadata.get("rope.freq_base_swa", float, 10000.0),
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": metadata.get("final_logit_softcapping", float, None),
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        return {
            **super().write_metadata(config, graph, tensors),
            **write_windows(graph, 6),
            "final_logit_softcapping": get_logit_softcap(graph),
        }


ARCHITECTURE = Gemma3("gemma3", "gemma3_text")
