"""Every figure is right, and a run that cannot learn says so."""

import json
from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.runtime.history import EpochRecord, History
from nntrainer_cli.runtime.metrics import Metrics
from nntrainer_cli.runtime.progress import Progress
from tests.data.support import load_all, signature
from tests.support import nntrainer, write_ini
from tests.training.runs import settings

HEADER = "[Model]|batch_size = 3|save_path = w.bin|{model}|[Optimizer]|type = sgd|"
HEADER += "[train_set]|type = numpy|path = d.npz|"


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(layers, model="", **arrays):
    """`layers` has `|` for a new line."""
    np.savez("d.npz", **arrays)
    return write_ini(".", (HEADER.format(model=model) + layers).replace("|", "\n"))


SIGMOIDS = "[out]|type = input|activation = sigmoid|input_shape = 3"
BITS = np.array([[0, 0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize("loss", ["cross", "mse"])
def test_several_labels_at_once_are_each_scored(engine, loss):
    logits = (2 * BITS - 1) * np.array([1, 2, 3])
    model = model_of(SIGMOIDS, f"loss = {loss}", x=logits, y=BITS)
    assert nntrainer("train", model, "--json", "--engine", engine).json["train"]["accuracy"] == 1
    logits[1, 0] = -1
    np.savez("d.npz", x=logits, y=BITS)
    scores = nntrainer("eval", model, "--data", "d.npz", "--json", "--engine", engine).json
    assert (scores["accuracy"], scores["exact_match"]) == (11 / 12, 3 / 4)
    assert [(c["samples"], c["precision"], c["recall"]) for c in scores["classes"]] == [
        (2, 1, 0.5),
        (2, 1, 1),
        (1, 1, 1),
    ]
    assert "confusion_matrix" not in scores
    assert Model.load(model).evaluate(logits, BITS).accuracy == 11 / 12


def test_sigmoids_choose_one_class_or_give_values_if_the_labels_say_so():
    model = Model.load(model_of(SIGMOIDS, "loss = mse"))
    assert model.evaluate(np.eye(3) - 5, np.eye(3)).accuracy == 1
    scores = model.evaluate(np.zeros((2, 3)), np.full((2, 3), 0.75))
    assert (scores.accuracy, scores.mae) == (None, 0.25)


HEADS = "[x]|type = input|input_shape = 2|[size]|type = mse|[kind]|type = cross_softmax|input_layers = x"
X = np.array([[2, 0], [0, 2], [2, 0], [0, 2]])


def test_each_head_is_scored_under_its_name(engine):
    model = model_of(
        HEADS + "|[valid_set]|type = numpy|path = d.npz",
        "label_layers = size, kind",
        x=X,
        size=X + 3,
        kind=[0, 1, 0, 0],
    )
    cross = (3 * np.log1p(np.exp(-2)) + np.log1p(np.exp(2))) / 4
    expected = {
        "size": {"loss": 9, "samples": 4},
        "kind": {"loss": pytest.approx(cross), "samples": 4, "accuracy": 0.75},
    }
    options = ["--engine", engine, "--log", "log.jsonl", "--resume"]
    assert "kind: loss 0.626928, accuracy 75.00%" in nntrainer("train", model, *options).out
    history = nntrainer("train", model, *options, "--epochs", 2, "--json").json["history"]
    history += map(json.loads, Path("log.jsonl").read_text().splitlines())
    assert [record[split_name]["heads"] for record in history for split_name in ("train", "valid")] == [
        expected
    ] * 8
    scores = nntrainer("eval", model, "--json").json
    assert (scores["head"], scores["mae"], scores["loss"]) == ("size", 3, pytest.approx(9 + cross))
    assert scores["heads"]["kind"]["confusion_matrix"] == [[2, 1], [0, 1]]
    assert "[kind]" in nntrainer("eval", model).out


def test_the_scale_of_a_label_applies_to_its_own_output_alone():
    Path("t.csv").write_text("a,label\n-1,100\n1,300\n")
    layers = "[x]|type = input|input_shape = 1|[copy]|type = identity|[price]|type = mse|input_layers = x"
    keys = settings(train_set__type="csv", train_set__path="t.csv", train_set__normalize_labels=True)
    nntrainer("train", model := model_of(layers), *keys)
    predictions = nntrainer("infer", model, "t.csv", "--json", *keys).json["predictions"]
    assert [each["outputs"] for each in predictions] == [[-1, 100], [1, 300]]


def heads(loss, *accuracies):
    values = [{} if each is None else {"accuracy": each} for each in accuracies]
    return Metrics(loss, 1, values[0], {str(n): Metrics(0, 1, each) for n, each in enumerate(values)})


def test_the_best_weights_are_those_that_are_best_for_all_heads():
    progress = Progress()
    assert [progress.judge(heads(1, *each), 0) for each in ((0.9, 0.5), (0.8, 0.9), (0.95, 0.6))] == [1, 1, 0]
    progress = Progress()
    assert [progress.judge(heads(loss, each, None), 0) for loss, each in ((2, 0.9), (1, 0.8), (3, 1))] == [
        1,
        1,
        0,
    ]


def test_a_history_without_heads_goes_on_with_them():
    records = [
        EpochRecord(1, 1, Metrics(1, 1, {"accuracy": 0.5}), None),
        EpochRecord(2, 2, heads(1, 0.5, None), heads(2, 1, None)),
    ]
    assert list(History(records)) == records


FC = "[fc]|type = fully_connected|unit = 2|input_shape = 2|"
MASKS = np.moveaxis(np.eye(2)[np.arange(36).reshape(4, 3, 3) % 2], 3, 1)


@pytest.mark.parametrize(
    ("layers", "model", "arrays", "message"),
    [
        (
            FC + "[norm]|type = batch_normalization",
            "loss = mse|micro_batch = 1|micro_batch_statistics = true",
            {},
            "[norm] normalises over one value",
        ),
        (
            FC + "[norm]|type = batch_normalization",
            "loss = mse",
            {"x": X[:1], "y": X[:1]},
            "raise 'batch_size'",
        ),
        (FC + "[norm]|type = layer_normalization|axis = 1", "loss = mse", {}, "[norm] normalises over one"),
        (FC + "[drop]|type = dropout|dropout_rate = 1", "loss = mse", {}, "[drop] drops every value"),
        (FC + "trainable = false", "loss = mse", {}, "every weight is frozen"),
        (FC + "activation = tanh", "loss = mse", {}, "[fc] a label is 2, which a tanh cannot give"),
        (FC + "activation = softmax", "loss = cross_softmax", {"y": X / 2}, "has been through a softmax"),
        (FC + "activation = softmax", "loss = cross", {"y": BITS[:, :2]}, "use 'activation = sigmoid'"),
        (
            FC.replace("unit = 2", "unit = 1") + "activation = softmax",
            "loss = cross",
            {"y": X[:, 0] / 2},
            "always 1",
        ),
        (
            FC + "activation = sigmoid|[rows]|type = embedding|in_dim = 2|out_dim = 1|truncate = true",
            "loss = mse",
            {},
            "no gradient reaches fc:weight, fc:bias",
        ),
        (
            "[out]|type = input|activation = softmax|input_shape = 2:3:3",
            "loss = cross",
            {"x": MASKS, "y": MASKS},
            "over the channels (axis 1)",
        ),
    ],
)
def test_what_keeps_a_run_from_learning_is_named(layers, model, arrays, message):
    errors = nntrainer("train", model_of(layers, model, **{"x": X, "y": X} | arrays)).err
    assert errors.count("warning:") == 1 and message in errors


def test_check_says_so_too_and_a_last_batch_of_one_is_ordinary():
    model = model_of(FC + "[norm]|type = batch_normalization", "loss = mse", x=X, y=X)
    assert "warning" not in nntrainer("train", model).err
    assert "[norm] normalises over one value" in nntrainer("check", model, "--batch-size", 1).err


def test_a_class_that_the_split_takes_from_training_is_named():
    Path("t.csv").write_text("a,b,who,label\n" + "1,2,p,on\n3,4,q,off\n" * 3)
    keys = settings(
        train_set__type="csv", train_set__path="t.csv", train_set__group="who", train_set__valid_split=0.3
    )
    errors = nntrainer("train", model_of(FC + "activation = softmax", "loss = cross"), *keys).err
    assert "valid_split = 0.3: class 'o" in errors and "never trained" in errors


@pytest.mark.parametrize("normalize", ["true", "minmax"])
@pytest.mark.parametrize(
    ("pair", "constant"),
    [
        ((0.3, 0.1 + 0.2), True),
        ((0.3, float(np.float32(0.3))), True),
        ((0.0, 0.1 + 0.2 - 0.3), True),
        ((1e9, 1e9 + 4), False),
        ((1e-20, 2e-20), False),
    ],
)
def test_rounding_noise_is_not_scaled_up(tmp_path, pair, constant, normalize):
    Path("t.csv").write_text("a,label\n{!r},0\n{!r},1\n".format(*pair))
    keys = {"type": "csv", "path": "t.csv", "normalize": normalize}
    assert (
        load_all(tmp_path, signature("1", "2"), train=keys)[1].get_input("array")["std"] == (1,)
    ) == constant


@pytest.mark.parametrize(
    "front",
    [
        "",
        "[id]|type = slice|axis = 3|start_index = 2|end_index = 3|",
        "[id]|type = split|axis = 3|[pick]|type = identity|input_layers = id(1)|",
    ],
)
@pytest.mark.parametrize("bad", [0.5, 3])
def test_a_bad_index_is_found_before_the_first_step(front, bad):
    x = np.array([[1, 0], [1, 2], [2, 1], [0, bad]])
    x[0, 0] += 0.5 * bool(front)  # not an index
    layers = f"[x]|type = input|input_shape = 2|{front}[rows]|type = embedding|in_dim = 3|out_dim = 1"
    model = model_of(layers, "loss = mse", x=x, y=x[:, : 1 if front else 2])
    errors = nntrainer("train", model, status=2).err
    assert "d.npz" in errors and f"sample 3 (counting from 0) holds the index {bad}" in errors
