"""Granite MoE."""

from nntrainer_cli.interchange.gguf.architectures.granite import Granite
from nntrainer_cli.interchange.gguf.experts import MixtureOfExperts, name_expert_tensors


class GraniteMoe(MixtureOfExperts, Granite):
    tensor_names = name_expert_tensors("block_sparse_moe.router")


ARCHITECTURE = GraniteMoe("granitemoe", "granitemoe")
