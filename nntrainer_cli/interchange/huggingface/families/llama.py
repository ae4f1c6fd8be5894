"""Llama, Llama 3 and SmolLM2."""

from nntrainer_cli.interchange.huggingface.decoder import LLAMA_DEFAULTS, Decoder, read_biases
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope


def _describe(config: Config) -> Sections:
    config.defaults |= LLAMA_DEFAULTS
    decoder = Decoder(config, read_biases(config, has_mlp_bias=True))
    block = decoder.build_block(decoder.build_attention(read_rope(config)))
    return decoder.build_model([block] * decoder.layer_count)


FAMILY = Family("LlamaForCausalLM", _describe, "llama")
