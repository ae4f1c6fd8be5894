"""GPT-2, whose config has other fields than Llama's."""

from typing import Any

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

_SIZES = {
    "n_embd": "embedding_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "n_inner": "feed_forward_length",
    "n_positions": "context_length",
}
_EPSILON = "attention.layer_norm_epsilon"


class Gpt2(Architecture):
    loads_optional_biases = True

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = {field: metadata.get(key, int) for field, key in _SIZES.items()}
        for key in ("attention.key_length", "attention.value_length"):
            metadata.require(key, fields["n_embd"] // fields["n_head"])
        return fields | {"layer_norm_epsilon": metadata.get(_EPSILON, float)}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        defaults = {"n_inner": 4 * config.get("n_embd", int), "n_positions": 1024}
        metadata = {key: config.get(field, int, defaults.get(field)) for field, key in _SIZES.items()}
        return metadata | {_EPSILON: float(config.get("layer_norm_epsilon", float, 1e-5))}


ARCHITECTURE = Gpt2("gpt2", "gpt2")
