"""Qwen3: Llama with a norm on each head of queries and keys."""

from nntrainer_cli.interchange.huggingface.decoder import (
    QWEN_DEFAULTS,
    Decoder,
    read_biases,
    read_qwen_windows,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope


def _describe(config: Config) -> Sections:
    config.defaults |= QWEN_DEFAULTS | {"head_dim": 128}
    decoder, rope = Decoder(config, read_biases(config)), read_rope(config)
    mixers = (
        decoder.build_attention(rope | {"window": window}, {"group_width": decoder.head_width})
        for window in read_qwen_windows(config)
    )
    return decoder.build_model([decoder.build_block(mixer) for mixer in mixers])


FAMILY = Family("Qwen3ForCausalLM", _describe, "qwen3")
