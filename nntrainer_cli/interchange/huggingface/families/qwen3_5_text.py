"""Qwen3.5's text models: Gated DeltaNet in three blocks of four, and attention with an output gate in the fourth."""

from collections.abc import Callable
from typing import Any

from nntrainer_cli.interchange.huggingface.decoder import (
    FULL,
    INPUT,
    Decoder,
    read_biases,
    read_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections, Tensors
from nntrainer_cli.interchange.huggingface.rope import convert_rope, get_rope_parameters

LINEAR = "linear_attention"
_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
#: Transformers ignores these. The `mtp` fields describe a head for speculative decoding, which is left out.
_IGNORED_FIELDS = (
    "mamba_ssm_dtype",
    "mlp_only_layers",
    "mtp_num_hidden_layers",
    "mtp_use_dedicated_embeddings",
)


def _read_rope(config: Config, head_width: int) -> dict[str, Any]:
    """mRoPE gives a token of text the same position on all its axes, so its sections have no effect."""
    parameters = {
        key: value for key, value in get_rope_parameters(config).items() if not key.startswith("mrope_")
    }
    return convert_rope(config, parameters, config.get("rope_theta", float, 10000), head_width=head_width)


def _build_gated_attention(decoder: Decoder) -> Sections:
    """`q_proj` gives each head's query and then its gate."""
    head_count, head_width = decoder.head_count, decoder.head_width
    key_columns = decoder.key_head_count * head_width
    attention = {
        "type": "causal_attention",
        "input_layers": "self_attn.q_norm, self_attn.k_norm, self_attn.v_proj",
        "num_heads": head_count,
    }
    gate = {"type": "flatten", "input_layers": "self_attn.q_parts(1)", "activation": "sigmoid"}
    return {
        **decoder.build_linear("self_attn.q_proj", 2 * head_count * head_width, INPUT),
        "self_attn.q_heads": {"type": "reshape", "target_shape": f"1:{head_count}:{2 * head_width}"},
        "self_attn.q_parts": {"type": "split", "axis": 3, "split_number": 2},
        **decoder.build_norm("self_attn.q_norm", flatten="true"),
        **decoder.build_linear("self_attn.k_proj", key_columns, INPUT),
        **decoder.build_norm("self_attn.k_norm", group_width=head_width),
        **decoder.build_linear("self_attn.v_proj", key_columns, INPUT),
        "self_attn": attention | _read_rope(decoder.config, head_width),
        "self_attn.output_gate": gate,
        "self_attn.gated": {"type": "multiply", "input_layers": "self_attn, self_attn.output_gate"},
        **decoder.build_linear("self_attn.o_proj", decoder.width),
    }


def _build_delta_net(decoder: Decoder) -> Sections:
    config = decoder.config
    key_heads, value_heads = (config.get(f"linear_num_{part}_heads", int) for part in ("key", "value"))
    key_width, value_width = (config.get(f"linear_{part}_head_dim", int) for part in ("key", "value"))
    if value_heads % key_heads:
        raise config.error("linear_num_value_heads", f"expected a multiple of the {key_heads} key heads")
    value_columns = value_heads * value_width
    return {
        **decoder.build_linear("linear_attn.in_proj_qkv", 2 * key_heads * key_width + value_columns, INPUT),
        "linear_attn.conv1d": {
            "type": "causal_convolution",
            "kernel_size": config.get("linear_conv_kernel_dim", int),
            "disable_bias": "true",
            "activation": config.activation("hidden_act", "silu"),
        },
        **decoder.build_linear("linear_attn.in_proj_a", value_heads, INPUT),
        **decoder.build_linear("linear_attn.in_proj_b", value_heads, INPUT),
        "linear_attn": {
            "type": "gated_delta_rule",
            "input_layers": "linear_attn.conv1d, linear_attn.in_proj_a, linear_attn.in_proj_b",
            "key_heads": key_heads,
            "key_width": key_width,
        },
        **decoder.build_norm("linear_attn.norm", group_width=value_width),
        **decoder.build_linear("linear_attn.in_proj_z", value_columns, INPUT, activation="swish"),
        "linear_attn.gated": {"type": "multiply", "input_layers": "linear_attn.norm, linear_attn.in_proj_z"},
        **decoder.build_linear("linear_attn.out_proj", decoder.width),
    }


def list_periodic_layer_types(layer_count: int, period: int) -> list[str]:
    return [LINEAR if (index + 1) % period else FULL for index in range(layer_count)]


def describe_qwen3_5(
    config: Config, build_feed_forward: Callable[[Decoder], Sections] = Decoder.build_feed_forward
) -> Sections:
    config.defaults = _DEFAULTS | config.defaults
    config.skip(*_IGNORED_FIELDS)
    config.require("attn_output_gate", True)
    config.get_choice("output_gate_type", ("swish", "silu"), "swish")
    decoder = Decoder(config, read_biases(config))
    mixers = {LINEAR: _build_delta_net(decoder), FULL: _build_gated_attention(decoder)}
    default_types = list_periodic_layer_types(
        decoder.layer_count, config.get("full_attention_interval", int, 4)
    )
    layer_types, feed_forward = (
        read_layer_types(config, default_types, list(mixers)),
        build_feed_forward(decoder),
    )
    return decoder.build_model([decoder.build_block(mixers[each], feed_forward) for each in layer_types])


def remove_unused_tensors(config: Config, tensors: Tensors) -> None:
    """A text model that was cut from the multimodal one may still have the vision encoder and the `mtp` head."""
    for name in [name for name in tensors if name.startswith(("mtp.", "model.visual."))]:
        del tensors[name]


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    describe_qwen3_5,
    "qwen35",
    get_norm_offset=lambda layer: 0.0 if layer.endswith("linear_attn.norm") else 1.0,
    import_tensors=remove_unused_tensors,
    multimodal_types=("qwen3_5",),
    loads_text_model_alone=True,
)
