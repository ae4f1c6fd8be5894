"""Writes a language model with random weights, as `nntrainer import` would, for `language.py`.

    python -m benchmarks.random_llama llama-3-8b DIRECTORY [--storage Q4_K] [--layers 2]

The shape is one of SHAPES, or the path of a config.json. The tokenizer is synthetic, with as many tokens as the config
has, and `_merge_count` merges, by default one for each token.
"""

import argparse
import json
import random
import string
import tempfile
import zlib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from nntrainer_cli.interchange.huggingface.config_only import assume_checkpoint
from nntrainer_cli.interchange.huggingface.importing import convert_checkpoint
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.quantization.types import ENCODED_TYPES, MIXTURES, QUANTIZATION_TYPES

#: Each is a config, with `_merge_count` for its tokenizer.
SHAPES = {
    "smollm2-1.7b": {
        "model_type": "llama",
        "vocab_size": 49152,
        "_merge_count": 48900,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "tie_word_embeddings": True,
    },
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "_merge_count": 280147,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "_merge_count": 151387,
        "hidden_size": 2048,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "block_ff_dim": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
        "rope_theta": 10000000.0,
        "tie_word_embeddings": True,
    },
}
#: The characters that stand for the 256 bytes in a byte-level vocabulary.
BYTE_TOKENS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
END_TOKEN = "<|endoftext|>"
#: Every matrix repeats this many blocks, a prime, so that its rows differ.
POOL_BLOCKS = {1: 1_000_003, 32: 32_749, 256: 4093}
#: The embedding must outweigh what the blocks add to it. Otherwise all tokens converge within a few random layers, and
#: select the same experts, which is much faster than a trained model's routing.
DEVIATION, EMBEDDING_DEVIATION = 0.02, 8.0


def create_tokenizer(token_count, merge_count):
    """Return a byte-level BPE of substrings of random words, any split of which is a valid merge."""
    generator, tokens = random.Random(0), dict.fromkeys(BYTE_TOKENS)
    while len(tokens) < token_count - 1:
        word = "Ġ" + "".join(generator.choices(string.ascii_lowercase, k=generator.randint(4, 14)))
        for length in range(2, len(word) + 1):
            tokens |= dict.fromkeys(word[start : start + length] for start in range(len(word) - length + 1))
    vocabulary = {token: index for index, token in enumerate(list(tokens)[: token_count - 1])}
    splits = [(cut, index, token) for token, index in vocabulary.items() for cut in range(1, len(token))]
    chosen = sorted(sorted(splits)[:merge_count], key=lambda split: split[1])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": len(vocabulary), "content": END_TOKEN, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": [[token[:cut], token[cut:]] for cut, _, token in chosen],
        },
    }


@cache
def create_pool(storage, deviation):
    """Return the bytes of some blocks of normal values."""
    kind = QUANTIZATION_TYPES[storage]
    shape = POOL_BLOCKS[kind.block_size], kind.block_size
    generator = np.random.default_rng(
        zlib.crc32(str(deviation).encode())
    )  # so that the pools are independent
    return kind.encode(generator.standard_normal(shape, np.float32) * np.float32(deviation))


def create_tensor(weight):
    if len(weight.shape) == 1:
        return ExternalTensor(weight.shape, partial(weight.initial_values, 0))
    is_untied_embedding = list(weight.users) == ["model.embed_tokens"]
    pool = create_pool(weight.storage, EMBEDDING_DEVIATION if is_untied_embedding else DEVIATION)
    encoding = Encoding(weight.storage, weight.shape)
    offset_bytes = zlib.crc32(weight.name.encode()) * encoding.type.block_bytes

    def read_bytes(start, count):
        head = pool[(offset_bytes + start) % len(pool) :][:count]
        return head if len(head) == count else np.concatenate([head, np.resize(pool, count - len(head))])

    return ExternalTensor(weight.shape, encoding.wrap_reader(read_bytes, ""))


def write_model(config, directory, storage):
    token_count = config["vocab_size"]
    files = {
        "config.json": {"dtype": "bfloat16", **config, "eos_token_id": token_count - 1},
        "tokenizer.json": create_tokenizer(token_count, config.get("_merge_count", token_count)),
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "eos_token": END_TOKEN},
    }
    with tempfile.TemporaryDirectory() as source:
        for name, content in files.items():
            Path(source, name).write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
        checkpoint = assume_checkpoint(Path(source), "random weights")
    conversion = convert_checkpoint(checkpoint, directory, storage, force=False)
    makers = {name: partial(create_tensor, conversion.graph.weights[name]) for name in conversion.makers}
    return replace(conversion, makers=makers).save()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", help=f"{', '.join(SHAPES)}, or the path of a config.json")
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--storage", default="Q4_K", choices=[*(name for name in ENCODED_TYPES if name != "QINT8"), *MIXTURES]
    )
    parser.add_argument("--layers", type=int, help="instead of the shape's own number")
    options = parser.parse_args()
    config = SHAPES.get(options.shape) or json.loads(Path(options.shape).read_text(encoding="utf-8"))
    if options.layers:
        config |= {"num_hidden_layers": options.layers}
        config |= {"layer_types": config["layer_types"][: options.layers]} if "layer_types" in config else {}
    imported = write_model(config, options.directory, options.storage)
    print(f"{imported.model}: {imported.parameters:,} parameters")


if __name__ == "__main__":
    main()
