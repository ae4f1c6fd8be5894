"""`Model.learn` on trained weights: it must not forget, and it must adapt."""

import csv

import numpy as np
import pytest

from nntrainer_cli import BudgetError, Model
from tests.layers.cases import section
from tests.support import ROOT, write_ini

PUMPS = ROOT / "datasets/pumps"
FEATURES = ["vibration_x", "vibration_y", "pressure"]


def read_windows(*paths):
    """Return windows of [32, features] in a fixed random order, and their conditions."""
    pumps = {}
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            pumps.setdefault((row["pump"], row["condition"]), []).append(
                [float(row[name]) for name in FEATURES]
            )
    samples = [
        (rows[i : i + 32], key[1]) for key, rows in pumps.items() for i in range(0, len(rows) - 31, 16)
    ]
    order = np.random.default_rng(0).permutation(len(samples))
    windows, conditions = zip(*samples, strict=True)
    return np.array(windows)[order], np.array(conditions)[order]


STREAM, HELD_OUT = read_windows(*sorted(PUMPS.glob("logs/*.csv"))), read_windows(PUMPS / "test.csv")


@pytest.fixture(scope="module")
def load_pumps(tmp_path_factory):
    best = {"model.save_best_path": tmp_path_factory.mktemp("pumps") / "best.safetensors"}
    Model.load(ROOT / "configs/pumps.ini", best, threads=1).train()

    def load(batch_size, updates="guarded", **options):
        overrides = best | {"model.batch_size": batch_size, "model.online_updates": updates}
        return Model.load(ROOT / "configs/pumps.ini", overrides, threads=1, **options)

    return load


def measure_accuracy(model, shift=lambda windows: windows):
    stored = model.preprocessing
    inputs = ((shift(HELD_OUT[0]) - stored["mean"]) / stored["std"]).transpose(0, 2, 1)
    return np.mean(np.array(stored["classes"])[model.infer(inputs).argmax(axis=3).ravel()] == HELD_OUT[1])


@pytest.mark.parametrize(("condition", "batch_size"), [("healthy", 1), ("healthy", 4), ("bearing", 1)])
def test_a_stream_of_one_class_keeps_the_accuracy(load_pumps, condition, batch_size):
    model, windows = load_pumps(batch_size), STREAM[0][STREAM[1] == condition]
    before = measure_accuracy(model)
    for update_count in (10, 200):
        stream = np.resize(windows, (update_count * batch_size, 32, 3))
        model.learn(stream, [condition] * len(stream))
        assert measure_accuracy(model) > before - 0.02 > 0.9


def test_plain_updates_forget(load_pumps):
    model = load_pumps(4, "plain")
    model.learn(STREAM[0][STREAM[1] == "healthy"][:40], ["healthy"] * 40)
    assert measure_accuracy(model) < 0.8


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "shift", [lambda x: x * [0.4, 0.4, 1], lambda x: x + np.array([2, 2, 0])], ids=["gain", "offset"]
)
def test_most_accuracy_is_regained_after_a_shift(load_pumps, shift, batch_size):
    model = load_pumps(batch_size)
    original, shifted = measure_accuracy(model), measure_accuracy(model, shift)
    model.learn(shift(STREAM[0][:400]), STREAM[1][:400])
    assert original - shifted > 0.1
    assert measure_accuracy(model, shift) - shifted > 0.6 * (original - shifted)


def test_a_budget_changes_no_weight(load_pumps):
    with pytest.raises(BudgetError):
        load_pumps(4, memory_budget="1MiB").learn(STREAM[0][:4], STREAM[1][:4])
    models = load_pumps(4), load_pumps(4, memory_budget="8GiB")
    for model in models:
        model.learn(STREAM[0][:40] + 1, STREAM[1][:40])
    np.testing.assert_equal(*(model.get_weights() for model in models))


def test_running_statistics_change_in_train_and_not_in_learn(tmp_path):
    text = section("model", "loss=cross batch_size=4") + section("optimizer", "type=adam")
    text += section("norm", "type=batch_normalization input_shape=1:1:3")
    text += section("out", "type=fully_connected unit=2 activation=softmax")
    model = Model.load(write_ini(tmp_path, text), threads=1)
    inputs, labels = np.random.default_rng(0).normal(2, 1, (8, 3)), np.arange(8) % 2
    for _ in range(2):
        initial = model.get_weights()
        model.train(inputs, labels, epochs=1)
        trained = model.get_weights()
        model.learn(inputs, np.eye(2)[labels])
        learned = model.get_weights()
        assert (trained["norm:moving_mean"] != initial["norm:moving_mean"]).all()
        assert (learned["norm:moving_mean"] == trained["norm:moving_mean"]).all()
        assert (learned["out:weight"] != trained["out:weight"]).all()


def test_a_regression_ignores_a_narrow_stream_and_adapts_to_an_offset(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 2))
    y = 50 + 10 * (x[:, 0] - x[:, 1] + generator.normal(0, 0.4, 600))
    np.savetxt(tmp_path / "t.csv", np.c_[x, y], delimiter=",", header="a,b,y", comments="")
    text = section("model", "loss=mse batch_size=4 epochs=5") + section(
        "optimizer", "type=adam learning_rate=0.003"
    )
    text += section("train_set", "type=csv path=t.csv label=y normalize=true normalize_labels=true")
    text += section("hidden", "type=fully_connected unit=32 activation=relu input_shape=1:1:2")
    model = Model.load(write_ini(tmp_path, text + section("out", "type=fully_connected unit=1")), threads=1)
    model.train()

    def measure_r2(inputs):
        return 1 - np.mean(([each["outputs"][0] for each in model.predict(inputs)] - y) ** 2) / y.var()

    original, shifted = measure_r2(x), measure_r2(x + np.array([1.5, 0]))
    model.learn(np.tile(x[y > 60], (5, 1)), np.tile(y[y > 60], 5))
    assert measure_r2(x) > original - 0.02 > 0.85
    model.learn(x + np.array([1.5, 0]), y)
    assert measure_r2(x + np.array([1.5, 0])) - shifted > 0.8 * (original - shifted)


def test_sgd_with_a_high_rate_keeps_the_accuracy(tmp_path):
    data = np.load(ROOT / "datasets/fashion/valid.npz")
    order = np.random.default_rng(0).permutation(len(data["y"]))
    images = data["x"][order].reshape(-1, 28, 28)[:, ::2, ::2].reshape(-1, 196) / 255
    classes = data["y"][order]
    text = section("model", "loss=cross batch_size=32 epochs=20")
    text += section("optimizer", "type=sgd learning_rate=0.05 momentum=0.9")
    text += section("hidden", "type=fully_connected unit=64 input_shape=1:1:196")
    text += section("norm", "type=batch_normalization momentum=0.9 activation=relu")
    text += section("out", "type=fully_connected unit=10 activation=softmax")
    model = Model.load(write_ini(tmp_path, text), threads=1)
    model.train(images[:400], classes[:400])
    before = model.evaluate(images[600:], classes[600:]).accuracy
    stream = np.r_[400:600, np.flatnonzero(classes[:600] == 6)]
    model.set_batch_size(1).learn(images[stream], np.eye(10)[classes[stream]])
    assert model.evaluate(images[600:], classes[600:]).accuracy > before - 0.02 > 0.6
