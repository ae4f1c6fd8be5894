"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from nntrainer_cli.interchange.huggingface.decoder import QWEN_DEFAULTS, Decoder, read_qwen_windows
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope


def _describe(config: Config) -> Sections:
    config.defaults |= QWEN_DEFAULTS
    decoder, rope = Decoder(config, ("q_proj", "k_proj", "v_proj")), read_rope(config)
    mixers = (decoder.build_attention(rope | {"window": window}) for window in read_qwen_windows(config))
    return decoder.build_model([decoder.build_block(mixer) for mixer in mixers])


FAMILY = Family("Qwen2ForCausalLM", _describe, "qwen2")
