"""LFM2 and LFM2.5: most blocks mix tokens with a gated short convolution instead of attention."""

import math

from nntrainer_cli.interchange.huggingface.decoder import FULL, INPUT, Decoder, read_layer_types
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import read_rope

CONVOLUTION = "conv"
_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "block_ffn_dim_multiplier": 1.0,
}
#: The published configs have these fields from the code that trained the models. Transformers ignores them.
_TRAINING_FIELDS = """
    block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_swiglu block_use_xavier_init
    conv_dim conv_dim_out conv_use_xavier_init model_name num_heads theta use_pos_enc
"""
_NORMS = ("operator_norm", "", "ffn_norm", "")


def _read_hidden_width(config: Config) -> int:
    width: int = config.get("block_ff_dim", int, config.get("intermediate_size", int))
    multiplier = config.get("block_ffn_dim_multiplier", float, None)
    multiple = config.get("block_multiple_of", int, 256)
    if not config.get("block_auto_adjust_ff_dim", bool, True):
        return width
    width = 2 * width // 3
    return width if multiplier is None else math.ceil(int(multiplier * width) / multiple) * multiple


def _build_convolution(config: Config) -> Sections:
    has_bias = config.get("conv_bias", bool, False)
    decoder = Decoder(config, ("in_proj", "out_proj") * has_bias, "norm_eps")
    convolution = {"type": "causal_convolution", "kernel_size": config.get("conv_L_cache", int, 3)}
    return {
        **decoder.build_linear("conv.in_proj", 3 * decoder.width, INPUT),
        "conv.parts": {"type": "split", "axis": 3, "split_number": 3},
        "conv.gated_input": {"type": "multiply", "input_layers": "conv.parts(0), conv.parts(2)"},
        "conv.conv": convolution | {"disable_bias": "" if has_bias else "true"},
        "conv.gated_output": {"type": "multiply", "input_layers": "conv.parts(1), conv.conv"},
        **decoder.build_linear("conv.out_proj", decoder.width),
    }


def _describe(config: Config) -> Sections:
    config.defaults |= _DEFAULTS
    config.skip(*_TRAINING_FIELDS.split())
    decoder = Decoder(config, epsilon_field="norm_eps")
    norm_keys = {"group_width": decoder.head_width}
    mixers = {
        FULL: decoder.build_attention(read_rope(config, 1e6), norm_keys, "layernorm", "out_proj"),
        CONVOLUTION: _build_convolution(config),
    }
    feed_forward = decoder.build_feed_forward(
        "swish", _read_hidden_width(config), "feed_forward", ("w1", "w3", "w2")
    )
    indices = range(decoder.layer_count)
    attention_indices = config.get("full_attn_idxs", list, indices)
    default_types = [FULL if index in attention_indices else CONVOLUTION for index in indices]
    layer_types = read_layer_types(config, default_types, list(mixers))
    return decoder.build_model(
        [decoder.build_block(mixers[each], feed_forward, _NORMS) for each in layer_types],
        head_keys={} if config.get("tie_embedding", bool, True) else {"shared_from": ""},
        norm_name="model.embedding_norm",
    )


FAMILY = Family("Lfm2ForCausalLM", _describe, "lfm2", multimodal_types=("lfm2_vl",))
