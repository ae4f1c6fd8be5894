"""`train --folds`."""

import statistics

import pytest

from nntrainer_cli.jobs import cross_validation
from tests.samples import model_with_data, samples
from tests.support import at_minimum, nntrainer


def write_table_project(directory, *options):
    inputs, classes = samples(90)
    rows = (",".join(map(str, [*row, "abc"[index]])) for row, index in zip(inputs, classes, strict=True))
    (directory / "table.csv").write_text("\n".join(["u,v,w,x,y,z,label", *rows]))
    nntrainer("init", directory / "table.csv", "-o", directory / "run", "--set", "model.epochs=2", *options)
    return directory / "run/model.ini"


def test_every_sample_is_scored_once_and_each_metric_has_a_mean_and_a_spread(tmp_path):
    model = model_with_data(tmp_path, train=50, valid=10, test=10)
    (tmp_path / "test.dat").unlink()
    result = nntrainer("train", model, "--folds", 4, "--threads", 1, "--json").json
    assert sorted(fold["samples"] for fold in result["folds"]) == [12, 12, 13, 13]
    assert {"loss", "accuracy", "macro_f1"} <= result["mean"].keys()
    for key in ("loss", "accuracy", "macro_f1"):
        values = [fold[key] for fold in result["folds"]]
        assert result["mean"][key] == pytest.approx(statistics.mean(values))
        assert result["std"][key] == pytest.approx(statistics.stdev(values))


def test_features_are_fitted_in_each_fold_and_the_trained_model_is_untouched(tmp_path, monkeypatch):
    model, fitted, evaluate = write_table_project(tmp_path), [], cross_validation.evaluate
    nntrainer("train", model, "--threads", 1)
    files = {path: path.read_bytes() for path in model.parent.iterdir()}

    def record_preprocessing(run, data):
        fitted.append(str(run.preprocessing.to_record()))
        return evaluate(run, data)

    monkeypatch.setattr(cross_validation, "evaluate", record_preprocessing)
    assert "3 folds, 90 samples" in nntrainer("train", model, "--folds", 3, "--threads", 1).out
    assert len(set(fitted)) == 3
    assert files == {path: path.read_bytes() for path in model.parent.iterdir()}


def test_a_fold_is_scored_with_the_weights_of_the_best_epoch(tmp_path):
    model = model_with_data(tmp_path, train=30, valid=20)
    options = "--set model.save_best_path=best.safetensors --set model.monitor=loss --threads 1 --json"
    arguments = "train", model, "--folds", 2, "--set", "optimizer.learning_rate=0.5", *options.split()
    outcome = nntrainer(*arguments, "--epochs", 8)
    losses = [float(line.split("valid loss ")[1].split(",")[0]) for line in outcome.err.splitlines()[1:9]]
    best_epoch = 1 + losses.index(min(losses))
    assert best_epoch < 8
    assert outcome.json["folds"][0] == nntrainer(*arguments, "--epochs", best_epoch).json["folds"][0]


def test_options_of_a_single_run_are_rejected(tmp_path):
    outcome = nntrainer("train", model_with_data(tmp_path, train=8), "--folds", 2, "--resume", status=2)
    assert "--resume is for a single run" in outcome.err


@pytest.mark.slow
def test_folds_stay_within_the_stated_minimum(tmp_path):
    assert "5 folds" in at_minimum("train", write_table_project(tmp_path), "--folds", 5, "--threads", 1).out
