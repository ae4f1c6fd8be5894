"""OLMo 2: norms after each sublayer instead of before it, and on the whole queries and keys."""

from typing import Any

from nntrainer_cli.interchange.huggingface.decoder import (
    LLAMA_DEFAULTS,
    POST_NORMS,
    Decoder,
    depth_of,
    read_biases,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope,
)

OLMO_DEFAULTS = LLAMA_DEFAULTS | {"vocab_size": 50304}


def build_olmo(config: Config, keys_by_layer: list[dict[str, Any]]) -> Sections:
    """`keys_by_layer` has the keys of each layer's `causal_attention`."""
    decoder = Decoder(config, read_biases(config), epsilon=1e-5)
    mixers = (decoder.build_attention(keys, norm_keys={}) for keys in keys_by_layer)
    return decoder.build_model([decoder.build_block(mixer, norms=POST_NORMS) for mixer in mixers])


def _describe(config: Config) -> Sections:
    config.defaults |= OLMO_DEFAULTS
    return build_olmo(config, [read_rope(config)] * depth_of(config))


FAMILY = Family("Olmo2ForCausalLM", _describe, "olmo2")
