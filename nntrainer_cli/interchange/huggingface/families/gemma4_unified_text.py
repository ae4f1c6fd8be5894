"""The text model of the unified Gemma 4, which has no embeddings for each layer."""

from dataclasses import replace
from functools import partial

from nntrainer_cli.interchange.huggingface.families import gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY,
    architecture="Gemma4UnifiedForCausalLM",
    describe=partial(gemma4_text.describe_gemma4, sliding_window=1024, max_position_embeddings=262144),
    multimodal_types=("gemma4_unified",),
)
