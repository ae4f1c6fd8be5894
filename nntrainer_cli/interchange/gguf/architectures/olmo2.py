"""OLMo 2, and OLMo 3, which differs by having windows."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import (
    WINDOW,
    WINDOW_PATTERN,
    Architecture,
    list_attention_layers,
    read_layer_types,
    write_windows,
)
from nntrainer_cli.interchange.huggingface.decoder import FULL, SLIDING
from nntrainer_cli.interchange.huggingface.family import Config, Tensors


class Olmo2(Architecture):
    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors)
        if not metadata.get_count(WINDOW):
            metadata.skip(WINDOW_PATTERN)
            return fields
        theta = fields.pop("rope_theta")
        ropes = {
            FULL: {"rope_type": "default", "rope_theta": theta, **fields.pop("rope_scaling", {})},
            SLIDING: {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", float, theta)},
        }
        return fields | {
            "model_type": "olmo3",
            "sliding_window": metadata.get(WINDOW, int),
            "layer_types": read_layer_types(metadata, 4),
            "rope_parameters": ropes,
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        metadata = super().write_metadata(config, graph, tensors)
        has_windows = any(layer.window for layer in list_attention_layers(graph))
        return metadata | (write_windows(graph, 4) if has_windows else {})


ARCHITECTURE = Olmo2("olmo2", "olmo2")
