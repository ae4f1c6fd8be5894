"""LFM2 and Qwen3.5: their checkpoints as they are published, their GGUF layouts, and packed samples."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntrainer_cli.interchange.gguf.file import open_gguf
from nntrainer_cli.interchange.gguf.reordering import reorder_columns
from nntrainer_cli.interchange.gguf.writer import write_gguf
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.ops.encoding import Encoding
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import (
    assert_near,
    checkpoint,
    imported,
    loss,
    reference,
    saved,
    tuning,
)
from tests.oracles import call_peer
from tests.support import at_minimum, nntrainer

HYBRIDS = pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
#: What the published config.json files have beyond the fields of Transformers' classes.
LFM2_FIELDS = {
    **dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), 64),
    **dict.fromkeys(("block_use_swiglu", "block_use_xavier_init", "conv_use_xavier_init"), True),
    **dict.fromkeys(("block_mlp_init_scale", "block_out_init_scale", "block_ffn_dim_multiplier"), 1.0),
    **{"block_norm_eps": 1e-5, "num_heads": 4, "use_pos_enc": True, "tie_embedding": True},
}
QWEN_FIELDS = {
    **{"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"},
    **{"mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.25},
        **{"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    },
}


def compute_imported_loss(source, directory):
    nntrainer("import", source, "-o", directory / "back")
    return loss(directory / "back/model.ini", tiny.write_chats(directory / "chats.jsonl"))


def nest_tensors(directory):
    """Give the checkpoint the names of a multimodal one, with a vision encoder and a speculative head."""
    tensors = load_file(directory / "model.safetensors")
    nested = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    unused = dict.fromkeys(("model.visual.merger.norm.bias", "mtp.fc.weight"), np.ones(4, np.float32))
    save_file(nested | unused, directory / "model.safetensors")


def test_lfm2_imports_with_its_published_fields(tmp_path):
    actual = compute_imported_loss(checkpoint(tmp_path / "source", "lfm2", **LFM2_FIELDS), tmp_path)
    assert actual == pytest.approx(reference("lfm2")["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen3_5", "qwen3_5"), ("qwen3_5", None), ("qwen3_5_moe", "qwen3_5_moe")]
)
def test_qwen3_5_imports_as_it_is_published_and_as_its_text_model_is_saved(name, model_type, tmp_path):
    nest_tensors(source := checkpoint(tmp_path / "source", name, **QWEN_FIELDS))
    if model_type:
        text_config = tiny.CONFIGS[name] | QWEN_FIELDS
        config = {"model_type": model_type, "text_config": text_config, "vision_config": {"depth": 1}}
        config |= {"architectures": ["Qwen3_5ForConditionalGeneration"], "image_token_id": 9}
        (source / "config.json").write_text(json.dumps(config))
    tiny.update_json(source / "tokenizer_config.json", pretokenize_regex=r"\s+", split_special_tokens=False)
    nntrainer("import", source, "-o", tmp_path / "base")
    assert "p{M}" in (tmp_path / "base/tokenizer.json").read_text(), "the class that AutoTokenizer selects"
    generated = nntrainer(
        "generate", tmp_path / "base/model.ini", tiny.PROMPT, "--raw", "--max-tokens", 8, "--json"
    )
    assert generated.json["tokens"] == reference(name)["greedy"][:8]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2", {"model_type": "lfm2_moe"}, "model_type = 'lfm2_moe': this architecture is not supported"),
        ("lfm2", {"tie_embedding": False}, "has no tensor 'lm_head.weight'"),
        ("lfm2", {"layer_types": ["conv"] * 2}, "expected full_attention or conv for each of 3 layers"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate = False: not supported"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid': not supported"),
        ("qwen3_5", {"linear_num_value_heads": 5}, "expected a multiple of the 2 key heads"),
    ],
)
def test_a_config_that_cannot_be_computed_is_rejected(name, changes, message, tmp_path):
    source = checkpoint(tmp_path / "source", name, **changes)
    assert message in nntrainer("import", source, "-o", tmp_path / "base", status=2).err


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5}, "cannot load a model with conv_bias"),
        ("qwen3_5", {"linear_value_head_dim": 8}, "needs linear_key_head_dim = linear_value_head_dim"),
        ("qwen3_5", {"attention_bias": True}, "cannot load a model with attention_bias"),
    ],
)
def test_a_variant_that_llama_cpp_lacks_matches_transformers(name, changes, message, tmp_path):
    expected = call_peer("language_references:reference", tiny.CONFIGS[name] | changes, tmp_path / "source")
    assert compute_imported_loss(tmp_path / "source", tmp_path) == pytest.approx(expected["loss"], rel=1e-5)
    assert (
        message in nntrainer("export", tmp_path / "back/model.ini", "-o", tmp_path / "x.gguf", status=2).err
    )


@pytest.mark.slow
@HYBRIDS
def test_neither_packing_nor_a_budget_changes_the_update(name, tmp_path):
    imported(tmp_path, name)
    sgd = "type = sgd\nlearning_rate = 1"
    nntrainer("train", model := tuning(tmp_path, optimizer=sgd, lora_rank=2))
    packed = saved(tmp_path)
    at_minimum("train", model)
    assert_near(saved(tmp_path), packed, 0)
    nntrainer("train", tuning(tmp_path, optimizer=sgd, lora_rank=2, micro_batch=1))
    assert_near(saved(tmp_path), packed, 1e-4)


@HYBRIDS
def test_a_quantized_export_keeps_the_filters_in_float32(name, tmp_path):
    """llama.cpp has no convolution for any other type."""
    model = imported(tmp_path, name, "--quantize", "BF16")
    nntrainer("export", model, "-o", path := tmp_path / "out.gguf", "--quantize", "Q8_0")
    filters = [
        each for each in gguf.GGUFReader(path).tensors if each.name.endswith(("conv.weight", "1d.weight"))
    ]
    assert {(each.tensor_type.name, each.data.ndim) for each in filters} == {("F32", 2)}
    assert compute_imported_loss(path, tmp_path) == pytest.approx(reference(name)["loss"], rel=1e-2)


def test_a_gguf_file_with_merged_projections_and_a_speculative_head(tmp_path):
    nntrainer("export", imported(tmp_path, "qwen3_5"), "-o", path := tmp_path / "out.gguf")
    file, metadata = open_gguf(path)
    arrays = {
        name: ExternalTensor(each.shape, file.source(name)).whole() for name, each in file.tensors.items()
    }
    for merged, *parts in (
        ("attn_qkv_gate", "attn_qkv", "attn_gate"),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ):
        arrays[f"blk.0.{merged}.weight"] = np.concatenate(
            [arrays.pop(f"blk.0.{part}.weight") for part in parts]
        )
    arrays["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
    changes = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [True, False, False],
    }
    metadata |= {f"qwen35.{key}": value for key, value in (changes | {"full_attention_interval": 4}).items()}
    entries = {name: (array.shape, "FP32") for name, array in arrays.items()}
    with (tmp_path / "merged.gguf").open("wb") as output:
        write_gguf(output, metadata, entries, lambda name: [arrays[name].reshape(-1)])
    actual = compute_imported_loss(tmp_path / "merged.gguf", tmp_path)
    assert actual == pytest.approx(reference("qwen3_5")["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("storage", "expected_storage", "tolerance"),
    [("BF16", "BF16", 0), ("Q4_0", "Q4_0", 0), ("Q4_K", "Q8_0", 0.01)],
)
def test_reordered_columns_keep_their_codes_unless_a_block_spans_heads(storage, expected_storage, tolerance):
    encoding, values = Encoding(storage, (70, 512)), tiny.values("matrix", (70 * 512,))
    tensor = ExternalTensor(
        (70, 512), encoding.over(np.concatenate([*encoding.encode([values].copy, "")[1]]))
    )
    reordered = reorder_columns(tensor, [2, 0, 3, 1], 128)
    assert reordered.storage == expected_storage
    expected = tensor.whole().reshape(70, 4, 128)[:, [2, 0, 3, 1]].reshape(70, 512)
    assert_near({"matrix": reordered.whole()}, {"matrix": expected}, tolerance)
