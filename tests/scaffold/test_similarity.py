"""`init --task similarity`, and what becomes of its models."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from tests.interchange.huggingface.encoders.support import imported
from tests.oracles import call_peer
from tests.scaffold.pairs import WORDS_OF_SCRATCH, draw_matches, draw_pairs, write_table
from tests.support import at_minimum, nntrainer
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

TEXTS = ["the food was very good", "Bad service", "not [SEP] slow " * 20]


def initialize(directory, is_scored, encoder="bert, mean", *options):
    if is_scored:
        table = write_table(
            directory / "t.csv", "a,b,score", [(a, b, 10 * n - 5) for a, b, n in draw_pairs(60, length=4)]
        )
    else:
        table = write_table(directory / "t.csv", "query,answer", draw_matches(60))
    source = ("--from", imported(directory, encoder)) if encoder else ()
    nntrainer(
        "init",
        table,
        "--task",
        "similarity",
        *source,
        "-o",
        directory / "out",
        "--set=model.epochs=2",
        *options,
    )
    return directory / "out/model.ini"


def embed(model, *options):
    output = model.with_name("embeddings.npy")
    nntrainer("infer", model, *(f"--text={text}" for text in TEXTS), "-o", output, *options)
    return np.load(output).reshape(len(TEXTS), -1)


@pytest.mark.parametrize(("is_scored", "metric"), [(True, "spearman"), (False, "mrr")])
def test_tuning_improves_on_the_untuned_model(tmp_path, is_scored, metric):
    model = initialize(tmp_path, is_scored, "bert, mean", "--set=model.epochs=8", "--set=model.lora_alpha=32")
    result = nntrainer("train", model, "--json", "--plot", tmp_path / "plot.svg").json
    untuned = result["history"][0]
    assert (untuned["epoch"], untuned["steps"], "train" in untuned) == (0, 0, False)
    assert result["history"][-1]["train"]["loss"] < result["history"][1]["train"]["loss"]
    assert result["best_valid"][metric] >= untuned["valid"][metric]
    assert nntrainer("eval", model, "--json").json[metric] == pytest.approx(result["best_valid"][metric])
    u, v, _ = embed(model, "--embeddings")
    assert u @ u == pytest.approx(1, abs=1e-5)
    records = Model.load(model, embeddings=True).predict(TEXTS[:2])
    np.testing.assert_allclose([each["outputs"] for each in records], [u, v], atol=1e-6)
    (record,) = nntrainer("infer", model, "--pair", *TEXTS[:2], "--json").json["predictions"]
    assert record["similarity"] == pytest.approx(u @ v, abs=1e-5)
    assert Model.load(model).predict([TEXTS[:2]])[0]["similarity"] == pytest.approx(u @ v, abs=1e-5)


def test_the_untuned_model_is_kept_if_training_harms_it(tmp_path):
    model = initialize(tmp_path, True, "bert, mean", "--set=learningratescheduler.max_learning_rate=30")
    assert nntrainer("train", model, "--json").json["best_epoch"] == 0
    np.testing.assert_allclose(embed(model, "--embeddings"), embed(tmp_path / "base/model.ini"), atol=1e-6)


def test_a_model_from_scratch_finds_the_matches(tmp_path):
    table = write_table(
        tmp_path / "t.csv",
        "id,query,answer",
        [(n, *pair) for n, pair in enumerate(draw_matches(200, WORDS_OF_SCRATCH))],
    )
    nntrainer("init", table, "--task", "similarity", "-o", tmp_path / "out", "--set=model.epochs=2")
    nntrainer("train", model := tmp_path / "out/model.ini")
    assert nntrainer("eval", model, "--json").json["recall_at_1"] > 0.6
    assert "no config.json" in nntrainer("export", model, "--format=hf", "-o", tmp_path / "st", status=2).err
    nntrainer("export", model, "-o", tmp_path / "model.onnx")


@pytest.mark.parametrize("is_scored", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, is_scored):
    model, weights = initialize(tmp_path, is_scored), tmp_path / "out/last.safetensors"
    unbroken, expected = nntrainer("train", model, "--json").json, load_file(weights)
    nntrainer("train", model, "--steps", 1)
    resumed = nntrainer("train", model, "--resume", "--json").json
    np.testing.assert_equal(load_file(weights), expected)
    assert [each["valid"] for each in resumed["history"]] == [each["valid"] for each in unbroken["history"]]


@pytest.mark.slow
@pytest.mark.parametrize("is_scored", [True, False])
def test_the_minimum_budget_changes_no_number(tmp_path, is_scored):
    model, weights = initialize(tmp_path, is_scored), tmp_path / "out/last.safetensors"
    nntrainer("train", model, "--threads", 1)
    expected = load_file(weights)
    at_minimum("train", model, "--threads", 1)
    np.testing.assert_equal(load_file(weights), expected)
    at_minimum("eval", model, "--threads", 1)


@needs_mpi
@pytest.mark.slow
@pytest.mark.parametrize(("is_scored", "metric", "batch_size"), [(True, "spearman", 7), (False, "mrr", 25)])
def test_ranks_match_one_process(tmp_path, is_scored, metric, batch_size):
    """With 51 matching pairs, the shards differ in size, and one rank has no sample of the last batch."""
    model = initialize(tmp_path, is_scored, "bert, mean", f"--set=model.batch_size={batch_size}")
    command = "train", model, "--json", "--threads", 1, "--save"
    alone = nntrainer(*command, tmp_path / "alone.safetensors").json
    shared = mpiexec((2, *command, tmp_path / "shared.safetensors")).json
    assert shared["train"] == pytest.approx(alone["train"], rel=1e-4)
    assert shared["valid"][metric] == pytest.approx(alone["valid"][metric], rel=1e-4)
    actual, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("shared", "alone"))
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("is_scored", "metric"), [(True, "spearman"), (False, "mrr")])
def test_tune_ends_no_lower_than_the_untuned_model(tmp_path, is_scored, metric):
    model = initialize(tmp_path, is_scored, "bert, mean", "--set=learningratescheduler.max_learning_rate=30")
    untuned = nntrainer("train", model, "--json").json["history"][0]["valid"][metric]
    nntrainer("tune", model, "-o", tmp_path / "tuned", "--trials", 2, "--threads", 1)
    assert nntrainer("eval", tmp_path / "tuned/model.ini", "--json").json[metric] >= untuned - 1e-6


def test_micro_batches_are_refused_for_in_batch_negatives(tmp_path):
    outcome = nntrainer("train", initialize(tmp_path, False), "--set=model.micro_batch=4", status=2)
    assert "the search for negatives in [similarity] computes over the whole batch" in outcome.err


@pytest.mark.parametrize(
    ("header", "extra", "message"),
    [
        ("a,b,label", lambda n: ["yes" if n % 2 else "unsure"], "needs scores that are numbers"),
        ("a,b,x,y", lambda n: [n / 7, n / 3], "cannot tell which column has the scores"),
        ("a,b,c", lambda n: [f"a third text {n}"], "needs two columns of text, and found a, b, c"),
    ],
)
def test_ambiguous_tables_are_rejected(tmp_path, header, extra, message):
    table = write_table(
        tmp_path / "t.csv", header, [(*pair, *extra(n)) for n, pair in enumerate(draw_matches(40))]
    )
    assert message in nntrainer("init", table, "--task", "similarity", "-o", tmp_path / "out", status=2).err


@pytest.mark.peers
@pytest.mark.parametrize("encoder", ["bert, mean", "bert, three poolings", "bert, pretrained", "xlm-roberta"])
def test_sentence_transformers_loads_the_export(tmp_path, encoder):
    model, directory = initialize(tmp_path, True, encoder, "--set=model.lora_alpha=64"), tmp_path / "exported"
    nntrainer("train", model)
    weights = "--weights", tmp_path / "out/last.safetensors"
    nntrainer("export", model, "--format", "hf", "-o", directory, *weights)
    expected = embed(model, "--embeddings", *weights)
    assert np.abs(expected - embed(tmp_path / "base/model.ini")).max() > 1e-3
    np.testing.assert_allclose(call_peer("configs:embed", directory, TEXTS), expected, atol=2e-5)


def test_the_export_imports_again(tmp_path):
    model, directory = initialize(tmp_path, False), tmp_path / "exported"
    nntrainer("train", model)
    nntrainer("export", model, "--format", "hf", "-o", directory)
    nntrainer("import", directory, "-o", tmp_path / "back")
    np.testing.assert_allclose(embed(tmp_path / "back/model.ini"), embed(model, "--embeddings"), atol=1e-5)
    assert json.loads((directory / "config.json").read_text())["architectures"] == ["BertModel"]


def test_a_classifier_has_no_such_export(tmp_path):
    outcome = nntrainer(
        "export", imported(tmp_path, "bert"), "--format", "hf", "-o", tmp_path / "st", status=2
    )
    assert "has no module for [classifier]" in outcome.err
