"""Granite: Llama with constant multipliers on the embedding, the scores, the residual branches and the logits."""

from collections.abc import Callable

from nntrainer_cli.interchange.huggingface.decoder import LLAMA_DEFAULTS, Decoder, read_biases
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope


def describe_granite(config: Config, build_feed_forward: Callable[[Decoder], Sections]) -> Sections:
    config.defaults |= LLAMA_DEFAULTS
    decoder = Decoder(config, read_biases(config, has_mlp_bias=True))
    mixer = decoder.build_attention(
        read_rope(config) | {"scale": config.get("attention_multiplier", float, 1.0)}
    )
    residual_scale = config.get("residual_multiplier", float, 1.0)
    return decoder.build_model(
        [decoder.build_block(mixer, build_feed_forward(decoder), residual_scale=residual_scale)]
        * decoder.layer_count,
        embedding_scale=config.get("embedding_multiplier", float, 1.0),
        head_keys={"scale": 1 / config.get("logits_scaling", float, 1.0)},
    )


FAMILY = Family(
    "GraniteForCausalLM", lambda config: describe_granite(config, Decoder.build_feed_forward), "granite"
)
