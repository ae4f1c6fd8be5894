"""Qwen3.5 MoE."""

from typing import Any, ClassVar

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architectures.qwen35 import Qwen35
from nntrainer_cli.interchange.gguf.experts import MixtureOfExperts, name_expert_tensors
from nntrainer_cli.interchange.huggingface.experts import find_modules
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

#: GGUF has this matrix of one row as a vector.
_SHARED_GATE = "ffn_gate_inp_shexp.weight"
_WIDTHS = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


class Qwen35Moe(MixtureOfExperts, Qwen35):
    tensor_names: ClassVar = {**Qwen35.tensor_names, **name_expert_tensors("mlp.gate")}

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        widths = {field: self.read_size(metadata, key) for field, key in _WIDTHS.items()}
        metadata.defaults["feed_forward_length"] = widths["shared_expert_intermediate_size"]
        fields = super().read_config(metadata, tensors) | widths
        return fields | {"num_experts": fields["num_local_experts"]}

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        widths = {key: config.get(field, int) for field, key in _WIDTHS.items()}
        return super().write_metadata(config, graph, tensors) | widths | {"feed_forward_length": None}

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        super().import_tensors(config, tensors)
        for block in find_modules(tensors, _SHARED_GATE):
            if len((gate := tensors[block + _SHARED_GATE]).shape) == 1:
                tensors[block + _SHARED_GATE] = gate.reshape(1, *gate.shape)

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        super().export_tensors(config, tensors)
        for block in find_modules(tensors, _SHARED_GATE):
            gate = tensors[block + _SHARED_GATE]
            tensors[block + _SHARED_GATE] = gate.reshape(gate.shape[1])


ARCHITECTURE = Qwen35Moe("qwen35moe", "qwen3_5_moe_text")
