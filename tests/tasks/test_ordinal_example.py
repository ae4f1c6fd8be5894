"""A task in one plug-in file works through every entry point. Types stay registered, so each run is a process."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ENVIRONMENT, ROOT, get_stated_minimum, measured, nntrainer_process, write_ini
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

PLUGIN = "--plugin", ROOT / "examples" / "ordinal.py"
MODEL = """
    [Model]
    epochs = 6
    batch_size = 16
    loss = ordinal
    monitor = kappa
    save_path = last.safetensors
    save_best_path = best.safetensors
    [Optimizer]
    learning_rate = 0.1
    [train_set]
    type = csv
    path = train.csv
    label = stars
    [valid_set]
    type = csv
    path = valid.csv
    [logits]
    type = fully_connected
    input_shape = 2
    unit = 4
"""


def run_command(*arguments, **options):
    return nntrainer_process(*arguments, *PLUGIN, "--threads", 1, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The model file, and the JSON of its training."""
    directory, random = tmp_path_factory.mktemp("ordinal"), np.random.default_rng(0)
    for name, row_count in (("train", 200), ("valid", 61)):
        inputs = random.normal(size=(row_count, 2))
        stars = np.clip(np.rint(2 + inputs @ [1, -0.5] + 0.4 * random.normal(size=row_count)), 0, 4)
        rows = np.column_stack([inputs, stars])
        np.savetxt(directory / f"{name}.csv", rows, "%g", ",", header="a,b,stars", comments="")
    model = write_ini(directory, MODEL)
    return model, run_command("train", model, "--json").json


@pytest.fixture(scope="module")
def records(trained):
    model, _ = trained
    lines = run_command("infer", model, model.with_name("valid.csv"), "--format", "jsonl").out.splitlines()
    return list(map(json.loads, lines))


def get_kappas(result):
    return [record["valid"]["kappa"] for record in result["history"]]


def test_its_metric_selects_the_weights_that_eval_reports(trained, records):
    model, result = trained
    actual = np.loadtxt(model.with_name("valid.csv"), delimiter=",", skiprows=1)[:, 2]
    predicted = np.array([record["level"] for record in records])
    kappa = 1 - np.mean((actual - predicted) ** 2) / np.mean(np.subtract.outer(actual, predicted) ** 2)
    assert kappa > 0.8
    assert result["best_valid"]["kappa"] == max(get_kappas(result)) == pytest.approx(kappa)
    assert run_command("eval", model, "--json").json == result["best_valid"] | {"skipped_rows": 0}
    assert run_command("eval", model).out.splitlines()[-1].split() == ["quadratic", "kappa", f"{kappa:.4f}"]


def test_its_columns_reach_every_format(trained, records, tmp_path):
    model, _ = trained
    infer = "infer", model, model.with_name("valid.csv")
    expected = [(record["level"], *record["outputs"]) for record in records]
    assert all(level == round(value) for level, value in expected)
    rows = csv.DictReader(io.StringIO(run_command(*infer).out))
    assert [(int(row["level"]), float(row["expected_level"])) for row in rows] == expected
    assert run_command(*infer, "--json").json["predictions"] == records
    lines = run_command(*infer, "--format", "text", "-o", tmp_path / "out.npy").out.splitlines()
    assert [line.rpartition(": ")[2] for line in lines] == [f"level {level}" for level, _ in expected]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.float32(expected)[:, 1:])


def test_model_evaluates_and_predicts_with_it(trained, records):
    model, result = trained
    script = (
        "import json, sys; from nntrainer_cli import Model, plugin; plugin.load_plugin(sys.argv[1]);"
        "model = Model.load(sys.argv[2], threads=1);"
        "print(json.dumps([model.evaluate().kappa, model.predict(sys.argv[3])]))"
    )
    command = [sys.executable, "-c", script, PLUGIN[1], model, model.with_name("valid.csv")]
    output = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(output) == [result["best_valid"]["kappa"], records]


def test_a_resumed_run_at_the_minimum_budget_is_the_same_run(trained, tmp_path):
    model, expected = trained
    train = (
        "train",
        model,
        *PLUGIN,
        "--threads",
        1,
        "--save",
        tmp_path / "w.safetensors",
        "--resume",
        "--json",
    )
    budget_bytes = get_stated_minimum(*train)
    for options in (("--steps", 30), ()):
        outcome, peak_bytes = measured(*train, *options, "--memory-budget", budget_bytes)
        assert peak_bytes <= budget_bytes
    assert get_kappas(outcome.json) == get_kappas(expected)
    assert outcome.json["best_valid"] == expected["best_valid"]


@needs_mpi
def test_ranks_merge_its_metric(trained, tmp_path):
    model, expected = trained
    result = mpiexec((2, "train", model, *PLUGIN, "--save", tmp_path / "w.safetensors", "--json")).json
    assert get_kappas(result) == pytest.approx(get_kappas(expected))


def test_labels_that_are_no_levels_are_reported(trained, tmp_path):
    options = "--set", "logits.unit=2", "--steps", 1, "--save", tmp_path / "w.safetensors"
    assert "expected labels that are integers from 0 to 2" in run_command("train", trained[0], *options).err


def test_a_second_head_adds_its_columns_under_its_name(tmp_path):
    layers = """
        [Model]
        save_path = w.safetensors
        label_layers = kind, stars
        [Optimizer]
        [x]
        type = input
        input_shape = 2
        [kind_logits]
        type = fully_connected
        input_layers = x
        unit = 3
        [kind]
        type = cross_softmax
        [stars_logits]
        type = fully_connected
        input_layers = x
        unit = 4
        [stars]
        type = ordinal
    """
    model, inputs = write_ini(tmp_path, layers), tmp_path / "x.npy"
    np.save(inputs, np.float32([[9, -9], [-9, 9], [0, 0]]))
    run_command("train", model, "--smoke", "--save", tmp_path / "w.safetensors")
    infer = "infer", model, inputs
    records = run_command(*infer, "--json").json["predictions"]
    levels = [round(record["outputs"][-1]) for record in records]
    assert [record["stars:level"] for record in records] == levels
    rows = list(csv.DictReader(io.StringIO(run_command(*infer, "--format", "csv").out)))
    assert [(row["class"], int(row["stars:level"])) for row in rows] == [
        (record["class"], record["stars:level"]) for record in records
    ]
    assert run_command(*infer).out.splitlines()[1::2] == [
        f"{inputs}, sample {index}, stars: level {level}" for index, level in enumerate(levels)
    ]
