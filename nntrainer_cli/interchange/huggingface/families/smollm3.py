"""SmolLM3: Llama without rotary positions in every fourth layer."""

from nntrainer_cli.interchange.huggingface.decoder import (
    FULL,
    LLAMA_DEFAULTS,
    SLIDING,
    Decoder,
    read_biases,
    read_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope,
)


def _describe(config: Config) -> Sections:
    config.defaults |= LLAMA_DEFAULTS | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }
    config.skip("max_window_layers")  # published, but no class reads it
    decoder, rope = Decoder(config, read_biases(config, has_mlp_bias=True)), read_rope(config, 2e6)
    period, count = config.get("no_rope_layer_interval", int, 4), decoder.layer_count
    # Despite its name, the list has 1 for a layer with rotary positions. Transformers allows it to be too long.
    default = [int((index + 1) % period > 0) for index in range(count)]
    length = max(count, len(config.get("no_rope_layers", list, [])))
    rotates = config.get_list("no_rope_layers", int, length, default)[:count]
    window, slides = config.get("sliding_window", int, ""), config.get("use_sliding_window", bool, False)
    layer_types = read_layer_types(config, [SLIDING if slides and not flag else FULL for flag in rotates])
    mixers = (
        decoder.build_attention((rope if flag else {}) | {"window": window if layer_type == SLIDING else ""})
        for flag, layer_type in zip(rotates, layer_types, strict=True)
    )
    return decoder.build_model([decoder.build_block(mixer) for mixer in mixers])


FAMILY = Family("SmolLM3ForCausalLM", _describe, "smollm3")
