"""Scaled rotary positions, and shared keys, through packing, checkpoints, budgets and the KV cache."""

import pytest

from nntrainer_cli.compiler.model import compile_model
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.jobs.generation.request import Prompt, Request
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.sampling import Sampling
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.training.batching.generation import create_generation_workload
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import (
    assert_near,
    checkpoint,
    imported,
    loss,
    saved,
    tuning,
)
from tests.jobs.generation.test_generator import create_generator, generate_without_cache
from tests.oracles import call_peer
from tests.support import at_minimum, nntrainer


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """A text of more than 32 tokens takes its long factors."""
    return imported(tmp_path_factory.mktemp("phi3"), "phi3")


def test_short_and_long_requests_share_no_cached_prefix(phi3):
    generator = create_generator(phi3, 3)
    lengths = 40, 20, 30, 32, 33, 25, 45
    requests = [
        Request(Prompt(list(range(100, 100 + n))), 6, Sampling(temperature=0), seed=0) for n in lengths
    ]
    expected = [generate_without_cache(generator, request) for request in requests]
    assert [result.tokens for result in generator.generate_all(requests)] == expected


def test_long_factors_start_after_the_short_length(phi3, tmp_path):
    """A text of 32 tokens and one of 33, with their end tokens, are packed together."""

    def evaluate(lengths, short_length):
        (data := tmp_path / "texts.jsonl").write_text(
            "".join(f'{{"text": "{"x" * (n - 1)}"}}\n' for n in lengths)
        )
        options = "--set", f"self_attn.rope_short_length={short_length}"
        result = nntrainer("eval", phi3, "--data", data, "--json", *options).json
        return result["loss"] * result["tokens"]

    assert evaluate([32, 33], 32) == pytest.approx(evaluate([32], 100) + evaluate([33], 1), rel=1e-6)


def test_a_checkpoint_leaves_out_the_frequencies_and_resumes(phi3, tmp_path):
    tiny.write_chats(tmp_path / "chats.jsonl")
    nntrainer("train", model := tuning(tmp_path, phi3, lora_rank=2, epochs=2))
    expected = saved(tmp_path)
    nntrainer("train", model, "--steps", 1)
    assert not any(b":frequencies" in path.read_bytes() for path in tmp_path.glob("tuned*"))
    nntrainer("train", model, "--resume")
    assert_near(saved(tmp_path), expected, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "gemma4"])
def test_the_smallest_budget_changes_no_bit(name, tmp_path):
    imported(tmp_path, name)
    nntrainer("train", model := tuning(tmp_path, lora_rank=2, epochs=2, max_length=80))
    expected, command = saved(tmp_path), ("generate", model, "hi", "--max-tokens", 24, "--json")
    at_minimum("train", model)
    assert_near(saved(tmp_path), expected, 0)
    assert at_minimum(*command).json["tokens"] == nntrainer(*command).json["tokens"]


def test_layers_that_share_keys_share_their_cache(tmp_path):
    model = compile_model(read_model_file(imported(tmp_path, "gemma4")))
    plan = make_plan(
        model, create_generation_workload(model), Options(threads=1).target(model), MemoryOptions()
    )
    owners = {name.partition(":")[0] for name in plan.compile_options.parameters.caches}
    assert owners == {"model.layers.0.self_attn", "model.layers.1.self_attn"}


@pytest.mark.peers
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False},
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "attention_factor": 1.5},
        {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3] * 8, "factor": 4.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
    ],
    ids=str,
)
def test_scaling_matches_transformers(rope, tmp_path):
    nntrainer("import", source := checkpoint(tmp_path / "source", rope_scaling=rope), "-o", tmp_path / "base")
    actual = loss(tmp_path / "base/model.ini", tiny.write_chats(tmp_path / "chats.jsonl"))
    assert actual == pytest.approx(call_peer("language_references:compute_loss", source), rel=1e-6)
