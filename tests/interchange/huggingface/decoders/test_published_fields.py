"""The fields that published checkpoints have beyond those of Transformers' classes."""

import json

import pytest

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, loss, reference
from tests.support import nntrainer

_REMOTE_CODE = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "Xenova/gpt-4o"}
#: By the name of a tiny model: fields of its config.json, and of its tokenizer_config.json.
FIELDS = {
    "phi3": (
        {"auto_map": _REMOTE_CODE, "full_attn_mod": 1, "interpolate_factor": 1, "sliding_window": 262144}
        | {"lm_head_bias": False, "mlp_bias": False, "attention_bias": False, "resid_pdrop": 0.1},
        {"tokenizer_class": "LlamaTokenizer", "legacy": False, "sp_model_kwargs": {}, "padding_side": "left"},
    ),
    "ministral with windows": (
        {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_prefix_space": None},
    ),
    "smollm3": (
        {
            "max_window_layers": 28,
            "pretraining_tp": 2,
            "no_rope_layers": [1, 1, 1, 0],
            "sliding_window": None,
        },
        {"tokenizer_class": "PreTrainedTokenizerFast", "fast": False, "extra_special_tokens": {}},
    ),
    "gemma2": (
        {"hidden_act": "gelu_pytorch_tanh", "sliding_window_size": 4096, "cache_implementation": "hybrid"},
        {"spaces_between_special_tokens": False, "use_default_system_prompt": False},
    ),
    "gemma4": (
        {"expert_intermediate_size": None, "num_global_key_value_heads": None, "enable_moe_block": False}
        | {"use_bidirectional_attention": "vision"},
        {
            "backend": "tokenizers",
            "processor_class": "Gemma4Processor",
            "response_schema": {"type": "object"},
        },
    ),
}


@pytest.mark.parametrize("name", FIELDS)
def test_they_change_nothing(name, tmp_path):
    config_fields, tokenizer_fields = FIELDS[name]
    source = checkpoint(tmp_path / "source", name, **config_fields)
    tiny.update_json(source / "tokenizer_config.json", **tokenizer_fields)
    (source / "modeling_phi3.py").write_text("raise SystemExit('code of the checkpoint ran')")
    nntrainer("import", source, "-o", tmp_path / "base")
    actual = loss(tmp_path / "base/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert actual == pytest.approx(reference(name)["loss"], rel=1e-5)


def test_an_export_refers_to_no_code(tmp_path):
    nntrainer("import", checkpoint(tmp_path / "source", auto_map=_REMOTE_CODE), "-o", tmp_path / "base")
    nntrainer("export", tmp_path / "base/model.ini", "-o", tmp_path / "out", "--format", "hf")
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())
