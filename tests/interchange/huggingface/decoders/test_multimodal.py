"""The text model of a multimodal checkpoint."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, loss, reference, shapes
from tests.oracles import call_peer
from tests.support import nntrainer

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
#: By the name of a tiny text model: the fields of a multimodal model around it.
WRAPPERS = {
    "gemma4": {"model_type": "gemma4", "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8}},
    "ministral3": {
        "model_type": "mistral3",
        "vision_config": _VISION | {"model_type": "pixtral"},
        "image_token_index": 10,
        "tie_word_embeddings": False,
    },
}


def write_multimodal(directory, name, prefixes):
    """`prefixes` replace "model." and "lm_head." in the names of the text model's tensors."""
    tensors = load_file(checkpoint(directory, name) / "model.safetensors")
    if name == "gemma4":  # as published, with the unused projection of a layer that shares its keys
        tensors["model.layers.3.self_attn.k_proj.weight"] = tensors["model.layers.1.self_attn.k_proj.weight"]
    nested = {"model.vision_tower.unused.weight": np.ones(2, np.float32)}
    for tensor, values in tensors.items():
        module, _, rest = tensor.partition(".")
        nested[prefixes[module == "lm_head"] + rest] = values
    save_file(nested, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(WRAPPERS[name] | {"text_config": tiny.CONFIGS[name]}))
    return directory


@pytest.fixture(
    params=[
        ("gemma4", ("model.language_model.", "lm_head.")),
        ("ministral3", ("language_model.model.", "language_model.lm_head.")),
    ],
    ids=lambda param: param[0],
)
def name(request, tmp_path):
    """Imports the model and an adapter with flat names, and exports the adapter to `exported`."""
    name, prefixes = request.param
    nntrainer("import", write_multimodal(tmp_path / "source", name, prefixes), "-o", tmp_path / "base")
    adapter = tiny.write_adapter(tmp_path / "peft", shapes(name, "adapter"))
    nntrainer("import", adapter, tmp_path / "base/model.ini", "-o", tmp_path / "lora")
    nntrainer("export", tmp_path / "lora/model.ini", "-o", tmp_path / "exported", "--format", "peft")
    return name


def test_an_adapter_has_the_nested_names_and_imports_again(name, tmp_path):
    tensors = load_file(path := tmp_path / "exported/adapter_model.safetensors")
    assert all(tensor.startswith("base_model.model.model.language_model.") for tensor in tensors)
    vision = {"base_model.model.model.vision_tower.q_proj.lora_A.weight": np.ones((2, 2), np.float32)}
    save_file(tensors | vision, path)
    nntrainer("import", tmp_path / "exported", tmp_path / "base/model.ini", "-o", tmp_path / "again")
    actual = loss(tmp_path / "again/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert actual == pytest.approx(reference(name)["adapted_loss"], rel=1e-5)


@pytest.mark.peers
def test_peft_loads_the_adapter_and_transformers_the_merged_text_model(name, tmp_path):
    nntrainer("export", tmp_path / "lora/model.ini", "-o", tmp_path / "merged", "--format", "hf")
    directories = (tmp_path / directory for directory in ("source", "exported", "merged", "resaved"))
    losses = call_peer("language_references:load_exports", *directories)
    assert losses == pytest.approx([reference(name)["adapted_loss"]] * 2, rel=1e-5)


def test_a_quantized_multimodal_checkpoint_is_rejected_by_name(tmp_path):
    source = write_multimodal(tmp_path / "source", "ministral3", ("model.language_model.", "lm_head."))
    tiny.update_json(source / "config.json", quantization_config={"quant_method": "fp8"})
    assert "quantization_config = " in nntrainer("import", source, "-o", tmp_path / "base", status=2).err
