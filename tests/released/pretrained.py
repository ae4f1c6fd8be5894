"""Tiny pretrained models with random weights, in the formats that `import` and `init --from` read."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.released.datasets import WORDS

SPECIAL_TOKENS = ("<|end|>", "<|start|>")
#: Byte-level BPE writes a printable byte as itself, and the other 68 as the characters from 256 on.
BYTE_CHARACTERS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
#: The GGML type of each matrix of the model that `merge_gguf_files` writes.
GGUF_TYPES = {
    "token_embd": "Q4_K",
    "output": "Q4_0",
    "attn_q": "Q6_K",
    "attn_k": "Q5_K",
    "attn_v": "Q8_0",
    "attn_output": "Q5_0",
    "ffn_gate": "FP16",
    "ffn_up": "BF16",
    "ffn_down": "Q8_0",
}
LLAMA_WIDTH = 8
ENCODER_WIDTH = 8
ENCODER_CONFIG = {
    "hidden_size": ENCODER_WIDTH,
    "intermediate_size": ENCODER_WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write_directory(directory, documents, shapes, weight_file="model.safetensors"):
    """Write the JSON `documents`, by file name, and random tensors of `shapes`, by tensor name."""
    rng = np.random.default_rng(0)
    for name, document in documents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(document))
    tensors = {}
    for name, shape in shapes.items():
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        deviation = 0.1 if len(shape) == 1 else np.prod(shape[1:]) ** -0.5
        tensors[name] = rng.normal(float(is_norm_scale), deviation, shape).astype(np.float32)
    save_file(tensors, directory / weight_file)


def write_llama(directory, width=LLAMA_WIDTH, attention_width=8, intermediate_width=16):
    merges = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("e", "r"), ("a", "s"), ("o", "o")]
    tokens = [*SPECIAL_TOKENS, *BYTE_CHARACTERS, *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    documents = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(tokens),
            "hidden_size": width,
            "intermediate_size": intermediate_width,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "head_dim": attention_width // 2,
            "max_position_embeddings": 64,
            "eos_token_id": 0,
            "bos_token_id": 1,
            "tie_word_embeddings": False,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": token, "special": True, **flags}
                for index, token in enumerate(SPECIAL_TOKENS)
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {token: index for index, token in enumerate(tokens)},
                "merges": merges,
            },
        },
        "tokenizer_config.json": {"eos_token": SPECIAL_TOKENS[0], "chat_template": CHAT_TEMPLATE},
    }
    block_shapes = {
        **{f"self_attn.{name}_proj": (attention_width, width) for name in "qkv"},
        "self_attn.o_proj": (width, attention_width),
        "mlp.gate_proj": (intermediate_width, width),
        "mlp.up_proj": (intermediate_width, width),
        "mlp.down_proj": (width, intermediate_width),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in block_shapes.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (len(tokens), width)
    shapes["model.norm.weight"] = (width,)
    write_directory(directory, documents, shapes)


def write_peft_adapter(directory):
    """Write a LoRA adapter for the default model of `write_llama`."""
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
    shapes = {
        f"base_model.model.model.layers.0.self_attn.{module}.lora_{matrix}.weight": shape
        for module in config["target_modules"]
        for matrix, shape in (("A", (2, LLAMA_WIDTH)), ("B", (LLAMA_WIDTH, 2)))
    }
    write_directory(directory, {"adapter_config.json": config}, shapes, "adapter_model.safetensors")


def get_encoder_shapes(attention_name, norm_names):
    """Return the tensor shapes of one encoder block whose query, key and value are under `attention_name`."""
    dense_names = [f"{attention_name}.{name}" for name in ("query", "key", "value")]
    dense_names += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes = {f"encoder.layer.0.{name}.weight": (ENCODER_WIDTH, ENCODER_WIDTH) for name in dense_names}
    shapes |= {f"encoder.layer.0.{name}.weight": (ENCODER_WIDTH,) for name in norm_names}
    return shapes | {name.replace(".weight", ".bias"): (ENCODER_WIDTH,) for name in shapes}


def write_bert(directory):
    """Write a sentence-transformers model with mean pooling and normalisation."""
    tokens = ["[PAD]", "[CLS]", "[UNK]", "[SEP]", "[MASK]", *WORDS]
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    documents = {
        "config.json": {
            "model_type": "bert",
            "architectures": ["BertModel"],
            "vocab_size": len(tokens),
            "max_position_embeddings": 24,
            **ENCODER_CONFIG,
        },
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer"},
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": ENCODER_WIDTH,
            "pooling_mode_mean_tokens": True,
        },
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
    }
    shapes = get_encoder_shapes("attention.self", ["attention.output.LayerNorm", "output.LayerNorm"])
    for name, row_count in {"word": len(tokens), "position": 24, "token_type": 2}.items():
        shapes[f"embeddings.{name}_embeddings.weight"] = (row_count, ENCODER_WIDTH)
    shapes["embeddings.LayerNorm.weight"] = shapes["embeddings.LayerNorm.bias"] = (ENCODER_WIDTH,)
    write_directory(directory, documents, shapes)
    (directory / "vocab.txt").write_text("\n".join(tokens) + "\n")


def write_vit(directory):
    """Write a vision transformer whose image processor resizes bicubically and crops."""
    documents = {
        "config.json": {
            "model_type": "vit",
            "architectures": ["ViTModel"],
            "image_size": 8,
            "patch_size": 4,
            **ENCODER_CONFIG,
        },
        "preprocessor_config.json": {
            "image_processor_type": "BitImageProcessor",
            "size": {"shortest_edge": 10},
            "crop_size": {"height": 8, "width": 8},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.2, 0.3, 0.25],
        },
    }
    shapes = get_encoder_shapes("attention.attention", ["layernorm_before", "layernorm_after"])
    shapes |= {
        "embeddings.cls_token": (1, 1, ENCODER_WIDTH),
        "embeddings.position_embeddings": (1, 5, ENCODER_WIDTH),
        "embeddings.patch_embeddings.projection.weight": (ENCODER_WIDTH, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (ENCODER_WIDTH,),
        "layernorm.weight": (ENCODER_WIDTH,),
        "layernorm.bias": (ENCODER_WIDTH,),
    }
    write_directory(directory, documents, shapes)


def write_tflite(path, weight_type="float32"):
    """Write a MobileNet for 8 x 8 RGB images. This requires LiteRT."""
    from tests.interchange.tflite.lite import Lite, mobilenet

    builder = Lite((8, 8, 3))
    builder.save(path, mobilenet(builder), kind=weight_type)


def merge_gguf_files(directory, output_path):
    """Write a model with mixed types, from files such as Q4_K.gguf in `directory` that hold it in one type each."""
    readers = {name: gguf.GGUFReader(directory / f"{name}.gguf") for name in GGUF_TYPES.values()}
    writer = gguf.GGUFWriter(output_path, "llama")
    for key, field in readers["Q4_K"].fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for index, tensor in enumerate(readers["Q4_K"].tensors):
        selected = readers[GGUF_TYPES.get(tensor.name.split(".")[-2], "Q4_K")].tensors[index]
        writer.add_tensor(selected.name, selected.data, raw_dtype=selected.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
