"""`monitor` selects the best epoch and stops early on any metric."""

import json
import pickle

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.runtime.history import EpochRecord, History
from nntrainer_cli.runtime.metrics import Metrics, Selection
from tests.interchange.huggingface.decoders.support import imported, tuning
from tests.support import nntrainer, write_ini
from tests.training.distributed.test_mpi import mpiexec, needs_mpi
from tests.training.runs import settings

HEADER = """
    [Model]
    epochs = 8
    batch_size = 16
    save_path = last.safetensors
    save_best_path = best.safetensors
    [Optimizer]
    learning_rate = 0.1
    [train_set]
    type = numpy
    path = train.npz
    [valid_set]
    type = numpy
    path = valid.npz
    [body]
    type = fully_connected
    input_shape = 6
    unit = 12
    activation = relu
"""


def write_model(directory, *head_names):
    """The labels are noisy, so that the metrics do not improve together."""
    heads = {
        "kind": "unit = 3|[kind]|type = cross_softmax",
        "size": "unit = 1|[size]|type = mse",
        "tags": "unit = 3|[tags]|type = cross_sigmoid",
        "mask": "unit = 12|[grid]|type = reshape|target_shape = 3:2:2|[mask]|type = cross_pixel",
    }
    random = np.random.default_rng(0)
    for split_name in ("train", "valid"):
        inputs = random.normal(size=(75, 6))
        noisy = inputs + random.normal(size=inputs.shape)
        labels = {
            "kind": (noisy[:, :3] + np.array([1, 0, -1])).argmax(axis=1),
            "size": noisy[:, 0] ** 3,
            "tags": noisy[:, :3] > 0,
            "mask": np.eye(3)[np.digitize(noisy[:, :4], [-0.5, 1])].reshape(-1, 2, 2, 3),
        }
        arrays = {"x": inputs} | {name if len(head_names) > 1 else "y": labels[name] for name in head_names}
        np.savez(directory / f"{split_name}.npz", **{name: np.float32(each) for name, each in arrays.items()})
    sections = (
        f"[{name}_in]|type = fully_connected|input_layers = body|{heads[name]}|" for name in head_names
    )
    return write_ini(directory, HEADER + "".join(sections).replace("|", "\n    "))


def get_value(metrics, key):
    head, _, name = key.rpartition(":")
    return (metrics["heads"][head] if head else metrics)[name]


def get_values(history, key):
    return [get_value(record["valid"], key) for record in history]


@pytest.mark.parametrize(
    ("head_names", "key", "select"),
    [
        (["kind"], "macro_f1", max),
        (["kind"], "loss", min),
        (["kind"], "roc_auc", max),
        (["size"], "mae", min),
        (["size"], "r2", max),
        (["tags"], "exact_match", max),
        (["mask"], "mean_iou", max),
        (["kind", "size"], "size:rmse", min),
        (["kind", "size"], "kind:macro_f1", max),
    ],
)
def test_the_best_weights_have_the_best_value(tmp_path, head_names, key, select):
    model, log = write_model(tmp_path, *head_names), tmp_path / "log.jsonl"
    train = "train", model, *settings(monitor=key), "--json", "--resume", "--log", log
    nntrainer(*train, "--steps", 17)
    outcome = nntrainer(*train)
    values = get_values(outcome.json["history"], key)
    assert len(values) == 8
    assert get_value(outcome.json["best_valid"], key) == select(values)
    assert get_value(nntrainer("eval", model, "--json").json, key) == pytest.approx(select(values), rel=1e-12)
    assert f"{key.rpartition(':')[2]} {values[-1]:.6g}" in outcome.err
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert get_values(lines, key) == values
    assert lines[-1]["best_epoch"] == outcome.json["best_epoch"]


def test_early_stopping_follows_the_metric_and_its_min_delta(tmp_path):
    overrides = {"model.monitor": "macro_f1", "model.epochs": 40}
    model = write_model(tmp_path, "kind")
    values = [record.valid.macro_f1 for record in Model.load(model, overrides).train().history]
    best, stale_count, expected = -1, 0, 0
    while stale_count < 3:
        best, stale_count = (
            (values[expected], 0) if values[expected] > best + 0.01 else (best, stale_count + 1)
        )
        expected += 1
    overrides |= {"model.early_stopping_patience": 3, "model.early_stopping_min_delta": 0.01}
    result = Model.load(model, overrides).train()
    assert (len(result.history), result.stopped_early) == (expected, True)


def test_a_monitor_changes_no_weight(tmp_path):
    model, weights = write_model(tmp_path, "kind", "size"), tmp_path / "last.safetensors"
    nntrainer("train", model)
    expected = weights.read_bytes()
    nntrainer("train", model, *settings(monitor="size:mae"))
    assert weights.read_bytes() == expected
    assert "[model] monitor: was size:mae" in nntrainer("train", model, "--resume", status=2).err


def test_class_weighted_accuracy_is_the_default_with_class_weights(tmp_path):
    model, log = write_model(tmp_path, "kind"), tmp_path / "log.jsonl"
    train = "train", model, "--json", *settings(class_weights="1, 4, 20")
    monitored = nntrainer(*train, *settings(monitor="weighted_accuracy")).json
    matrix = np.array(nntrainer("eval", model, "--json").json["confusion_matrix"]) * [[1], [4], [20]]
    assert monitored["best_valid"]["weighted_accuracy"] == pytest.approx(matrix.trace() / matrix.sum())
    result = nntrainer(*train, "--log", log).json
    assert result["best_valid"].keys() == {"loss", "samples", "accuracy"}
    last_line = json.loads(log.read_text().splitlines()[-1])
    assert result["best_epoch"] == last_line["best_epoch"] == monitored["best_epoch"]


@pytest.mark.parametrize(
    ("head_names", "key", "accepted"),
    [
        (
            ["kind"],
            "mae",
            "accuracy, average_precision, balanced_accuracy, log_loss, loss, macro_f1, roc_auc",
        ),
        (
            ["kind", "size"],
            "mae",
            "kind:accuracy, .*, kind:roc_auc, loss, size:loss, size:mae, size:r2, size:rmse",
        ),
        (
            ["tags"],
            "mae",
            "accuracy, .*, exact_match, log_loss, loss, macro_f1, roc_auc",
        ),  # only the labels rule it out
    ],
)
def test_an_unknown_metric_is_rejected_with_the_valid_ones(tmp_path, head_names, key, accepted):
    with pytest.raises(InputError, match=rf"monitor = {key}: .*\(accepted: {accepted}\)"):
        Model.load(write_model(tmp_path, *head_names), {"model.monitor": key}).train()
    assert not (tmp_path / "last.safetensors").exists()


@needs_mpi
@pytest.mark.parametrize("key", ["tags:exact_match", "tags:average_precision", "size:r2"])
def test_ranks_merge_their_shards_also_after_resuming(tmp_path, key):
    model = write_model(tmp_path, "size", "tags")
    keys = settings(monitor=key, test_set__type="numpy", test_set__path=tmp_path / "valid.npz")
    train = 2, "train", model, *keys, "--json", "--resume"
    mpiexec((*train, "--epochs", 7))
    result = mpiexec(train).json
    expected = get_value(nntrainer("eval", model, "--json").json, key)
    assert get_value(result["best_valid"], key) == pytest.approx(expected)
    assert result["best_test"] == result["best_valid"]


def test_a_table_s_errors_are_monitored_in_the_units_of_its_label(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(80, 2))
    rows = np.column_stack([inputs, 1000 * inputs[:, 0] ** 2])
    np.savetxt(tmp_path / "t.csv", rows, "%g", ",", header="a,b,price", comments="")
    nntrainer("init", tmp_path / "t.csv", "--label", "price", "-o", tmp_path / "project")
    model = tmp_path / "project" / "model.ini"
    result = nntrainer("train", model, "--epochs", 2, "--json", *settings(monitor="mae")).json
    assert 100 < result["best_valid"]["mae"] == pytest.approx(nntrainer("eval", model, "--json").json["mae"])


def test_cached_features_give_the_same_values_and_the_plot_has_them(tmp_path):
    train = "train", write_model(tmp_path, "kind"), "--json", *settings(monitor="macro_f1", freeze="body")
    expected = get_values(nntrainer(*train).json["history"], "macro_f1")
    result = nntrainer(*train, *settings(cache_features=True), "--plot", tmp_path / "plot.svg").json
    assert get_values(result["history"], "macro_f1") == expected
    assert "macro_f1" in (tmp_path / "plot.svg").read_text()


def test_a_language_model_monitors_its_perplexity(tmp_path):
    imported(tmp_path, "llama")
    model = tuning(tmp_path, lora_rank=2, epochs=2, monitor="perplexity")
    keys = settings(valid_set__type="text", valid_set__path=tmp_path / "chats.jsonl")
    valid = nntrainer("train", model, *keys, "--json").json["valid"]
    assert valid["perplexity"] == pytest.approx(np.exp(valid["loss"]))
    assert valid["perplexity"] == pytest.approx(nntrainer("eval", model, *keys, "--json").json["perplexity"])


def test_a_history_keeps_a_negative_or_undefined_value():
    valid = [
        Metrics(1, 5, {"kappa": -1.0}, selection=Selection("kappa", (-1, -1))),
        Metrics(2, 5, selection=Selection("kappa", (-9, -2))),
    ]
    history = History(EpochRecord(n, n, Metrics(1, 5), each) for n, each in enumerate(valid, 1))
    restored = [record.valid for record in pickle.loads(pickle.dumps(history))]
    assert restored == valid
    assert [each.selection for each in restored] == [each.selection for each in valid]


def test_a_result_has_none_for_another_task_s_metric_and_rejects_a_misspelt_one():
    result = Metrics(1, 5, {"mae": 0.5})
    assert (result.mae, result.accuracy) == (0.5, None)
    with pytest.raises(AttributeError, match="no metric 'mea'; this result has: loss, mae"):
        _ = result.mea
