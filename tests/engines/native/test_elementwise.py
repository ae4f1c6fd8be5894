import itertools

import numpy as np
import pytest

from nntrainer_cli.ops.activation import (
    FUNCTIONS,
    Activation,
    ActivationGradient,
    LogSoftmax,
    LogSoftmaxGradient,
    Softmax,
    SoftmaxGradient,
)
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.elementwise import Add, Affine, Permute
from nntrainer_cli.ops.random import Noise
from tests.engines.native.harness import NUMPY, check, engines, normal, run, step

CORNERS = np.array([0, 1e-20, 1e-4, 0.5, 3, 6, 20, 50, 85, 100, 1e4], np.float32)
POINTS = np.concatenate([CORNERS, -CORNERS, 3 * normal(1001)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation_is_accurate_element_by_element(name):
    function = FUNCTIONS[name]
    value = function.value(POINTS.astype(float))
    saved = value.astype(np.float32) if function.derivative_takes_output else POINTS
    derivative = function.derivative(saved.astype(float))
    for engine in engines():
        np.testing.assert_allclose(run(engine, Activation(name), POINTS)[0], value, rtol=2e-6, atol=2e-7)
        [dx] = run(engine, ActivationGradient(name), np.ones_like(saved), saved)
        np.testing.assert_allclose(dx, derivative, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activation_keeps_nan(name):
    check(Activation(name), np.array([1, np.nan, -1], np.float32))


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "elu"])
def test_tails_keep_their_relative_accuracy(name):
    x = np.array([-np.inf, -80, -30, -1e-3, -1e-10, 1e-10, 1e-3, 30, np.inf], np.float32)
    for engine in engines():
        np.testing.assert_allclose(
            run(engine, Activation(name), x)[0], FUNCTIONS[name].value(x.astype(float)), 1e-6
        )


@pytest.mark.parametrize("count", [1, 19, 20011])
def test_sweeps(count):
    x, other = normal(count), normal(count, seed=1)
    check(Add(), x, other, tolerance=0)
    check(Affine(0.3, -2), x)
    check(Activation("relu"), x, tolerance=0)
    check(ActivationGradient("tanh"), x, other)


@pytest.mark.parametrize("shape", [(1, 1), (3, 10), (2, 5, 37), (67, 130)])
def test_softmax(shape):
    x = 30 * normal(*shape) - 200
    x[..., 1::3] = -np.inf
    check(Softmax(), x)
    check(SoftmaxGradient(), normal(*shape), run(NUMPY, Softmax(), x / 30)[0])


@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("shape", [(3, 7), (5, 4099)])
def test_dropout_draws_the_numbers_of_numpy(rate, shape):
    now = step(iteration=7, first_sample=2_000_003, seed=2**40 + 5)
    check(Dropout(rate, Noise(0xFEDCBA98, shape[0])), normal(*shape), now, tolerance=0)


@pytest.mark.parametrize(
    "shape", [(70, 259), (3, 1, 1), (2, 35, 18), (3, 17, 2, 19), (2, 1, 5, 33), (5, 9, 23, 17)]
)
def test_permute(shape):
    x = normal(*shape)
    for axes in itertools.permutations(range(len(shape))):
        check(Permute(axes), x, tolerance=0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2, 19), (70, 259)])
def test_log_softmax(shape):
    x = normal(*shape) * 8
    x[0] = x[0].round()  # ties
    x[-1, ..., 0] += 60  # a certainty, whose logarithm is tiny
    (y,) = run(NUMPY, LogSoftmax(), x)
    check(LogSoftmax(), x, medians=0)
    check(LogSoftmaxGradient(), normal(*shape, seed=1), y)
