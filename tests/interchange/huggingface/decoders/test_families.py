"""Each family against the numbers of Transformers and PEFT, as references.json records them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntrainer_cli.interchange.huggingface.family import families
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import (
    checkpoint,
    imported,
    loss,
    reference,
    shapes,
    tuning,
)
from tests.support import ENGINES, nntrainer

EACH = pytest.mark.parametrize("name", tiny.CONFIGS)
EACH_ON_EACH_ENGINE = pytest.mark.parametrize(
    ("name", "engine"),
    [
        pytest.param(name, *engine.values, marks=engine.marks)
        for name in tiny.CONFIGS
        for engine in (pytest.param(each) if isinstance(each, str) else each for each in ENGINES)
        if name not in tiny.VARIANTS or engine.values == ("native",)
    ],
)
#: One update then takes the gradient, times this, off the weights. It is large, so that the difference is exact.
RATE = 1024
DESCENT = f"type = sgd\nlearning_rate = {RATE}"


def assert_gradients(trained, expected):
    assert trained.keys() == expected.keys()
    for tensor, (shape, norm, along) in expected.items():
        gradient = (tiny.values(tensor, shape) - trained[tensor]) / RATE
        # A key's bias moves all scores of a query alike, so its gradient may be rounding alone.
        assert tiny.summary(tensor, gradient) == pytest.approx([norm, along], abs=1e-4 * norm + 1e-7), tensor


def test_every_family_has_a_reference():
    assert {config["model_type"] for config in tiny.CONFIGS.values()} == set(families())


@EACH_ON_EACH_ENGINE
def test_loss_and_greedy_tokens(name, engine, tmp_path):
    model, expected = imported(tmp_path, name), reference(name)
    result = nntrainer("eval", model, "--data", tmp_path / "chats.jsonl", "--engine", engine, "--json").json
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert (result["tokens"], result["perplexity"]) == (
        expected["tokens"],
        pytest.approx(np.exp(result["loss"])),
    )
    written = nntrainer(
        "generate", model, tiny.PROMPT, "--raw", "--max-tokens", 24, "--engine", engine, "--json"
    )
    assert (written.json["tokens"], written.err) == (expected["greedy"], "")
    assert model.read_text().count("type = causal_attention") == 1, "the block is written once"


@EACH_ON_EACH_ENGINE
def test_an_adapter_gets_the_gradients_of_peft(name, engine, tmp_path):
    base, expected = imported(tmp_path, name), reference(name)
    nntrainer(
        "import",
        tiny.write_adapter(tmp_path / "peft", shapes(name, "adapter")),
        base,
        "-o",
        tmp_path / "lora",
    )
    model, start = tuning(tmp_path, "lora/model.ini", DESCENT), tmp_path / "lora/model.safetensors"
    result = nntrainer("train", model, "--weights", start, "--engine", engine, "--json")
    assert (result.json["train"]["loss"], result.err.count("warning")) == (
        pytest.approx(expected["adapted_loss"], rel=1e-5),
        0,
    )
    nntrainer("export", model, "-o", tmp_path / "out", "--format", "peft")
    assert_gradients(load_file(tmp_path / "out/adapter_model.safetensors"), expected["adapter"])


@EACH
def test_full_tuning_gets_the_gradients_of_transformers(name, tmp_path):
    imported(tmp_path, name)
    nntrainer("train", model := tuning(tmp_path, optimizer=DESCENT))
    nntrainer("export", model, "-o", tmp_path / "out", "--format", "hf")
    trained = load_file(tmp_path / "out/model.safetensors")
    for tensor, expected in tiny.get_buffers(tiny.CONFIGS[name]).items():
        np.testing.assert_array_equal(trained.pop(tensor), expected)
    assert_gradients(trained, reference(name)["weights"])


def test_shards_and_names_without_their_first_part(tmp_path):
    tensors = load_file(checkpoint(directory := tmp_path / "source", "gpt2") / "model.safetensors")
    (directory / "model.safetensors").unlink()
    tensors = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    tensors["h.0.attn.bias"] = np.ones((1, 1, 4, 4), bool)
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    nntrainer("import", directory, "-o", tmp_path / "base")
    found = loss(tmp_path / "base/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert found == pytest.approx(reference("gpt2")["loss"], rel=1e-5)


@pytest.mark.parametrize(("storage", "tolerance"), [("BF16", 1e-3), ("Q8_0", 3e-3), ("Q4_K", 3e-2)])
def test_quantising_on_import(storage, tolerance, tmp_path):
    model = imported(tmp_path, "llama", "--quantize", storage)
    assert f"model_tensor_type = {storage.replace('Q4_K', 'Q5_0')}-FP32" in model.read_text()
    assert loss(model, tmp_path / "chats.jsonl") == pytest.approx(reference("llama")["loss"], rel=tolerance)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type = 'mamba': this architecture is not supported"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "expected LlamaForCausalLM"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5: not supported"),
        ("llama", {"is_causal": False}, "is_causal = False: not supported"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ("llama", {"hidden_size": "64"}, "expected a value of type int"),
        ("llama", {"num_hidden_layers": 10**9}, "at most 20000 layers"),
        ("llama", {"num_hidden_layers": 1}, "has no place for model.layers.1."),
        ("llama", {"intermediate_size": 64}, "has shape (96, 64), and its config says (64, 64)"),
        ("llama", {"tie_word_embeddings": False}, "has no tensor 'lm_head.weight'"),
        ("gemma3", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping = 30.0: not supported"),
        ("gemma4", {"enable_moe_block": True}, "the field 'moe_intermediate_size' is missing"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers = 3"),
        ("gemma4", {"per_layer_config": {"1": {"hidden_size": 8}}}, "hidden_size = 8: not supported"),
        ("phi3", {"partial_rotary_factor": 0.5}, "expected 4 values"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = True"),
    ],
)
def test_what_would_be_ignored_is_rejected_by_name(name, changes, message, tmp_path):
    source = checkpoint(tmp_path / "source", name, **changes)
    assert message in nntrainer("import", source, "-o", tmp_path / "base", status=2).err
    assert not (tmp_path / "base").exists()


def test_an_import_replaces_neither_its_source_nor_an_earlier_one(tmp_path):
    imported(tmp_path)
    assert "pass --force" in nntrainer("import", tmp_path / "source", "-o", tmp_path / "base", status=2).err
    assert (
        "is an input"
        in nntrainer("import", tmp_path / "source", "-o", tmp_path / "source", "--force", status=2).err
    )
