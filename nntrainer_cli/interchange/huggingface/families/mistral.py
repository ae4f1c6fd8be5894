"""Mistral and Ministral: Llama with a window in all layers, or in those that `layer_types` names."""

from nntrainer_cli.interchange.huggingface.decoder import (
    LLAMA_DEFAULTS,
    SLIDING,
    Decoder,
    read_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope,
)

MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def describe_mistral(config: Config) -> Sections:
    config.defaults |= MISTRAL_DEFAULTS | {"sliding_window": 4096}
    decoder, rope, window = Decoder(config), read_rope(config), config.get("sliding_window", int, "")
    mixers = (
        decoder.build_attention(rope | {"window": window if layer_type == SLIDING else ""})
        for layer_type in read_layer_types(config, [SLIDING] * decoder.layer_count)
    )
    return decoder.build_model([decoder.build_block(mixer) for mixer in mixers])


FAMILY = Family("MistralForCausalLM", describe_mistral, "llama", multimodal_types=("mistral3",))
