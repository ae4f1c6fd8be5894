"""Tuning: however a batch is cut up, and whatever is saved."""

import os
import pty
import re
import time
from contextlib import suppress

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.cli.progress import Display
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.training.batching.packing import choose_packing
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import assert_near, imported, loss, saved, tuning
from tests.support import at_minimum, needs_native, nntrainer, write_ini
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

SGD = "type = sgd\nlearning_rate = 0.5"


@pytest.fixture
def base(tmp_path):
    return imported(tmp_path, "llama", "--quantize", "BF16")


def test_an_adapter_learns_and_is_saved_alone(base, tmp_path):
    model, chats = (
        tuning(tmp_path, lora_rank=4, lora_targets="q_proj, mlp.*", epochs=20),
        tmp_path / "chats.jsonl",
    )
    untuned = nntrainer("eval", model, "--data", chats, "--json")
    assert untuned.json["loss"] == pytest.approx(loss(base, chats)) and "untuned weights" in untuned.err
    assert nntrainer("train", model, "--json").json["tokens_per_s"] > 0
    assert loss(model, chats) < 0.7 * untuned.json["loss"]
    assert len(saved(tmp_path)) == 2 * 2 * 4 and all(":lora" in name for name in saved(tmp_path))
    assert (tmp_path / "tuned.safetensors.ckpt").stat().st_size < base.with_suffix(
        ".safetensors"
    ).stat().st_size / 4


@pytest.mark.parametrize(("data", "source"), [("chats.jsonl", "base/model.ini"), ("story.txt", "source")])
def test_init_writes_a_model_that_learns(base, data, source, tmp_path):
    tiny.write_chats(tmp_path / "chats.jsonl", tiny.CHATS * 8)
    (tmp_path / "story.txt").write_text("one two three four five " * 60)
    assert not nntrainer("init", tmp_path / data, "--from", tmp_path / source, "-o", tmp_path / "tuned").err
    model = tmp_path / "tuned/model.ini"
    assert "warning" not in nntrainer("train", model, "--epochs", 4).err
    assert loss(model, tmp_path / data) < loss(base, tmp_path / data) - 0.05
    again = nntrainer("init", tmp_path / data, "--from", model, "-o", tmp_path / "again", status=2)
    assert "To build on another tuned model" in again.err


def test_an_adapter_knows_its_base_and_its_tokenizer(base, tmp_path):
    nntrainer("train", model := tuning(tmp_path, lora_rank=2))
    content = (tokenizer := base.with_name("tokenizer.json")).read_text()
    tokenizer.write_text(content.replace('"w5"', '"other"'))
    assert "is not the tokenizer of" in nntrainer("generate", model, "hi", status=2).err
    nntrainer("import", tmp_path / "source", "-o", base.parent, "--quantize", "Q8_0", "--force")
    assert "is not the file that training started from" in nntrainer("generate", model, "hi", status=2).err
    assert "[model] weights" in nntrainer("train", model, "--resume", "--epochs", 2, status=2).err


def test_weights_that_replace_the_base_are_saved_too(base, tmp_path):
    nntrainer("train", tuning(tmp_path), "--save", full := tmp_path / "full.safetensors")
    result = nntrainer(
        "train",
        model := tuning(tmp_path, lora_rank=2, optimizer="type = sgd\nlearning_rate = 0"),
        "--weights",
        full,
        "--json",
    )
    assert loss(model, tmp_path / "chats.jsonl") == pytest.approx(result.json["train"]["loss"])
    assert (
        "was trained too"
        in nntrainer("export", model, "-o", tmp_path / "out", "--format", "peft", status=2).err
    )


@pytest.mark.parametrize("keys", [{"micro_batch": 1}, {"max_length": 80}], ids=str)
def test_the_loss_is_the_mean_over_the_whole_update(base, keys, tmp_path):
    results = []
    for more in ({}, keys):
        model = tuning(tmp_path, optimizer=SGD, lora_rank=2, epochs=3, clip_grad_by_norm=0.1, **more)
        results.append((nntrainer("train", model, "--json").json["train"]["loss"], saved(tmp_path)))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-6)
    assert_near(results[1][1], results[0][1], 1e-5)


@needs_native
@pytest.mark.parametrize(("name", "alpha"), [("llama", 2), ("qwen2", 5)])
def test_joining_an_adapter_to_its_encoded_weight_changes_nothing(name, alpha, tmp_path):
    imported(tmp_path, name, "--quantize", "Q8_0")
    model, results = tuning(tmp_path, optimizer=SGD, lora_rank=2, lora_alpha=alpha, epochs=3), []
    for engine in ("numpy", "native"):
        nntrainer("train", model, "--engine", engine, "--check-memory")
        results.append(saved(tmp_path))
    assert_near(*results, 1e-4)
    assert "AdaptedMatMulGradient" in nntrainer("inspect-memory", model, "--schedule").out


@needs_mpi
def test_ranks_give_the_weights_of_one_process(base, tmp_path):
    model = tuning(tmp_path, optimizer=SGD, lora_rank=2, epochs=2, batch_size=2, clip_grad_by_norm=0.1)
    alone, weights = nntrainer("train", model, "--json").json, saved(tmp_path)
    assert mpiexec((2, "train", model, "--json")).json["train"] == pytest.approx(alone["train"], rel=1e-6)
    assert_near(saved(tmp_path), weights, 1e-5)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_resuming_ends_on_the_same_bits(base, batch_size, tmp_path):
    model = tuning(tmp_path, lora_rank=2, epochs=2, batch_size=batch_size)
    whole, weights = nntrainer("train", model, "--json").json, saved(tmp_path)
    nntrainer("train", model, "--steps", 1)
    assert nntrainer("train", model, "--resume", "--json").json["train"] == whole["train"]
    assert_near(saved(tmp_path), weights, 0)


def test_the_smallest_budget_reads_the_base_from_its_file_and_changes_no_bit(tmp_path):
    imported(tmp_path, "llama3")
    model = tuning(tmp_path, lora_rank=2, epochs=2, max_length=80)
    nntrainer("train", model, "--set", "train_set.valid_split=0.3")
    weights, prompt = saved(tmp_path), ("generate", model, "hi", "--max-tokens", 8, "--json")
    at_minimum("train", model, "--set", "train_set.valid_split=0.3")
    assert_near(saved(tmp_path), weights, 0)
    assert at_minimum(*prompt).json["tokens"] == nntrainer(*prompt).json["tokens"]


def test_a_short_sample_takes_a_short_run():
    workload = Workload(("train",), 1, 1, tokens=2048, token_capacity_count=2)
    packing = choose_packing(workload, [[length] for length in (*range(20, 40), 300, 2047)], 2047, 1)
    assert [packing.pack_bins([length])[0].capacity for length in (20, 39, 300, 2047)] == [40, 40, 304, 2048]
    packing = choose_packing(workload, [[30] * 16], 30, 16)
    assert sum(each.capacity for each in packing.pack_bins([30] * 16)) <= 1.05 * 30 * 16


def test_a_model_from_scratch_on_plain_text(tmp_path):
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "story.txt").write_text("one two three four five " * 40)
    model = write_ini(
        tmp_path,
        """
        [Model]
        tokenizer = .
        max_length = 32
        epochs = 6
        [Optimizer]
        type = adam
        learning_rate = 0.01
        [train_set]
        type = text
        path = story.txt
        valid_split = 0.1
        [embed]
        type = token_embedding
        input_shape = 1:1:1
        vocabulary = 4300
        unit = 32
        [blocks]
        type = repeat
        times = 2
        through = sum
        [q]
        type = linear
        unit = 32
        [mix]
        type = causal_attention
        input_layers = q, blocks, blocks
        num_heads = 2
        rope_theta = 100
        window = cycle(4, 0)
        [hidden]
        type = linear
        unit = 32
        activation = gelu
        [sum]
        type = addition
        input_layers = blocks, hidden
        [norm]
        type = rms_normalization
        [head]
        type = next_token
        vocabulary = 4300
        shared_from = embed
        """,
    )
    assert np.isfinite(nntrainer("train", model, "--smoke", "--json").json["train"]["loss"])
    api = Model.load(model)
    assert api.train().valid.loss == pytest.approx(api.evaluate().loss) and api.evaluate().perplexity < 1.5
    assert api.generate("one two thr", raw=True, max_tokens=10).text == "ee four fi"
    with pytest.raises(InputError, match="takes no arrays"):
        api.infer(np.zeros((1, 1, 1, 1)))
    assert (
        "use generate"
        in nntrainer("infer", model, tmp_path / "story.txt", "--weights", _save(api, tmp_path), status=2).err
    )
    report = nntrainer("inspect-memory", model, "--json").json
    assert report["arena_bytes"] > 0
    assert f"training, {report['tokens']} tokens at a time" in nntrainer("inspect-memory", model).out


def _save(model, directory):
    model.save(path := directory / "weights.safetensors")
    return path


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora_targets=query", "'query' matches no projection"),
        ("model.layers.through=nothing", "no section after this one has that name"),
        ("model.layers.times=5000", "at most 20000 layers"),
        ("self_attn.num_heads=3", "must make so many heads"),
        ("self_attn.window=cycle(1, x)", "[model.layers.1.self_attn] window = x"),
        ("tokens.input_shape=1:1:4", "one row for a token"),
        ("train_set.type=csv", "a language model reads 'type = text'"),
        ("train_set.scale=2", "has no meaning for text"),
    ],
)
def test_mistakes(base, override, message, tmp_path):
    assert message in nntrainer("check", tuning(tmp_path, lora_rank=2), "--set", override, status=2).err


def test_the_bar_has_the_speed_and_the_time_left_in_80_columns(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        display = Display()
        display.pass_started("train", 10, 10, 1000)
        display.speed_known(123.4)
        time.sleep(0.11)  # the bar is redrawn at most ten times a second
        display.batch_done(lambda: Metrics(0.123456, 4))
        display.close()
    shown = ""
    with suppress(OSError):  # a terminal hands its text over in pieces, and then reports that it is closed
        while piece := os.read(ours, 1 << 16):
            shown += piece.decode(errors="replace")
    os.close(ours)
    assert re.search(r"<\d+:\d\d[:\d]*, loss 0.123456, 123 tokens/s\]", shown)
