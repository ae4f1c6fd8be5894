import tracemalloc

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from nntrainer_cli.memory import tensor_pool
from nntrainer_cli.training.data_loader import SyntheticDataLoader
from tests.samples import MODEL, model_with_data, samples
from tests.support import ROOT, run_of, write_ini


@pytest.fixture
def model(tmp_path, engine):
    return Model.load(write_ini(tmp_path, MODEL), engine=engine)


def assert_same_weights(first, second):
    np.testing.assert_equal(first.get_weights(), second.get_weights())


def test_it_learns_and_predicts(model):
    inputs, classes = samples(203)
    result = model.compile().initialize().allocate().train(inputs, classes, epochs=10)
    assert (result.steps, result.train.samples) == (510, 203)
    inputs, classes = samples(50, seed=1)
    outputs = model.infer(inputs)
    assert outputs.shape == (50, 1, 1, 3)
    assert (
        np.mean(outputs[:, 0, 0].argmax(axis=1) == classes) == model.evaluate(inputs, classes).accuracy > 0.85
    )


def test_repeated_predictions_follow_every_change(model):
    inputs = samples(4)[0].astype(np.float32)
    first = model.infer(inputs)
    np.testing.assert_array_equal(model.infer(inputs), first)
    model.set_weights({name: 0 * values for name, values in model.get_weights().items()})
    for _ in range(2):
        np.testing.assert_allclose(model.infer(inputs), 1 / 3, 1e-6)
    model.set_batch_size(2).infer(inputs)
    assert model._started.plan.workload.rows == 2


def test_the_batch_size_is_set_only_after_initialize(model):
    with pytest.raises(InputError, match="initialize"):
        model.compile().set_batch_size(8)
    with pytest.raises(InputError, match="from 1"):
        model.initialize().set_batch_size(-1)


def test_weights_and_optimizer_state_survive_a_new_batch_size(model, tmp_path, engine):
    unbroken = Model.load(tmp_path / "model.ini", engine=engine)
    unbroken.train(*samples(16), epochs=2)
    model.train(*samples(16), epochs=1)
    small = model.memory_report().arena_bytes
    assert model.set_batch_size(4096).allocate().memory_report().arena_bytes > small
    model.infer(samples(70)[0])
    model.set_batch_size(4).train(*samples(16), epochs=1)
    assert_same_weights(model, unbroken)


def test_allocating_again_needs_no_new_plan(model, monkeypatch):
    inputs = samples(8)[0]
    before = model.infer(inputs)
    monkeypatch.setattr(tensor_pool, "lifespans", None)
    np.testing.assert_array_equal(model.deallocate().allocate().infer(inputs), before)


@pytest.mark.parametrize("name", ["weights.bin", "weights.safetensors"])
def test_save_and_load(model, tmp_path, engine, name):
    model.train(*samples(8))
    model.save(tmp_path / name)
    loaded = (
        Model.load(tmp_path / "model.ini", engine=engine)
        .compile(training=False)
        .load_weights(tmp_path / name)
    )
    assert_same_weights(model, loaded)


def test_a_new_input_size_where_the_weights_allow_it(tmp_path, engine):
    text = MODEL.replace("1:1:6", "1:5:6").replace(
        "fully_connected\nunit = 8\nactivation = relu", "lstm\nunit = 8"
    )
    model = Model.load(write_ini(tmp_path, text), engine=engine)
    model.train(np.ones((4, 5, 6)), [0, 1, 2, 0])
    longer = Model.load(tmp_path / "model.ini", {"in.input_shape": "1:9:6"}, engine=engine).set_weights(
        model.get_weights()
    )
    inputs = np.random.default_rng(0).normal(size=(3, 9, 6))
    np.testing.assert_array_equal(model.set_input_shape((1, 9, 6)).infer(inputs), longer.infer(inputs))
    with pytest.raises(InputError, match="hidden:weight_ih"):
        model.set_input_shape((1, 9, 7))
    np.testing.assert_array_equal(model.infer(inputs), longer.infer(inputs))


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (np.zeros((4, 3, 2)), [0] * 4, r"shape 1:1:6, not \(3, 2\)"),
        (np.zeros((4, 6)), np.zeros((4, 10)), r"shape 1:1:3, not \(10,\)"),
        (np.zeros((4, 6)), [0, 1, 2, 3], "from 0 to 2"),
        (np.zeros((4, 6)), [0, 1], "2 samples"),
        ([np.zeros((4, 6))] * 2, [0] * 4, "takes 1 input"),
        (np.zeros((4, 6)), None, "both"),
    ],
)
def test_wrong_arrays(model, inputs, labels, message):
    with pytest.raises(InputError, match=message):
        model.train(inputs, labels)


def test_labels_without_a_loss(tmp_path):
    model = Model.load(write_ini(tmp_path, MODEL.replace("loss = cross", "")))
    with pytest.raises(InputError, match="no loss"):
        model.train(*samples(4))
    assert model.infer(samples(4)[0]).shape == (4, 1, 1, 3)


def test_data_sections_and_seeds(tmp_path):
    path = model_with_data(tmp_path, train=10, test=7)
    results = [Model.load(path, seed=seed).train() for seed in (0, 0, 1)]
    assert results[0].test == results[1].test != results[2].test
    assert results[0].test.samples == 7


def test_a_frozen_convolution_and_normalisation_keep_every_byte(tmp_path, engine):
    overrides = {"model.freeze": "conv*, norm*", "model.save_path": tmp_path / "weights.bin"}
    model = Model.load(ROOT / "configs/fashion_cnn.ini", overrides, engine=engine)
    before = model.get_weights()
    model.train(np.random.default_rng(0).random((10, 28, 28)), np.arange(10), epochs=1)
    changed = {
        name.partition(":")[0]
        for name, values in model.get_weights().items()
        if (values != before[name]).any()
    }
    assert changed == {"hidden", "out"}


def test_a_step_allocates_no_tensor(engine):
    run = run_of(ROOT / "configs/fashion_cnn.ini", overrides={"model.batch_size": "128"}, engine=engine)
    program = run.program("train", 128)
    SyntheticDataLoader(0, run.plan.model.signature).fill(program, 0)
    program.run()
    tracemalloc.start()
    program.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < program.inputs[0].nbytes  # the smallest image tensor, a sixteenth of the largest
