"""What the epoch loop offers: limits, early stopping, the best weights, logs, plots, parts, loss scaling."""

import importlib.util
import json

import numpy as np
import pytest

from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.training.loop import Observer
from tests.oracles import import_oracle
from tests.support import nntrainer, run_of
from tests.training.runs import MODEL, SAVES, UNCOUPLED, assert_close, settings, weights_in, write_run

NO_VALIDATION = SAVES.replace("[valid_set]\n    type = numpy\n    path = valid.npz\n    ", "")


def test_steps_and_drop_last_decide_what_counts(tmp_path):
    model = write_run(tmp_path)
    whole = nntrainer("train", model, "--json").json
    assert (whole["steps"], whole["train"]["samples"], whole["valid"]["samples"]) == (18, 42, 11)
    dropped = nntrainer("train", model, "--json", *settings(train_set__drop_last=True)).json
    assert (dropped["steps"], dropped["train"]["samples"], dropped["valid"]["samples"]) == (15, 40, 11)
    limited = nntrainer("train", model, "--json", "--steps", 8).json
    assert (limited["steps"], limited["train"]["samples"], len(limited["history"])) == (8, 16, 2)
    rejected = nntrainer("train", model, "--batch-size", 64, *settings(train_set__drop_last=True), status=2)
    assert "leaves nothing" in rejected.err


def test_sets_smaller_than_a_batch_count_in_full(tmp_path):
    model, still = write_run(tmp_path, UNCOUPLED), settings(optimizer__learning_rate=0)
    small, large = (nntrainer("train", model, "--json", "--batch-size", n, *still).json for n in (4, 64))
    assert small["valid"] == pytest.approx(large["valid"])
    moved = nntrainer("train", model, "--json", "--batch-size", 64).json
    assert moved["steps"] == 3
    assert moved["valid"]["loss"] < large["valid"]["loss"]


def test_early_stopping_waits_for_its_patience(tmp_path):
    options = settings(epochs=50, patience=3, early_stopping_min_delta=0.05)
    result = nntrainer("train", write_run(tmp_path), "--json", *options).json
    *_, lowest, a, b, c = [record["valid"]["loss"] for record in result["history"]]
    assert result["stopped_early"]
    assert len(result["history"]) < 50
    assert min(a, b, c) >= lowest - 0.05


def test_best_weights_are_those_of_the_best_validation(tmp_path):
    model = write_run(tmp_path, SAVES)
    valid = dict(np.load(tmp_path / "valid.npz"))
    np.savez(tmp_path / "valid.npz", x=valid["x"], y=(valid["y"] + 1) % 3)  # learning makes it worse
    history = nntrainer("train", model, "--json").json["history"]
    best = max((record["valid"] for record in history), key=lambda valid: (valid["accuracy"], -valid["loss"]))
    assert best != history[-1]["valid"]
    for name, expected in (("best.bin", best), ("last.bin", history[-1]["valid"])):
        found = nntrainer("eval", model, "--json", "--weights", tmp_path / "out" / name).json
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_without_validation_there_is_no_best_and_no_early_stop(tmp_path):
    model = write_run(tmp_path, NO_VALIDATION)
    assert "is not written without a [valid_set]" in nntrainer("train", model).err
    assert not (tmp_path / "out/best.bin").exists()
    assert "needs a [valid_set]" in nntrainer("train", model, *settings(patience=2), status=2).err


def test_balanced_class_weights_are_the_inverse_shares(tmp_path):
    model = write_run(tmp_path)
    counts = np.bincount(np.load(tmp_path / "train.npz")["y"])
    choices = {"balanced": "balanced", "numbers": ",".join(map(str, 42 / (3 * counts))), "equal": "1,1,1"}
    for name, text in choices.items():
        nntrainer("train", model, "--save", tmp_path / f"{name}.safetensors", *settings(class_weights=text))
    assert_close(tmp_path / "balanced.safetensors", tmp_path / "numbers.safetensors")
    with pytest.raises(AssertionError):
        assert_close(tmp_path / "balanced.safetensors", tmp_path / "equal.safetensors")


def test_log_has_a_line_for_each_epoch(tmp_path):
    model, log = write_run(tmp_path), tmp_path / "logs/run.jsonl"
    for epochs in (3, 2):
        history = nntrainer("train", model, "--json", "--log", log, "--epochs", epochs).json["history"]
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        assert lines[0].pop("settings")["epochs"] == epochs and all(line.pop("best_epoch") for line in lines)
        assert lines == history


@pytest.mark.parametrize("option", ["--log", "--save"])
@pytest.mark.parametrize(
    "name", ["model.ini", "train.npz", "out/best.bin", "out/best.bin.json", "model.ini/x"]
)
def test_a_result_replaces_no_input_and_no_other_result(tmp_path, option, name):
    model = write_run(tmp_path, SAVES)
    before = model.read_bytes(), (tmp_path / "train.npz").read_bytes()
    assert name in nntrainer("train", model, option, tmp_path / name, status=2).err
    assert before == (model.read_bytes(), (tmp_path / "train.npz").read_bytes())


def test_plot_draws_both_curves_and_keeps_the_title_as_text(tmp_path):
    import_oracle("matplotlib")
    model = write_run(tmp_path).rename(tmp_path / "$x^$.ini")
    nntrainer("train", model, "--plot", tmp_path / "curves.svg")
    image = (tmp_path / "curves.svg").read_text()
    assert all(f"<!-- {text} -->" in image for text in ("$x^$.ini", "loss", "accuracy", "validation"))


def test_a_plot_that_cannot_be_drawn_is_rejected_before_training(tmp_path, monkeypatch):
    model = write_run(tmp_path, SAVES)
    assert ".png, .svg, .pdf" in nntrainer("train", model, "--plot", tmp_path / "a.doc", status=2).err
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install ".[plot]"' in nntrainer("train", model, "--plot", tmp_path / "a.png", status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("part", [1, 3])
def test_parts_give_the_weights_of_the_whole_batch(tmp_path, engine, part):
    model = write_run(tmp_path, UNCOUPLED)
    common = ["train", model, "--json", "--engine", engine, *settings(clip_grad_by_norm=0.5)]
    whole = nntrainer(*common, "--save", tmp_path / "whole.safetensors").json
    parts = nntrainer(*common, "--save", tmp_path / "parts.safetensors", *settings(micro_batch=part)).json
    assert_close(tmp_path / "parts.safetensors", tmp_path / "whole.safetensors")
    assert parts["train"] == pytest.approx(whole["train"], rel=1e-4)


KNN = (
    UNCOUPLED.replace("loss = cross", "").split("[classes]")[0]
    + "[classes]\n    type = centroid_knn\n    num_class = 3"
)


@pytest.mark.parametrize("command", ["train", "check", "inspect-memory"])
@pytest.mark.parametrize(
    ("text", "options", "named"),
    [
        (MODEL, [], "'norm'"),
        (UNCOUPLED, settings(image__normalization=True), "[image]"),
        (KNN, [], "'classes'"),
        (UNCOUPLED, settings(norm__type="layer_normalization", norm__axis="0,1"), "axis 0 in [norm]"),
    ],
    ids=["batch_normalization", "normalization", "knn", "layer_normalization"],
)
def test_parts_are_rejected_where_samples_depend_on_each_other(tmp_path, command, text, options, named):
    arguments = [command, write_run(tmp_path, text), *options, *settings(micro_batch=4)]
    message = nntrainer(*arguments, status=2).err
    assert named in message
    assert "micro_batch_statistics = true" in message
    nntrainer(*arguments, *settings(micro_batch_statistics=True))


def test_parts_suit_a_frozen_batch_normalisation(tmp_path):
    nntrainer("check", write_run(tmp_path), *settings(micro_batch=4, norm__trainable=False))


def _train_in_half(directory, steps, scale, engine):
    overrides = {"model.model_tensor_type": "FP32-FP16", "model.loss_scale": str(scale)}
    run = run_of(write_run(directory), overrides=overrides, engine=engine)
    train(run, TrainRequest(9, steps, save=directory / "w.safetensors"), Observer())
    return run.progress, weights_in(directory / "w.safetensors")


def test_an_overflowing_step_is_redone_and_leaves_no_mark(tmp_path, engine):
    progress, redone = _train_in_half(tmp_path, 1, 2**30, engine)
    assert 1 < progress.loss_scale < 2**30
    again, direct = _train_in_half(tmp_path, 1, progress.loss_scale, engine)
    assert again.loss_scale == progress.loss_scale
    assert all(np.array_equal(redone[name], direct[name]) for name in direct)


def test_the_loss_scale_doubles_after_good_updates(tmp_path, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.runtime.progress.GROWTH_UPDATES", 3)
    progress, _ = _train_in_half(tmp_path, 7, 4, "numpy")
    assert (progress.loss_scale, progress.good_updates) == (16, 1)


def test_an_overflow_without_any_scale_ends_the_run(tmp_path):
    options = settings(model_tensor_type="FP32-FP16", train_set__scale=1e7)
    assert (
        "overflows at a loss scale of 1"
        in nntrainer("train", write_run(tmp_path, UNCOUPLED), *options, status=1).err
    )
