import numpy as np
import pytest

from nntrainer_cli.ops.control import (
    GradientFactor,
    GradientOverflowError,
    LossNotFiniteError,
    LossSeed,
    RequireFinite,
    TotalLoss,
)
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.loss import (
    FORMULAS,
    ConstantLoss,
    ConstantLossGradient,
    CountCorrect,
    Loss,
    LossGradient,
    RowWeights,
    SumOfSquares,
)
from tests.engines.native.harness import NUMPY, check, engines, normal, run, step


def scalars(*values):
    return [np.array([value], np.float64) for value in values]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("shape", [(1, 2), (7, 10), (3, 41, 67)])
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_and_its_gradient(formula, shape, weighted):
    x, label = 4 * normal(*shape), np.maximum(normal(*shape, seed=1), 0)
    x = np.abs(x) if formula == "kld" else x
    weights = np.abs(normal(x.size // shape[-1], 1)) if weighted else None
    check(Loss(formula), x, label, weights)
    check(LossGradient(formula), x, label, weights, *scalars(0.125))


@pytest.mark.parametrize("formula", FORMULAS)
def test_nan_reaches_the_loss(formula):
    x = np.abs(normal(3, 21))
    x[1, 20] = np.nan
    for engine in engines():
        assert np.isnan(run(engine, Loss(formula), x, np.zeros_like(x), None)[0])


def test_a_hopeless_prediction_is_capped():
    check(Loss("cross_softmax"), np.array([[500, -500]], np.float32), np.array([[0, 1]], np.float32), None)


@pytest.mark.parametrize("shape", [(50, 1), (64, 3), (700, 19)])
def test_count_correct_breaks_ties_as_numpy_does(shape):
    output = normal(*shape).round()
    label = np.where(normal(*shape, seed=1) > 1, 1, output).astype(np.float32)
    output[::7, -1] = np.nan
    check(CountCorrect(), output, label, tolerance=0)


@pytest.mark.parametrize("count", [1, 20011])
def test_sum_of_squares_does_not_overflow(count):
    check(SumOfSquares(), normal(count) * 1e25, tolerance=1e-12)


def test_scalars():
    check(TotalLoss((0.5, 3.0), guarded=True), *scalars(3, 7))
    check(LossSeed(10.0), step(samples=4, loss_scale=256))
    for limit, squares in [(0, []), (0.5, [9, 16]), (50, [9, 16])]:
        check(GradientFactor(limit), step(loss_scale=2), *scalars(*squares), tolerance=1e-14)


def test_guards_raise_what_the_numpy_engine_raises():
    for engine in engines():
        assert np.isinf(run(engine, TotalLoss((1.0,), guarded=False), *scalars(np.inf))[0])
        with pytest.raises(LossNotFiniteError):
            run(engine, TotalLoss((1.0, 1.0), guarded=True), *scalars(1, np.nan))
        with pytest.raises(GradientOverflowError):
            run(engine, RequireFinite(), *scalars(1, np.inf, 1))


@pytest.mark.parametrize("shape", [(1, 2), (7, 10), (3, 41, 67)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_class_ids_give_the_bits_of_one_hot_rows(shape, smoothing):
    x, weights = 4 * normal(*shape), np.abs(normal(np.prod(shape[:-1]), 1))
    classes = np.random.default_rng(0).integers(shape[-1], size=(*shape[:-1], 1), dtype=np.int32)
    one_hot = (classes == np.arange(shape[-1])).astype(np.float32)
    for engine in (NUMPY, *engines()):
        [shares] = run(engine, Affine(1 - smoothing, smoothing / shape[-1]), one_hot)
        for kernel, more in ((Loss, []), (LossGradient, scalars(0.125))):
            expected = run(engine, kernel("cross_softmax"), x, shares, weights, *more)
            actual = run(engine, kernel("cross_softmax", smoothing), x, classes, weights, *more)
            assert actual[0].tobytes() == expected[0].tobytes()
        assert run(engine, CountCorrect(), x, classes) == run(engine, CountCorrect(), x, one_hot)


def test_constant_loss():
    x, now = normal(3, 1, 2, 19), step(samples=7)
    check(ConstantLoss(), x, now, tolerance=0)
    check(ConstantLossGradient(), x, now, np.array([0.3]), tolerance=0)


def test_a_total_of_nothing():
    check(TotalLoss((), guarded=True), tolerance=0)


@pytest.mark.parametrize("width", [1, 2, 19])
def test_row_weights(width):
    weights = np.abs(normal(max(2, width)))
    check(RowWeights(), np.abs(normal(5, 1, 3, width)) / 4, weights)
    check(
        RowWeights(), np.arange(15, dtype=np.int32).reshape(5, 1, 3, 1) % weights.size, weights, tolerance=0
    )
