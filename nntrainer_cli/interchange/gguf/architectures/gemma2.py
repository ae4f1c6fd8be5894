"""Gemma 2."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    WINDOW,
    Architecture,
    get_logit_softcap,
    list_attention_layers,
    read_layer_types,
    write_windows,
)
from nntrainer_cli.interchange.huggingface.family import Config, Tensors


class Gemma2(Architecture):
    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors)
        metadata.require("rope.freq_base_swa", fields["rope_theta"])
        # The file has no scale of the scores; llama.cpp knows the 27B model by its 46 layers.
        is_27b = fields["num_hidden_layers"] == 46
        scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
        return fields | {
            "sliding_window": metadata.get(WINDOW, int, 4096),
            "layer_types": read_layer_types(metadata, 2),
            "query_pre_attn_scalar": scalar,
            "attn_logit_softcapping": metadata.get("attn_logit_softcapping", float, 50.0),
            "final_logit_softcapping": metadata.get("final_logit_softcapping", float, 30.0),
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        if "output.weight" in tensors:
            raise self.error(config, "has no output head of its own, so it needs tie_word_embeddings")
        return {
            **super().write_metadata(config, graph, tensors),
            **write_windows(graph, 2),
            "attn_logit_softcapping": list_attention_layers(graph)[0].softcap,
            "final_logit_softcapping": get_logit_softcap(graph),
        }


ARCHITECTURE = Gemma2("gemma2", "gemma2")
