"""Gemma 3's text models: more norms, and layers with a window between those that see everything."""

from nntrainer_cli.interchange.huggingface.decoder import (
    GEMMA_DEFAULTS,
    SANDWICH_NORMS,
    SLIDING,
    Decoder,
    read_biases,
    read_periodic_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope_by_layer_type


def _describe(config: Config) -> Sections:
    config.defaults |= GEMMA_DEFAULTS | {"vocab_size": 262208}
    decoder = Decoder(config, read_biases(config))
    keys = read_rope_by_layer_type(config, 1e6, config.get("rope_local_base_freq", float, 1e4))
    keys[SLIDING]["window"] = config.get("sliding_window", int, 4096)
    scale = {"scale": config.get("query_pre_attn_scalar", float, 256) ** -0.5}
    feed_forward = decoder.build_feed_forward(config.activation("hidden_activation", "gelu_pytorch_tanh"))
    mixers = (
        decoder.build_attention(keys[layer_type] | scale, {"group_width": decoder.head_width})
        for layer_type in read_periodic_layer_types(config, config.get("sliding_window_pattern", int, 6))
    )
    return decoder.build_model(
        [decoder.build_block(mixer, feed_forward, SANDWICH_NORMS) for mixer in mixers],
        embedding_scale=decoder.width**0.5,
        head_keys={"softcap": config.get("final_logit_softcapping", float, "")},
    )


FAMILY = Family(
    "Gemma3ForCausalLM", _describe, "gemma3", get_norm_offset=lambda layer: 1.0, multimodal_types=("gemma3",)
)
