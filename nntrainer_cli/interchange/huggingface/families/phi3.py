"""Phi-3 and Phi-4: Llama with fused projections, and with rotary positions in a part of each head."""

from nntrainer_cli.interchange.huggingface.decoder import (
    INPUT,
    LLAMA_DEFAULTS,
    Decoder,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    ORIGINAL_LENGTH,
    convert_rope,
    get_rope_parameters,
)


def _build_attention(config: Config, decoder: Decoder) -> Sections:
    parameters = get_rope_parameters(config)
    if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):  # earlier names of LongRoPE
        parameters["rope_type"] = "longrope"
    keys = convert_rope(config, parameters, config.get("rope_theta", float, 1e4), decoder.head_width)
    keys["window"] = config.get("sliding_window", int, "")
    slices, start = {}, 1
    for letter, count in (
        ("q", decoder.head_count),
        ("k", decoder.key_head_count),
        ("v", decoder.key_head_count),
    ):
        columns = {
            "axis": 3,
            "start_index": start,
            "end_index": (start := start + count * decoder.head_width),
        }
        slices[f"self_attn.{letter}"] = {"type": "slice", "input_layers": "self_attn.qkv_proj", **columns}
    projection = decoder.build_linear("self_attn.qkv_proj", start - 1, INPUT)
    return projection | slices | decoder.build_attention_output(list(slices), keys)


def _build_feed_forward(config: Config, decoder: Decoder) -> Sections:
    activation = config.activation("hidden_act", "silu")
    return {
        **decoder.build_linear("mlp.gate_up_proj", 2 * config.get("intermediate_size", int), INPUT),
        "mlp.halves": {"type": "split", "axis": 3, "split_number": 2},
        "mlp.gate": {"type": "activation", "input_layers": "mlp.halves(0)", "activation": activation},
        "mlp.gated": {"type": "multiply", "input_layers": "mlp.gate, mlp.halves(1)"},
        **decoder.build_linear("mlp.down_proj", decoder.width),
    }


def _describe(config: Config) -> Sections:
    config.defaults |= LLAMA_DEFAULTS | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        ORIGINAL_LENGTH: 4096,
    }
    # Dropout is a setting of training, and no class reads the last two, which Phi-4-mini has.
    config.skip("resid_pdrop", "embd_pdrop", "full_attn_mod", "interpolate_factor")
    decoder = Decoder(config, epsilon=1e-5)
    block = decoder.build_block(_build_attention(config, decoder), _build_feed_forward(config, decoder))
    return decoder.build_model([block] * decoder.layer_count)


FAMILY = Family("Phi3ForCausalLM", _describe, "phi3")
