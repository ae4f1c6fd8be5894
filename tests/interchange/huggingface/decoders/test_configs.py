"""Fields of a language model's config.json, generation_config.json and adapter_config.json."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.sampling import Sampling
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint, imported, reference, shapes, tuning
from tests.oracles import call_peer
from tests.support import nntrainer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OWN_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"


def generate_tokens(source, output_directory):
    nntrainer("import", source, "-o", output_directory)
    options = "--raw", "--max-tokens", 24, "--json"
    return nntrainer("generate", output_directory / "model.ini", tiny.PROMPT, *options).json["tokens"]


def write_tied_checkpoint(directory, head):
    """`head` is `equal` to the embedding, `different` from it, or stored `alone`."""
    path = checkpoint(directory) / "model.safetensors"
    tensors = load_file(path)
    tensors[HEAD] = tensors.pop(EMBEDDING) if head == "alone" else tensors[EMBEDDING].copy()
    if head == "different":
        tensors[HEAD][-1] = 9 * tensors[HEAD][reference("llama")["greedy"][0]]
    save_file(tensors, path)
    return directory


@pytest.mark.parametrize("head", ["equal", "alone"])
def test_a_stored_head_stays_tied(head, tmp_path):
    source = write_tied_checkpoint(tmp_path / "source", head)
    assert generate_tokens(source, tmp_path / "base") == reference("llama")["greedy"]
    assert "shared_from" in (tmp_path / "base/model.ini").read_text()


def test_a_head_that_differs_is_untied(tmp_path):
    source = write_tied_checkpoint(tmp_path / "source", "different")
    assert generate_tokens(source, tmp_path / "base")[0] == tiny.VOCABULARY - 1
    nntrainer("export", tmp_path / "base/model.ini", "-o", tmp_path / "out", "--format", "hf")
    expected = load_file(source / "model.safetensors")[HEAD]
    np.testing.assert_array_equal(load_file(tmp_path / "out/model.safetensors")[HEAD], expected)


def assert_generates_as_transformers(source, output_directory):
    actual = generate_tokens(source, output_directory)
    prompt_ids = Tokenizer(output_directory, tiny.VOCABULARY).encode(tiny.PROMPT, True)
    assert actual == call_peer("configs:generate_greedily", source, prompt_ids, 24)


@pytest.mark.peers
@pytest.mark.parametrize("head", ["different", "alone"])
def test_a_stored_head_matches_transformers(head, tmp_path):
    assert_generates_as_transformers(write_tied_checkpoint(tmp_path / "source", head), tmp_path / "base")


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "changes", "generation_config"),
    [
        ("llama3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}),
        (
            "llama",
            {"rope_scaling": {"type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}},
            {},
        ),
        ("gemma3", {}, {"no_repeat_ngram_size": 1}),
        ("gemma3", {}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.01, "typical_p": 0.5}),
    ],
)
def test_greedy_tokens_match_transformers(name, changes, generation_config, tmp_path):
    source = checkpoint(tmp_path / "source", name, **changes)
    (source / "generation_config.json").write_text(json.dumps(generation_config))
    assert_generates_as_transformers(source, tmp_path / "base")


@pytest.mark.parametrize(
    ("recommended", "provided", "top_k"),
    [
        ({"do_sample": True}, {}, 50),
        ({}, {"temperature": 0.7}, 50),
        ({"do_sample": True, "top_k": 0}, {}, 0),
        ({"do_sample": True}, {"top_k": 0}, 0),
    ],
)
def test_sampling_has_the_default_top_k_of_transformers(recommended, provided, top_k):
    assert Sampling.of(recommended, provided).top_k == top_k


@pytest.mark.parametrize(
    ("recommended", "expected"),
    [
        ({"min_p": 0.6}, {1, 3}),
        ({"suppress_tokens": [1, 9]}, {0, 2, 3}),
        ({"no_repeat_ngram_size": 2}, {0, 2, 3}),
    ],
)
def test_sampling_excludes_tokens(recommended, expected):
    sampling = Sampling.of({"do_sample": True, **recommended}, {})
    assert {
        sampling.choose(np.log([0.1, 0.4, 0.2, 0.3]), [2, 1, 2], 0, draw) for draw in range(99)
    } == expected


@pytest.mark.parametrize("recommended", [{"num_beams": 4}, {"forced_eos_token_id": 0}, {"typical_p": 0.5}])
def test_unsupported_generation_fields_are_rejected_by_name(recommended):
    with pytest.raises(InputError, match=f"{next(iter(recommended))} = .* in generation_config.json"):
        Sampling.of({"do_sample": True, **recommended}, {})


@pytest.mark.parametrize("writer", ["test", pytest.param("transformers", marks=pytest.mark.peers)])
def test_an_adapter_brings_its_tokenizer_template_and_end_token(writer, tmp_path):
    base = imported(tmp_path)
    adapter = tiny.write_adapter(tmp_path / "peft", shapes("llama", "adapter"))
    settings = {"eos_token": "<|start|>", "chat_template": OWN_TEMPLATE}
    if writer == "transformers":
        call_peer("configs:resave_tokenizer", tmp_path / "source", adapter, **settings)
    else:
        tiny.write_tokenizer(adapter)
        (adapter / "tokenizer_config.json").write_text(
            json.dumps({"eos_token": "<|start|>", "pad_token": "<new>"})
        )
        (adapter / "chat_template.jinja").write_text(OWN_TEMPLATE)
    nntrainer("import", adapter, base, "-o", tmp_path / "lora")

    tokenizer = Tokenizer(tmp_path / "lora", tiny.VOCABULARY)
    assert tokenizer.stop_tokens[0] == 1
    result = nntrainer("generate", tmp_path / "lora/model.ini", "Hi", "--max-tokens", 1, "--json").json
    assert result["prompt_tokens"] == len(tokenizer.encode("[user]Hi<|start|>", False))
    nntrainer("export", tmp_path / "lora/model.ini", "-o", tmp_path / "merged", "--format", "hf")
    assert Tokenizer(tmp_path / "merged", tiny.VOCABULARY).template == OWN_TEMPLATE
    (tmp_path / "chats.jsonl").write_text(json.dumps({"text": tiny.PROMPT}))
    nntrainer("train", tuning(tmp_path, "lora/model.ini"), "--weights", tmp_path / "lora/model.safetensors")


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"exclude_modules": ["mlp.up_proj"]}, "exclude_modules"),
        (
            {
                "target_modules": [f"{name}_proj" for name in (*"qkvo", "gate", "up", "down")],
                "layers_to_transform": 1,
            },
            "layers_to_transform",
        ),
    ],
)
def test_tensors_that_peft_would_ignore_are_rejected(settings, field, tmp_path):
    adapter = tiny.write_adapter(tmp_path / "peft", shapes("llama", "adapter"), **settings)
    assert (
        f"{field} = "
        in nntrainer("import", adapter, imported(tmp_path), "-o", tmp_path / "lora", status=2).err
    )
