"""Ministral 3: Mistral with YaRN, and with queries that grow with their position."""

from nntrainer_cli.interchange.huggingface.decoder import (
    Decoder,
)
from nntrainer_cli.interchange.huggingface.families.mistral import MISTRAL_DEFAULTS
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    ORIGINAL_LENGTH,
    convert_rope,
    get_rope_parameters,
)

_GROWTH = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "attention_factor": 1.0,
    _GROWTH: 0.1,
}


def _describe(config: Config) -> Sections:
    config.defaults |= MISTRAL_DEFAULTS | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
    }
    decoder, parameters = Decoder(config, epsilon=1e-5), get_rope_parameters(config) or _DEFAULT_ROPE
    rope = {key: value for key, value in parameters.items() if key != _GROWTH}
    keys = convert_rope(config, rope, config.get("rope_theta", float, 1e4))
    if parameters.get(_GROWTH):
        growth = Config(parameters, f"{config.origin}, in its RoPE parameters")
        span = growth.get(ORIGINAL_LENGTH, int, config.get("max_position_embeddings", int))
        keys["rope_query_growth"] = f"{growth.get(_GROWTH, float)}, {span}"
    mixer = decoder.build_attention(keys | {"window": config.get("sliding_window", int, "")})
    return decoder.build_model([decoder.build_block(mixer)] * decoder.layer_count)


FAMILY = Family("Ministral3ForCausalLM", _describe, "mistral3", multimodal_types=("mistral3",))
