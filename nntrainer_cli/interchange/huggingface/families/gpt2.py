"""GPT-2: learnt positions, layer norms, one projection for queries, keys and values, and no gate."""

from nntrainer_cli.interchange.huggingface.decoder import depth_of
from nntrainer_cli.interchange.huggingface.encoder import linear
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections


def _describe(config: Config) -> Sections:
    config.defaults |= {"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12}
    width, positions = config.get("n_embd", int), config.get("n_positions", int, 1024)
    table = {"vocabulary": config.get("vocab_size", int)}
    epsilon = config.get("layer_norm_epsilon", float, 1e-5)
    norm = {"type": "layer_normalization", "axis": 3, "epsilon": epsilon}
    # Dropout is a setting of training, and the summary is a head of another class.
    config.skip("attn_pdrop", "embd_pdrop", "resid_pdrop", "n_ctx", "reorder_and_upcast_attn")
    config.skip("output_past", "predict_special_tokens")  # of early releases, which no class reads any more
    config.skip(*(key for key in config.values if key.startswith("summary_")))
    return {
        "Model": {"max_length": positions},
        "tokens": {"type": "input", "input_shape": "1:1:1"},
        "transformer.wte": {"type": "token_embedding", **table, "unit": width},
        "transformer.wpe": {"type": "position_embedding", "max_timestep": positions},
        "transformer.h": {"type": "repeat", "times": depth_of(config, "n_layer"), "through": "block_output"},
        "ln_1": dict(norm),
        "attn.c_attn": linear(3 * width),
        "attn.thirds": {"type": "split", "axis": 3, "split_number": 3},
        "attn": {
            "type": "causal_attention",
            "input_layers": "attn.thirds(0), attn.thirds(1), attn.thirds(2)",
            "num_heads": config.get("n_head", int),
            "scale": "" if config.get("scale_attn_weights", bool, True) else 1,
        },
        "attn.c_proj": linear(width),
        "attended": {"type": "addition", "input_layers": "transformer.h, attn.c_proj"},
        "ln_2": dict(norm),
        "mlp.c_fc": linear(
            config.get("n_inner", int, 4 * width),
            activation=config.activation("activation_function", "gelu_new"),
        ),
        "mlp.c_proj": linear(width),
        "block_output": {"type": "addition", "input_layers": "attended, mlp.c_proj"},
        "transformer.ln_f": dict(norm),
        "lm_head": {
            "type": "next_token",
            **table,
            "shared_from": "transformer.wte" if config.get("tie_word_embeddings", bool, True) else "",
        },
    }


FAMILY = Family("GPT2LMHeadModel", _describe, "gpt2", transposed=True)
