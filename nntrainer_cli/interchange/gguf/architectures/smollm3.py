"""SmolLM3."""

from typing import Any

from nntrainer_cli.interchange.gguf.architecture import (
    Architecture,
)
from nntrainer_cli.interchange.huggingface.decoder import depth_of
from nntrainer_cli.interchange.huggingface.family import Config, Tensors


class SmolLm3(Architecture):
    interleaves_rotary_pairs = True

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        """llama.cpp always leaves out the rotation in every fourth layer, which is the family's default too."""
        pattern = [(index + 1) % 4 > 0 for index in range(depth_of(metadata, "block_count"))]
        metadata.require("attention.rope_pattern", pattern)
        return super().read_config(metadata, tensors)


ARCHITECTURE = SmolLm3("smollm3", "smollm3")
