"""`Model.train` on iterables of batches, raw rows and data frames, its callbacks, and embeddings."""

import csv
from itertools import count

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nntrainer_cli import InputError, Model, StopTraining, init_model
from tests.support import ROOT, nntrainer, write_ini

PENGUINS = ROOT / "datasets/penguins/penguins.csv"
MLP = """
[Model]
batch_size = 8
epochs = 2
loss = cross
[Optimizer]
type = adam
[LearningRateScheduler]
type = linear
max_learning_rate = 0.01
min_learning_rate = 0.001
[in]
type = input
input_shape = 1:1:5
[hidden]
type = fully_connected
unit = 6
activation = relu
[drop]
type = dropout
dropout_rate = 0.2
[out]
type = fully_connected
unit = 3
activation = softmax
"""
X = np.random.default_rng(0).normal(size=(45, 5)).astype(np.float32)
Y = X[:, :3].argmax(axis=1)


@pytest.fixture
def load_mlp(tmp_path):
    path = write_ini(tmp_path, MLP)
    return lambda overrides=None: Model.load(path, overrides, threads=1)


@pytest.fixture(scope="module")
def species(tmp_path_factory):
    """A model file, and the weights that it has after training on its own file."""
    directory = tmp_path_factory.mktemp("species")
    path = init_model(PENGUINS, directory, label="species", overrides={"model.epochs": 2}).model
    model = load_unsaved(path)
    model.train()
    return path, model


def load_unsaved(path, overrides=None):
    unset = {"model.save_path": None, "model.save_best_path": None}
    return Model.load(path, unset | (overrides or {}), threads=1)


def assert_same_weights(actual, expected):
    for name, values in expected.get_weights().items():
        assert_array_equal(actual.get_weights()[name], values, name)


def split_batches(size):
    return [(X[start : start + size], Y[start : start + size]) for start in range(0, len(X), size)]


@pytest.mark.parametrize("size", [1, 5, 15, 45])
def test_batches_of_any_size_train_as_their_concatenation(load_mlp, size):
    expected, actual = load_mlp(), load_mlp()
    expected_result = expected.train(X, Y, valid=(X[:9], Y[:9]), shuffle=False)
    result = actual.train(split_batches(size), valid=[(X[:4], Y[:4]), (X[4:9], Y[4:9])])
    assert_same_weights(actual, expected)
    assert (result.train, result.valid) == (expected_result.train, expected_result.valid)
    assert actual.evaluate(iter(split_batches(size))) == actual.evaluate(X, Y)


def test_generator_may_reuse_its_buffers(load_mlp):
    def generate_batches():
        inputs, labels = np.empty((3, 5), np.float32), np.empty(3, np.int64)
        for inputs[:], labels[:] in split_batches(3):
            yield inputs, labels

    constant = {"learningratescheduler.decay_steps": 6}
    expected, actual = load_mlp(constant), load_mlp(constant)
    expected.train(X, Y, epochs=1, shuffle=False)
    assert actual.train(generate_batches()).steps == 6
    assert_same_weights(actual, expected)


def test_endless_iterator_is_read_only_as_far_as_steps(load_mlp):
    counter = count()
    assert load_mlp().train(((X[:8], Y[:8]) for _ in counter), steps=7).steps == 7
    assert next(counter) == 7


def test_later_batch_may_have_probabilities(load_mlp):
    batches = [(X[:8], np.eye(3)[Y[:8]]), (X[8:16], np.full((8, 3), 1 / 3))]
    expected, actual = load_mlp(), load_mlp()
    expected.train(*map(np.concatenate, zip(*batches, strict=True)), shuffle=False)
    actual.train(batches)
    assert_allclose(actual.get_weights()["out:weight"], expected.get_weights()["out:weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "has no items"),
        ([X], {}, r"batch 0 \(counting from 0\): expected a pair"),
        ([(X, Y), (X[:, :4], Y)], {}, r"batch 1 .* takes samples of shape 1:1:5"),
        ([(X, Y), (X, np.eye(3)[Y])], {}, "batch 1 .* has other shapes"),
        (iter([(X, Y)]), {"epochs": 3}, "gives one epoch, not 3"),
        ([{"a": 1}], {}, r"the keys of a \[train_set\]"),
        ([(X, Y)], {"on_step": 3}, "on_step must be a function"),
    ],
)
def test_bad_iterable_names_the_cause(load_mlp, batches, options, message):
    with pytest.raises(InputError, match=message):
        load_mlp().train(batches, **options)


def test_iterable_rejects_balanced_class_weights(load_mlp):
    with pytest.raises(InputError, match="cannot be counted"):
        load_mlp({"model.class_weights": "balanced"}).train([(X, Y)])


def test_callbacks_follow_steps_and_epochs_and_change_nothing(load_mlp):
    expected, actual, steps, epochs = load_mlp(), load_mlp(), [], []
    expected.train(X, Y)

    def record_step(record):
        steps.append(record)
        actual.evaluate(X[::-1], Y[::-1])
        return True

    result = actual.train(X, Y, on_step=record_step, on_epoch=epochs.append)
    assert_same_weights(actual, expected)
    assert [(each.epoch, each.steps) for each in steps] == [(1 + n // 6, 1 + n) for n in range(12)]
    assert [each.train for each in epochs] == [each.train for each in result.history]
    assert sum(each.loss * each.samples for each in steps[6:]) / len(X) == pytest.approx(result.train.loss)


@pytest.mark.parametrize(("callback_name", "step_count"), [("on_step", 4), ("on_step", 6), ("on_epoch", 6)])
def test_stopped_run_is_saved_and_resumes_exactly(load_mlp, tmp_path, callback_name, step_count):
    def stop(record):
        if record.steps == step_count:
            raise StopTraining

    saved = {"model.save_path": tmp_path / "last.safetensors"}
    result = load_mlp(saved).train(X, Y, **{callback_name: stop})
    assert (result.steps, result.stopped_early) == (step_count, True)
    expected, actual = load_mlp(), load_mlp(saved)
    expected.train(X, Y)
    actual.train(X, Y, resume=True)
    assert_same_weights(actual, expected)


def test_callback_cannot_change_the_plan(load_mlp):
    model = load_mlp()
    with pytest.raises(InputError, match=r"set_batch_size\(\) cannot be called while train"):
        model.train(X, Y, on_step=lambda _: model.set_batch_size(2))
    assert model.set_batch_size(2).train(X, Y, steps=1).steps == 1


def read_rows():
    return list(csv.DictReader(PENGUINS.read_text().splitlines()))


@pytest.mark.parametrize(
    "create_arguments",
    [
        lambda: [read_rows()],
        lambda: [iter(read_rows())],
        lambda: [pd.read_csv(PENGUINS)],
        lambda: [pd.read_csv(PENGUINS).to_dict("list")],
        lambda: [pd.read_csv(PENGUINS, chunksize=50)],
        lambda: [pd.read_csv(PENGUINS).drop(columns="species"), pd.read_csv(PENGUINS)["species"]],
        lambda: [read_rows(), [row["species"] for row in read_rows()]],
    ],
)
def test_raw_data_trains_and_scores_as_its_file(species, create_arguments):
    path, expected = species
    model = load_unsaved(path, {"train_set.path": "absent.csv"})
    model.train(*create_arguments())
    assert_same_weights(model, expected)
    assert model.preprocessing == expected.preprocessing
    assert model.evaluate(*create_arguments()) == expected.evaluate(PENGUINS)


def test_valid_rows_replace_valid_split(species):
    frame = pd.read_csv(PENGUINS).sample(frac=1, random_state=0)
    result = load_unsaved(species[0]).train(frame[:300], valid=frame[300:])
    assert (result.train.samples, result.valid.samples) == (300, 44)


def test_bad_raw_data_names_the_row(species):
    rows = read_rows()
    rows[40]["body_mass_g"] = "heavy"
    with pytest.raises(InputError, match=r"training rows.*row 41.*body_mass_g"):
        load_unsaved(species[0]).train(rows)
    with pytest.raises(InputError, match="344 rows, but 3 labels"):
        load_unsaved(species[0]).train(pd.read_csv(PENGUINS), ["Adelie"] * 3)
    with pytest.raises(InputError, match="has no column 'species'"):
        load_unsaved(species[0]).train(pd.read_csv(PENGUINS).drop(columns="species"))


def test_texts_with_labels_train_as_their_file(tmp_path):
    frame = pd.read_csv(ROOT / "datasets/reviews/test.csv")[["review", "score"]][:120]
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    path = init_model(tmp_path / "reviews.csv", tmp_path, label="score", overrides={"model.epochs": 1}).model
    expected, actual = load_unsaved(path), load_unsaved(path)
    expected.train()
    actual.train(list(frame["review"]), frame["score"])
    assert_same_weights(actual, expected)


def test_predict_array_has_the_outputs_of_predict(species):
    model, rows = species[1], read_rows()[:20]
    assert_allclose(model.predict_array(rows), [each["outputs"] for each in model.predict(rows)], atol=1e-6)


def test_embed_uses_the_present_weights_and_keeps_the_training_state(load_mlp):
    expected, model = load_mlp(), load_mlp()
    for each in (expected, model):
        each.train(X, Y)
    weights = model.get_weights()
    assert_allclose(
        model.embed(X), (X @ weights["hidden:weight"] + weights["hidden:bias"]).clip(0), atol=1e-6
    )
    for each in (expected, model):
        each.train(X, Y)
    assert_same_weights(model, expected)


HEADS = {
    "neighbours": (
        "[pool]\ntype = pooling2d\npooling = global_average\n[head]\ntype = centroid_knn\nnum_class = 3",
        2,
    ),
    "convolution": (
        "[head]\ntype = conv2d\nfilters = 3\nkernel_size = 1, 1\n"
        "[pool]\ntype = pooling2d\npooling = global_average\nflatten = true\n"
        "[end]\ntype = activation\nactivation = softmax",
        18,
    ),
    "ensemble": (
        "[flat]\ntype = flatten\n[a]\ntype = fully_connected\nunit = 4\n[a2]\ntype = fully_connected\nunit = 3\n"
        "[b]\ntype = fully_connected\nunit = 5\ninput_layers = flat\n[b2]\ntype = fully_connected\nunit = 3\n"
        "[sum]\ntype = addition\ninput_layers = a2, b2\nactivation = softmax",
        9,
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_any_classifier_has_embeddings(tmp_path, name):
    head, width = HEADS[name]
    path = write_ini(tmp_path, f"[Model]\nbatch_size = 2\n[in]\ntype = input\ninput_shape = 2:3:3\n{head}")
    np.save(tmp_path / "x.npy", samples := X.reshape(-1)[:54].reshape(3, 2, 3, 3))
    model = Model.load(path, threads=1).initialize()
    model.save(tmp_path / "w.safetensors")
    options = "--weights", tmp_path / "w.safetensors", "--embeddings", "-o", tmp_path / "e.npy"
    nntrainer("infer", path, tmp_path / "x.npy", *options)
    assert model.embed(samples).shape == (3, width)
    assert_allclose(model.embed(samples), np.load(tmp_path / "e.npy").reshape(3, -1), atol=1e-6)
