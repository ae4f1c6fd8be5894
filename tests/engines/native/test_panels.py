"""Weights that are stored in panels give the same bits as those that are not."""

from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.ops.channels_last import Convolve, Geometry
from nntrainer_cli.ops.fused import FusedMatMul
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import engines, normal, run

pytestmark = pytest.mark.on_host("only the native engine has panels")
SAME = Window((3, 3), padding=(1, 1, 1, 1))


def in_panels(w, columns):
    return w.reshape(-1, w.shape[-1] // columns, columns).transpose(1, 0, 2).reshape(w.shape).copy()


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 128, 5),
        (1, 512, 785),
        (2, 192, 3000),
        (16, 512, 1153),
        (49, 1152, 300),
        (128, 256, 1024),
        (301, 320, 270),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(m, n, k, activation, transposed):
    a, b, others = normal(m, k), normal(k, n, seed=1), (normal(n), normal(m, n, seed=2), None)
    for engine in engines():
        kernels = [
            FusedMatMul(MatMul(False, transposed, panel=each), activation)
            for each in (0, engine.panel_columns)
        ]
        stored = b.T.copy() if transposed else b
        [plain] = run(engine, kernels[0], a, stored, *others)
        [panelled] = run(
            engine, kernels[1], a, in_panels(b, engine.panel_columns).reshape(stored.shape), *others
        )
        np.testing.assert_array_equal(panelled, plain, engine.describe())


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(Window((1, 1)), 2, (9, 7), 290, 128),
        Geometry(SAME, 1, (3, 4), 150, 192),
        Geometry(Window((3, 3), (2, 2), (1, 1, 1, 1)), 2, (25, 24), 35, 320),
        Geometry(Window((1, 1), (2, 2)), 3, (14, 14), 300, 128),
        Geometry(SAME, 1, (14, 14), 150, 192),
        Geometry(SAME, 1, (8, 8), 70, 128),
        Geometry(SAME, 3, (23, 21), 17, 128),
    ],
)
def test_convolution(geometry):
    x, w = normal(*geometry.shape(of_x=True)), normal(*geometry.filter_shape, seed=1)
    others = (*normal(2, geometry.filters), normal(*geometry.shape(of_x=False)), None)
    for engine in engines():
        kernel, columns = Convolve(geometry, relu=True), engine.panel_columns
        [plain] = run(engine, kernel, x, w, *others)
        [panelled] = run(engine, replace(kernel, panel=columns), x, in_panels(w, columns), *others)
        np.testing.assert_array_equal(panelled, plain, engine.describe())


@pytest.mark.parametrize("kind", ["rnn", "lstm", "gru", "gru\nreset_after = false"])
def test_recurrent_layers(tmp_path, kind):
    file = tmp_path / "model.ini"
    file.write_text(NETWORK.partition("[x]")[0] + f"[cell]\ninput_shape = 1:5:7\nunit = 128\ntype = {kind}")
    trained, model = (Model.load(file, engine="native").compile(training=flag) for flag in (True, False))
    assert len(model._run.plan.compile_options.parameters.panelled) == (1 if "reset_after" in kind else 2)
    for samples in (3, 1):
        x = normal(samples, 1, 5, 7)
        np.testing.assert_array_equal(model.infer(x), trained.infer(x))


NETWORK = """
[Model]
type = NeuralNetwork
loss = mse
batch_size = 3
[Optimizer]
type = sgd
learning_rate = 0.1
[x]
type = input
input_shape = 3:6:6
[first]
type = conv2d
filters = 128
kernel_size = 3,3
padding = same
activation = relu
[wide]
type = conv2d
filters = 256
kernel_size = 3,3
padding = same
[grouped]
type = conv2d
filters = 128
kernel_size = 1,1
groups = 2
[flat]
type = flatten
[hidden]
type = fully_connected
unit = 192
activation = tanh
[turned]
type = linear
unit = 128
[last]
type = fully_connected
unit = 10
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.ini").write_text(NETWORK)
    return tmp_path / "model.ini"


def panelled(model):
    return {name.partition(":")[0] for name in model._run.plan.compile_options.parameters.panelled}


def test_a_model_that_only_predicts_has_the_weights_and_answers_of_one_that_trains(file):
    trained, x = Model.load(file, engine="native"), normal(7, 3, 6, 6)
    trained.save(file.with_name("trained.safetensors"))
    model = Model.load(file, engine="native", seed=1).compile(training=False).initialize()
    model.load_weights(file.with_name("trained.safetensors"))
    assert (panelled(trained), panelled(model)) == (set(), {"first", "wide", "hidden", "turned"})
    for size in (3, 1, 16):
        expected = trained.set_batch_size(size).infer(x)
        np.testing.assert_array_equal(model.set_batch_size(size).infer(x), expected)
    np.testing.assert_equal(model.get_weights(), trained.get_weights())


def test_panels_are_read_from_their_file_under_a_budget(file):
    file.write_text(NETWORK + "".join(f"[more{i}]\ntype = fully_connected\nunit = 1024\n" for i in range(6)))
    free, x = Model.load(file, engine="native").compile(training=False), normal(3, 3, 6, 6)
    free.save(file.with_name("free.safetensors"))
    tight = Model.load(file, engine="native", seed=1).compile(training=False)
    tight._run.move_to(tight._run.plan.smallest())
    tight.load_weights(file.with_name("free.safetensors"))
    assert "more3" in panelled(tight)
    assert "more3:weight" in {buffer.name for buffer in tight._run.plan.layout.strategy.off_arena}
    np.testing.assert_array_equal(tight.infer(x), free.infer(x))


def test_a_regularised_weight_is_scored_as_in_training(file):
    keys = {"hidden.weight_regularizer": "l2norm", "hidden.weight_regularizer_constant": 0.1}
    trained, model = (
        Model.load(file, keys, engine="native").compile(training=flag) for flag in (True, False)
    )
    x, y = normal(5, 3, 6, 6), normal(5, 10)
    assert model.evaluate(x, y).loss == trained.evaluate(x, y).loss
    assert "hidden" not in panelled(model)
