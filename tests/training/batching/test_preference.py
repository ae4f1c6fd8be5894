"""DPO: its reference, and results that do not depend on how an update is divided."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from tests.interchange.huggingface.decoders.support import adapted, assert_near, saved, tuning
from tests.oracles import call_peer
from tests.support import get_stated_minimum, measured, nntrainer
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

SGD = "type = sgd\nlearning_rate = 1"
#: At a `max_length` of 64, two pairs fit a micro-batch, and the others are longer on either side.
TEXTS = [
    ("a", "on", "off"),
    ("Hi", "the one that is much longer than the other", "no"),
    ("Go", "yes", "a rambling answer that never ends at all"),
    ("b", "1", "22"),
    ("Say it", "the sun is on the way", "the sun is off the way"),
]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
ADAPTER = "lora/model.safetensors"


def write_pairs(directory, records=PAIRS):
    (directory / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return adapted(tmp_path_factory.mktemp("preference"), "llama", target_modules="all-linear").parent.parent


@pytest.fixture
def directory(source_directory, tmp_path):
    for name in ("base", "lora"):
        (tmp_path / name).symlink_to(source_directory / name)
    write_pairs(tmp_path)
    return tmp_path


def write_model(directory, optimizer=SGD, **keys):
    keys = {"objective": "dpo", "lora_rank": 2, "lora_alpha": 3, "batch_size": 5, "max_length": 64} | keys
    return tuning(directory, optimizer=optimizer, **{key: value for key, value in keys.items() if value})


def run_update(directory, *options, **keys):
    """Return the loss and the gradients of one update from the random adapter."""
    result = nntrainer(
        "train", write_model(directory, **keys), "--weights", directory / ADAPTER, "--json", *options
    )
    initial, updated = load_file(directory / ADAPTER), saved(directory)
    return result.json["train"]["loss"], {name: initial[name] - updated[name] for name in initial}


def evaluate_pairs(model, *options):
    return nntrainer("eval", model, "--data", model.with_name("chats.jsonl"), "--json", *options).json


def create_chat_record(prompt, *answers):
    messages = [[{"role": "assistant", "content": answer}] for answer in answers]
    return {"prompt": [{"role": "user", "content": prompt}], "chosen": messages[0], "rejected": messages[1]}


CHAT_PAIRS = [create_chat_record(*texts) for texts in TEXTS]
PEER_RECORDS = {
    "messages": CHAT_PAIRS,
    "implicit messages": [
        {key: pair["prompt"] + pair[key] for key in ("chosen", "rejected")} for pair in CHAT_PAIRS
    ],
    "texts": PAIRS,
    "implicit texts": [
        {"chosen": f"{p}: {c}", "rejected": f"{p}: {r}"} for p, c, r in [*TEXTS[1:], ("x", "a", "a b")]
    ],
}


@pytest.mark.peers
@pytest.mark.parametrize(("name", "max_length"), [*((name, 64) for name in PEER_RECORDS), ("messages", 32)])
def test_loss_and_gradients_are_those_of_trl(source_directory, directory, name, max_length):
    records, paths = PEER_RECORDS[name], (source_directory / "source", source_directory / "peft")
    expected_loss, accuracy, expected = call_peer(
        "preferences:compute_dpo_step", *paths, records, 0.05, max_length
    )
    write_pairs(directory, records)
    options = "--set", f"train_set.apply_template={name != 'texts'}"
    loss, gradients = run_update(directory, *options, beta=0.05, max_length=max_length)
    result = evaluate_pairs(directory / "tuned.ini", "--weights", directory / ADAPTER, *options)
    assert [loss, result["loss"], result["reward_accuracy"]] == pytest.approx(
        [expected_loss] * 2 + [accuracy], rel=1e-5
    )
    actual = {
        f"base_model.model.{key[:-6]}.lora_{key[-1]}.weight": gradient.T if key[-1] == "B" else gradient
        for key, gradient in gradients.items()
    }
    assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize("keys", [{"max_length": 128}, {"micro_batch": 1}])
def test_micro_batches_and_engines_give_the_same_update(directory, engine, keys):
    expected_loss, expected = run_update(directory, "--check-memory")
    loss, gradients = run_update(directory, "--engine", engine, **keys)
    assert loss == pytest.approx(expected_loss, rel=1e-5) and abs(loss - math.log(2)) > 0.01
    assert_near(gradients, expected, 1e-4)


@pytest.mark.slow
@needs_mpi
def test_ranks_give_the_weights_of_one_process(directory):
    model = write_model(directory, epochs=2, batch_size=4, clip_grad_by_norm=0.1)
    alone, weights = nntrainer("train", model, "--json").json, saved(directory)
    assert mpiexec((2, "train", model, "--json")).json["train"] == pytest.approx(alone["train"], rel=1e-5)
    assert_near(saved(directory), weights, 1e-4)


@pytest.mark.parametrize("lora_rank", [2, None])
def test_training_learns_and_resumes_to_the_same_bits(directory, lora_rank):
    keys = {
        "lora_rank": lora_rank,
        "lora_alpha": None,
        "batch_size": 2,
        "epochs": 3,
        "monitor": "reward_accuracy",
    }
    model = write_model(directory, "type = adamw\nlearning_rate = 0.003", **keys)
    model.write_text(model.read_text() + "[valid_set]\ntype = text\npath = chats.jsonl\n")
    untrained = evaluate_pairs(model)
    assert (untrained["loss"], untrained["reward_accuracy"]) == (pytest.approx(math.log(2), abs=1e-12), 0)
    whole, weights = nntrainer("train", model, "--json").json, saved(directory)
    assert whole["valid"]["reward_accuracy"] == 1 and evaluate_pairs(model)["loss"] == whole["valid"]["loss"]
    nntrainer("train", model, "--steps", 4)
    assert nntrainer("train", model, "--resume", "--json").json["train"] == whole["train"]
    assert_near(saved(directory), weights, 0)
    assert (
        "beta: was not given" in nntrainer("train", model, "--resume", "--set", "model.beta=1", status=2).err
    )


def test_reference_weights_are_the_reference_and_the_start(directory):
    model = write_model(directory, "type = sgd\nlearning_rate = 1e-9", reference_weights=ADAPTER)
    assert evaluate_pairs(model, "--weights", directory / ADAPTER)["reward_margin"] == 0
    assert nntrainer("train", model, "--json").json["train"]["loss"] == pytest.approx(math.log(2), rel=1e-4)
    assert_near(saved(directory), load_file(directory / ADAPTER), 1e-6)
    assert (
        "is an input of this command"
        in nntrainer("train", model, "--save", directory / ADAPTER, status=2).err
    )


def test_a_model_keeps_its_weights_when_it_evaluates_pairs_in_memory(directory):
    model = Model.load(write_model(directory, clip_grad_by_norm=0.1, save_path="unused.safetensors"))
    model.train(PAIRS)
    weights = model.get_weights()
    assert model.evaluate(CHAT_PAIRS).reward_accuracy == 1
    assert all(np.array_equal(value, weights[name]) for name, value in model.get_weights().items())


def test_a_smoke_test_and_data_without_pairs(directory):
    model = write_model(directory)
    assert nntrainer("train", model, "--smoke", "--json").json["train"]["loss"] < math.log(2)
    write_pairs(directory, [{"prompt": "a", "completion": "b"}])
    assert "line 1: expected 'chosen' and 'rejected'" in nntrainer("train", model, status=2).err


@pytest.mark.slow
def test_a_run_fits_the_minimum_budget_of_plain_tuning(directory):
    model = write_model(directory, batch_size=2)
    model.write_text(model.read_text() + "valid_split = 0.3\n")
    minimum = get_stated_minimum("train", model, "--set", "model.objective=sft")
    nntrainer("train", model)
    weights = saved(directory)
    assert measured("train", model, "--memory-budget", minimum)[1] <= minimum
    assert_near(saved(directory), weights, 0)
