"""What a run says of its settings, of its best epoch, and of the weights that it scored."""

import json
from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.support import at_minimum, nntrainer
from tests.training.runs import SAVES, settings, write_run


@pytest.fixture
def worsening(tmp_path):
    """Its validation labels are wrong, so the best epoch is an early one."""
    model = write_run(tmp_path, SAVES + "    [test_set]\n    type = numpy\n    path = train.npz\n")
    valid = dict(np.load(tmp_path / "valid.npz"))
    np.savez(tmp_path / "valid.npz", x=valid["x"], y=(valid["y"] + 1) % 3)
    return model


@pytest.mark.parametrize(
    "more", [[], settings(save_best_path="b.safetensors", model_tensor_type="FP16-FP16", freeze="conv")]
)
def test_the_best_weights_are_scored_as_eval_scores_them(worsening, more):
    log = worsening.parent / "log.jsonl"
    result = nntrainer("train", worsening, "--json", "--log", log, *more).json
    best = result["best_epoch"]
    assert best < 3 and result["best_valid"] == result["history"][best - 1]["valid"]
    assert json.loads(log.read_text().splitlines()[-1])["best_epoch"] == best
    scored = nntrainer("eval", worsening, "--json", *more).json
    assert result["best_test"]["loss"] == pytest.approx(scored["loss"])
    assert result["best_test"] != result["test"]
    again = nntrainer("train", worsening, "--json", "--resume", *more).json
    assert all(again[key] == result[key] for key in ("best_epoch", "best_test", "test"))


def test_the_summary_names_the_weights(worsening):
    lines = nntrainer("train", worsening).out.splitlines()
    assert [line.split()[0] for line in lines[:7]] == [
        "last",
        "train",
        "valid",
        "test",
        "best",
        "valid",
        "test",
    ]
    assert lines[0].endswith("out/last.bin") and lines[4].endswith("out/best.bin, which infer and eval use")
    (worsening.parent / "out/best.bin").unlink()
    assert "best_test" not in nntrainer("train", worsening, "--resume", "--json").json
    worsening.write_text(worsening.read_text().replace("save_best_path", "#"))
    summary = nntrainer("train", worsening).out
    assert "last.bin, which infer and eval use" in summary and "not saved; 'save_best_path' would" in summary


def test_a_model_in_python_keeps_its_last_weights(worsening):
    model = Model.load(worsening)
    result = model.train()
    assert result.best_epoch < 3 and result.best_test is None
    assert model.evaluate().loss == pytest.approx(result.test.loss)


def test_settings_are_those_in_force(worsening):
    more = settings(drop__dropout_rate=0.5, optimizer__learning_rate=0.5)
    found = nntrainer("train", worsening, "--json", "--seed", 7, "--batch-size", 5, "--steps", 1, *more).json[
        "settings"
    ]
    assert (found["seed"], found["batch_size"], found["epochs"], found["steps"]) == (7, 5, 3, 1)
    assert found["schedule"]["learning_rate"] == 0.5 and found["optimizer"]["beta1"] == 0.9
    assert found["layers"] == {"drop": {"dropout_rate": "0.5"}} and found["train_set"] == {"type": "numpy"}


def test_the_plot_marks_the_best_epoch_and_an_early_stop(worsening):
    plot = worsening.parent / "curves.svg"
    result = nntrainer(
        "train", worsening, "--json", "--epochs", 30, "--plot", plot, *settings(patience=2)
    ).json
    assert f"best: epoch {result['best_epoch']} " in plot.read_text()
    assert f"stopped early: epoch {len(result['history'])} " in plot.read_text()


def test_logs_are_plotted_over_each_other_by_name(worsening, monkeypatch):
    monkeypatch.chdir(worsening.parent)
    nntrainer("train", worsening, "--log", "lr=1.jsonl", *settings(monitor="macro_f1"))
    nntrainer("train", worsening, "--log", "b.jsonl", "--plot", "a.svg", "--compare", "_$\\x$=lr=1.jsonl")
    nntrainer("plot", "lr=1.jsonl", "second=b.jsonl", "-o", "b.svg")
    assert all(f" {text} -->" in Path("a.svg").read_text() for text in ("b", "_$\\x$", "macro_f1"))
    assert all(f" {text} -->" in Path("b.svg").read_text() for text in ("lr=1", "second"))
    options = "--log", "b.jsonl", "--compare", "b.jsonl"
    assert "needs --plot" in nntrainer("train", worsening, *options, status=2).err
    assert "both a log to plot" in nntrainer("train", worsening, *options, "--plot", "a.svg", status=2).err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no epochs"),
        (b'\xef\xbb\xbf{"epoch": 1, "train": {}}\r\n\r\n{"epoch": 2, "train": 3}', "a.jsonl:3: expected"),
        (b"\xff", "cannot read the log"),
    ],
)
def test_a_bad_log_is_located(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert message in nntrainer("plot", tmp_path / "a.jsonl", "-o", tmp_path / "a.png", status=2).err


def test_scoring_the_best_weights_stays_in_the_budget(worsening):
    assert "best_test" in at_minimum("train", worsening, "--json", *settings(conv__filters=2000)).json
