"""Tiny models of each family, as Hugging Face directories. Their weights follow from their names, so none are kept."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from nntrainer_cli.ops import random

REFERENCES = Path(__file__).with_name("references.json")
#: The token table then has two slices, and the letters lie on both sides of the cut.
VOCABULARY, FIRST_BYTE = 4300, 3986
SPECIAL = ["<|end|>", "<|start|>"]
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("o", "n"), ("Ċ", "Ċ"), ("Ġ", "a")]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROMPT = "the sun is on the way"
CHATS = [
    [("user", "Turn on the hall light"), ("assistant", "on: hall")],
    [
        ("system", "Be brief"),
        ("user", "Hi"),
        ("assistant", "Grüß dich"),
        ("user", "2+2?"),
        ("assistant", "4"),
    ],
    [("user", "x"), ("assistant", "the end of a much longer answer, with the most tokens")],
]
RANK, ALPHA = 2, 3
PUBLISHED = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "distilbert/distilgpt2",
)
#: With it, a random adapter changes a published model without wrecking it.
MILD_ALPHA = 0.25

_SHARED = {"vocab_size": VOCABULARY, "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": 2}
_DECODER = _SHARED | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_QWEN3_5 = _DECODER | {
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
_LAYER_TYPES = ["sliding_attention", "full_attention"] * 2
_GEMMA4 = _DECODER | {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 6,
    "final_logit_softcapping": 6.0,
}
CONFIGS = {
    "llama": _DECODER | {"model_type": "llama", "rope_theta": 500.0, "tie_word_embeddings": True},
    "llama3": _DECODER
    | {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **_LLAMA3}},
    "qwen2": _DECODER | {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 4},
    "qwen3": _DECODER | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3 with windows": _DECODER
    | {
        "model_type": "qwen3",
        "head_dim": 8,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "gemma3": _DECODER
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 6,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "granite": _DECODER
    | {
        "model_type": "granite",
        "tie_word_embeddings": True,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "granitemoe": _DECODER
    | {
        "model_type": "granitemoe",
        "intermediate_size": 32,
        "num_local_experts": 5,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": _DECODER | _QWEN3_MOE | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_moe with windows and dense layers": _DECODER
    | _QWEN3_MOE
    | {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "use_sliding_window": True,
        "sliding_window": 5,
    },
    "lfm2": _DECODER
    | {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "block_ff_dim": 130,
        "block_multiple_of": 32,
    },
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5
    | _QWEN3_MOE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
    "mistral with windows": _DECODER | {"model_type": "mistral", "sliding_window": 5, "head_dim": 8},
    "ministral with windows": _DECODER
    | {"model_type": "ministral", "sliding_window": 7, "head_dim": 8, "layer_types": _LAYER_TYPES[:2]},
    "ministral3": _DECODER
    | {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": _YARN
        | {"rope_theta": 200.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
    },
    # The first chat and the prompt are short texts, and the other chats and the completion long ones.
    "phi3": _DECODER
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 32,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1, 1.1, 1.2, 1.5, 2, 2],
            "long_factor": [1.3, 2, 3, 4, 5, 6],
        },
    },
    "smollm3": _DECODER | {"model_type": "smollm3", "num_hidden_layers": 4},
    "olmo2": _DECODER | {"model_type": "olmo2"},
    "olmo3": _DECODER
    | {"model_type": "olmo3", "sliding_window": 6, "layer_types": _LAYER_TYPES[:2], "rope_scaling": _YARN},
    "gemma2": _DECODER
    | {
        "model_type": "gemma2",
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 6,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma4": _GEMMA4
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": _LAYER_TYPES,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_moe": _GEMMA4
    | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified": _GEMMA4
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt2": _SHARED | {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128},
}


#: These only rearrange the kernels and the tensor conversions of other models, so they skip some repetitions of a test.
VARIANTS = (
    "granite",
    "mistral with windows",
    "ministral with windows",
    "smollm3",
    "olmo2",
    "olmo3",
    "gemma4_unified",
    "gemma4_moe",
)


def values(name, shape):
    draws = random.normal(random.make_key(name), 0, math.prod(shape)).astype(np.float32).reshape(shape)
    return draws * np.float32(0.15) + (len(shape) == 1 and name.endswith("weight"))


def _byte_characters():
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


def write_tokenizer(directory):
    tokens = [*SPECIAL, *(f"w{n}" for n in range(len(SPECIAL), FIRST_BYTE)), *_byte_characters()]
    tokens += map("".join, MERGES)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": each, "special": True, **flags} for n, each in enumerate(SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate(tokens)}, "merges": MERGES},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": SPECIAL[0], "chat_template": TEMPLATE})
    )


def add_special_affixes(directory, append_eos=False):
    """Make the tokenizer in `directory` prepend <|start|> as its BOS, and optionally append <|end|>."""
    single = [{"SpecialToken": {"id": "<|start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    if append_eos:
        single.append({"SpecialToken": {"id": "<|end|>", "type_id": 0}})
    special_tokens = {token: {"id": token, "ids": [n], "tokens": [token]} for n, token in enumerate(SPECIAL)}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": pair,
        "special_tokens": special_tokens,
    }
    update_json(directory / "tokenizer.json", post_processor=processor)
    update_json(directory / "tokenizer_config.json", bos_token="<|start|>")


def write_sentencepiece_tokenizer(directory, prepend_scheme="always"):
    """Replace the tokenizer's model by BPE with byte fallback, as in Llama 2 and Gemma."""
    merges = [("h", "e"), ("t", "he"), ("▁", "the"), ("t", "h"), ("o", "n"), ("▁", "on"), ("n", "e")]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aehnot", *map("".join, merges)]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if prepend_scheme == "always":
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
    if prepend_scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    update_json(
        directory / "tokenizer.json",
        normalizer=None if prepend_scheme == "first" else {"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer=metaspace if prepend_scheme == "first" else None,
        decoder={"type": "Sequence", "decoders": decoders},
        model={"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": merges},
    )


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def get_buffers(config):
    """Return the tensors of a checkpoint that do not train."""
    layers = range(config["num_hidden_layers"] if config["model_type"].startswith("gemma4") else 0)
    return {f"model.layers.{index}.layer_scalar": np.float32([0.7 + 0.2 * index]) for index in layers}


def write_model(directory, config, shapes):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    write_tokenizer(directory)
    tensors = {name: values(name, shape) for name, shape in shapes.items()} | get_buffers(config)
    save_file(tensors, directory / "model.safetensors")
    return directory


def write_adapter(directory, shapes, **settings):
    directory.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, **settings}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {name: values(name, shape) for name, shape in shapes.items()}, directory / "adapter_model.safetensors"
    )
    return directory


def write_chats(path, chats=CHATS):
    lines = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def summary(name, gradient):
    """Two numbers that stand for a tensor: its norm, and its length along a random direction."""
    direction = random.normal(random.make_key(name, "direction"), 0, gradient.size)
    return [float(f"{x:.7g}") for x in (np.linalg.norm(gradient), gradient.reshape(-1) @ direction)]
