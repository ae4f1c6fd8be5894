import math
import os
import pty
import subprocess

import numpy as np
import pytest

from nntrainer_cli import Model, __version__
from tests.samples import MODEL, model_with_data, samples
from tests.support import COMMAND, ENVIRONMENT, nntrainer, nntrainer_process, write_ini


def test_train_json_has_the_contract(tmp_path, engine):
    outcome = nntrainer(
        "train", model_with_data(tmp_path, train=10, valid=5, test=3), "--json", "--engine", engine
    )
    result = outcome.json
    assert (result["engine"], result["steps"]) == (engine, 6)
    assert result["step_ms"] > 0 and 0 < result["arena_bytes"] < result["peak_rss_bytes"]
    assert [result[split_name]["samples"] for split_name in ("train", "valid", "test")] == [10, 5, 3]
    assert all(
        result[split_name]["loss"] > 0 and 0 <= result[split_name]["accuracy"] <= 1
        for split_name in ("train", "valid", "test")
    )
    assert [line.partition(":")[0] for line in outcome.err.splitlines()] == ["epoch 1/2", "epoch 2/2"]


def test_inspect_memory_shows_the_plan_that_train_runs(tmp_path):
    path = model_with_data(tmp_path, train=10, valid=5)
    for options in ([], ["--smoke", "--batch-size", "7"], ["--planner", "basic"]):
        trained, plan = (
            nntrainer_process(c, path, "--json", *options).json for c in ("train", "inspect-memory")
        )
        for key in ("arena_bytes", "predicted_peak_rss_bytes"):
            assert trained[key] == plan[key]
        assert trained["peak_rss_bytes"] <= plan["predicted_peak_rss_bytes"]


def test_inspect_memory_needs_no_data_and_allocates_nothing(tmp_path):
    path = write_ini(tmp_path, MODEL + "[train_set]\ntype = file\npath = absent.dat")
    plan = nntrainer("inspect-memory", path, "--json", "--batch-size", 10**9).json
    assert plan["no_reuse_bytes"] >= plan["arena_bytes"] >= plan["lower_bound_bytes"] > 10**10
    assert plan["inference"]["arena_bytes"] < plan["arena_bytes"]
    for tensor in plan["tensors"]:
        assert tensor["name"] and tensor["kind"] and tensor["first"] <= tensor["last"]
        assert tensor["offset_bytes"] + tensor["size_bytes"] <= plan["arena_bytes"]
    text = nntrainer("inspect-memory", path, "--schedule").out
    assert all(
        part in text
        for part in ("training", "inference", "By kind", "By layer", "Largest", "lower bound", "apply")
    )


def test_smoke_reads_and_writes_nothing(tmp_path):
    path = write_ini(tmp_path, MODEL + "[train_set]\ntype = file\npath = absent.dat")
    assert nntrainer("train", path, "--smoke", "--json", "--set", "model.save_path=w.bin").json["steps"] == 3
    assert list(tmp_path.iterdir()) == [path]
    assert (
        nntrainer("train", path, "--smoke", "--json", "--steps", 7, "--save", tmp_path / "w.bin").json[
            "steps"
        ]
        == 7
    )
    assert (tmp_path / "w.bin").exists()


def test_profile_lists_each_layer_and_phase(tmp_path, engine):
    rows = nntrainer(
        "train", write_ini(tmp_path, MODEL), "--smoke", "--profile", "--json", "--engine", engine
    ).json["profile"]
    assert {("hidden", "forward"), ("out", "derivative"), ("hidden", "apply")} <= {
        (r["layer"], r["phase"]) for r in rows
    }


def test_a_terminal_gets_bars(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "train", model_with_data(tmp_path, train=8)]
    subprocess.run(
        command, stderr=theirs, env=ENVIRONMENT | {"TQDM_MININTERVAL": "0"}, check=True, timeout=120
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "epoch 1/2 train" in shown and "1/2 [" in shown and "batch/s, loss" in shown


def test_eval_of_a_classifier(tmp_path):
    path = model_with_data(tmp_path, train=20, test=41)
    nntrainer("train", path, "--save", tmp_path / "w.bin")
    inputs, classes = samples(41, seed=1)
    predicted = Model.load(path).load_weights(tmp_path / "w.bin").infer(inputs).reshape(41, 3).argmax(axis=1)
    matrix = np.histogram2d(classes, predicted, bins=[range(4)] * 2)[0]
    result = nntrainer("eval", path, "--weights", tmp_path / "w.bin", "--json").json
    assert result["confusion_matrix"] == matrix.tolist()
    assert result["accuracy"] == matrix.trace() / 41
    assert [score["recall"] for score in result["classes"]] == pytest.approx(
        matrix.diagonal() / matrix.sum(axis=1)
    )
    assert [score["precision"] for score in result["classes"]] == pytest.approx(
        matrix.diagonal() / matrix.sum(axis=0)
    )
    assert result["macro_f1"] == pytest.approx(
        np.mean(2 * matrix.diagonal() / (matrix.sum(axis=0) + matrix.sum(axis=1)))
    )
    assert "actual \\ predicted" in nntrainer("eval", path, "--weights", tmp_path / "w.bin").out


@pytest.mark.parametrize(
    ("loss", "layer", "rows", "expected"),
    [
        ("mse", "type = input", [[1, 0], [0, 3]], {"mae": 2, "rmse": math.sqrt(5), "loss": 5, "samples": 2}),
        (
            "cross",
            "type = input\nactivation = sigmoid",
            [[2, 1], [-1, 1], [-3, 0], [-1, 0]],
            {"accuracy": 0.75},
        ),
    ],
)
def test_eval_of_a_regression_and_of_one_sigmoid_unit(tmp_path, loss, layer, rows, expected):
    path = write_ini(tmp_path, f"[Model]\nloss = {loss}\n[in]\ninput_shape = 1\n{layer}")
    np.array(rows, "<f4").tofile(tmp_path / "rows.dat")
    result = nntrainer("eval", path, "--data", tmp_path / "rows.dat", "--json").json
    assert {key: result[key] for key in expected} == pytest.approx(expected)


def test_eval_without_weights_says_what_to_do(tmp_path):
    assert "--weights" in nntrainer("eval", model_with_data(tmp_path, test=3), status=2).err


def test_check_reports_every_file(tmp_path):
    good, bad = write_ini(tmp_path, MODEL), write_ini(tmp_path, MODEL + "oops = 1", "bad.ini")
    outcome = nntrainer("check", bad, good, status=2)
    assert "bad.ini:23" in outcome.err
    assert "parameters: 83" in outcome.out and "labels, in order: cross_softmax0 (1:1:3)" in outcome.out


def test_help_and_version():
    assert f"nntrainer {__version__}, engine " in nntrainer("--version").out
    for command in ("train", "infer", "eval", "inspect-memory", "check", "import", "export"):
        assert command in nntrainer("--help").out
        assert "Usage" in nntrainer(command, "--help").out


def test_shell_completion():
    words = {"_NNTRAINER_COMPLETE": "bash_complete", "COMP_WORDS": "nntrainer train --mem", "COMP_CWORD": "2"}
    assert "--memory-budget" in nntrainer_process(env=ENVIRONMENT | words).out


@pytest.mark.parametrize(
    "arguments",
    [
        ["eval", "model.ini", "--weights", "a", "--weights=b"],
        ["train", "model.ini", "--epochs", 1, "--json", "--epochs", 2],
        ["init", "data.csv", "-o", "a", "--output", "b"],
    ],
)
def test_an_option_that_takes_one_value_cannot_be_repeated(arguments):
    assert "takes one value, but occurs 2 times" in nntrainer(*arguments, status=2).err
