"""Gemma 2: norms around each sublayer, a window in every other layer, and soft caps on scores and logits."""

from nntrainer_cli.interchange.huggingface.decoder import (
    GEMMA_DEFAULTS,
    SANDWICH_NORMS,
    SLIDING,
    Decoder,
    read_biases,
    read_periodic_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope,
)


def _describe(config: Config) -> Sections:
    config.defaults |= GEMMA_DEFAULTS | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    config.skip("hidden_act", "sliding_window_size")  # published, but no class reads them
    decoder, window = Decoder(config, read_biases(config)), config.get("sliding_window", int, "")
    keys = read_rope(config) | {
        "scale": config.get("query_pre_attn_scalar", float, 256) ** -0.5,
        "softcap": config.get("attn_logit_softcapping", float, ""),
    }
    feed_forward = decoder.build_feed_forward(config.activation("hidden_activation", "gelu_pytorch_tanh"))
    mixers = (
        decoder.build_attention(keys | {"window": window if layer_type == SLIDING else ""})
        for layer_type in read_periodic_layer_types(config, 2)
    )
    return decoder.build_model(
        [decoder.build_block(mixer, feed_forward, SANDWICH_NORMS) for mixer in mixers],
        embedding_scale=decoder.width**0.5,
        head_keys={"softcap": config.get("final_logit_softcapping", float, "")},
    )


FAMILY = Family("Gemma2ForCausalLM", _describe, "gemma2", get_norm_offset=lambda layer: 1.0)
