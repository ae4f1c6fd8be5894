"""Kernel tests for the OpenCL engine beyond those of tests/engines/native. on_device.py says how to run them."""

import itertools

import numpy as np
import pytest

from nntrainer_cli.engines.gpu import tiles
from nntrainer_cli.ops.activation import LogSoftmax, LogSoftmaxGradient
from nntrainer_cli.ops.arithmetic import Power, RoundToHalf, Unary, UnaryGradient
from nntrainer_cli.ops.attention import HeadMix, HeadScores, MaskedSoftmax
from nntrainer_cli.ops.channels_last import Geometry, Pool
from nntrainer_cli.ops.control import GradientFactor, TotalLoss
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.half import CastFromHalf
from nntrainer_cli.ops.knn import CentroidScores, ClassSums, UpdateCentroids
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.loss import Loss, RowWeights
from nntrainer_cli.ops.pooling import GlobalMaxPool, GlobalMaxPoolGradient
from nntrainer_cli.ops.preprocess import UnitLength, UnitLengthGradient
from nntrainer_cli.ops.selection import Clip, Compare, Where
from nntrainer_cli.ops.vocabulary import TokenLoss, TokenLossGradient
from nntrainer_cli.ops.window import Window
from tests.engines.native import test_convolution
from tests.engines.native.harness import NUMPY, check, engines, normal, run, step


@pytest.mark.parametrize("tiling", tiles.TILINGS, ids=str)
@pytest.mark.parametrize(("transposes", "odd", "splits"), [((False, False), 0, 1), ((True, True), 1, 2)])
@pytest.mark.parametrize("bf16", [False, True])
def test_every_tiling(monkeypatch, tiling, transposes, odd, splits, bf16):
    monkeypatch.setattr(tiles, "choose", lambda *_: (tiling, splits))
    monkeypatch.setattr(tiles, "_CAPACITY_PER_UNIT", 1 << 20)
    m, n, k = tiling.rows + 4 + odd, tiling.columns - 4 + odd, 132 + odd
    a, b = normal(m, k), normal(k, n, seed=1)
    check(
        MatMul(*transposes, bf16),
        *(x.T.copy() if transposed else x for x, transposed in zip((a, b), transposes, strict=True)),
        normal(n),
    )


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(Window((3, 3), (2, 2), (1, 1, 1, 1)), 2, (5, 6), 8, 12),
        Geometry(
            Window((3, 4), (2, 4), (2, 0, 1, 3), (2, 6)), 1, (6, 17), 5, 7
        ),  # stride and dilation share a factor
        Geometry(Window((1, 2), (3, 3)), 2, (2, 7), 8, 16, groups=2),  # pixels that no window reaches
        Geometry(Window((3, 3), (2, 2), (0, 1, 0, 1)), 2, (6, 9), 3, 3),
    ],
)
def test_convolution_with_strides(geometry):
    for test in (
        test_convolution.test_forward,
        test_convolution.test_input_gradient,
        test_convolution.test_filter_gradient,
    ):
        test("", geometry)


def test_average_of_whole_images():
    x = normal(3, 31, 29, 5) + 1
    pool = Pool(Geometry(Window((31, 29)), 3, (31, 29), 5, 5), average=True)
    check(pool, x, expected=[x.mean((1, 2), np.float64, keepdims=True), None])


def test_permutations_of_five_axes():
    check(Permute((4, 2, 0, 3, 1)), normal(2, 3, 4, 5, 3), tolerance=0)


@pytest.mark.parametrize("function", ["sqrt", "sin", "cos", "tan", "exp"])
def test_unary(function):
    x = np.abs(normal(37)) % 1.2 + 0.01
    check(Unary(function), x)
    check(UnaryGradient(function), normal(37, seed=1), x)


def test_power():
    for exponent in (3, -1, 0, 0.5):
        check(Power(exponent), normal(37))


def test_selection():
    a, b = normal(2, 1, 5, 3).round(), normal(1, 4, 5, 1).round()
    for relation in ("equal", "greater", "greater_equal", "less", "less_equal"):
        check(Compare(relation), a, b, tolerance=0)
    check(Where(), a, b, normal(1, 1, 1, 3), tolerance=0)
    check(Where(), (a > 0).astype(np.uint8), None, b, tolerance=0)


def test_clipping():
    check(Clip(-1, np.inf), np.float32([-2, -1, 0.5, np.nan, 7]), tolerance=0)


@pytest.mark.parametrize("shape", [(1, 1), (9, 37), (2, 1100)])
def test_rows(shape):
    x, dy = normal(*shape), normal(*shape, seed=1)
    check(LogSoftmax(), 30 * x)
    check(LogSoftmaxGradient(), dy, *run(NUMPY, LogSoftmax(), x))
    x[0] = 0
    check(UnitLength(0.0), x)
    check(UnitLengthGradient(0.1), dy, *run(NUMPY, UnitLength(0.1), x))


def test_global_maximum_with_ties():
    x = normal(3, 2, 7, 5).round()
    check(GlobalMaxPoolGradient(), x, *run(NUMPY, GlobalMaxPool(), x), normal(3, 2, 1, 1))
    x[1, 1, 3, 3] = np.nan
    check(GlobalMaxPool(), x, tolerance=0)


def test_halves_and_token_losses_that_are_few_enough_for_oclgrind():
    check(RoundToHalf(), normal(37), tolerance=0)
    check(CastFromHalf(), normal(37).astype(np.float16), np.array([0.25]), tolerance=0)
    check(TokenLoss(), normal(301, 2) + np.float32([3, 0]))
    check(TokenLossGradient(), normal(5, 2), np.array([0.25]))


def test_embedding():
    check(Lookup(strict=True), np.int32([[10, 0, 3], [3, 10, 7]]), normal(11, 45), None, tolerance=0)


def test_centroids():
    x, labels, seen = normal(19, 13), normal(19, 5).round(), np.float32([2, 0, 1, 0, 7])
    labels[:, 3] = -9
    check(ClassSums(), x, labels)
    check(UpdateCentroids(), *run(NUMPY, ClassSums(), x, labels), normal(5, 13), seen)
    check(CentroidScores(), x, normal(5, 13), seen + 1)
    assert all(run(engine, CentroidScores(), x, normal(5, 13), seen)[0][0, 1] < -3e38 for engine in engines())


def test_row_weights():
    check(RowWeights(), np.int32([[2], [0], [1]]), normal(3), tolerance=0)
    check(RowWeights(), np.abs(normal(7, 1, 3)), np.abs(normal(3)))
    check(RowWeights(), np.abs(normal(7, 1)) % 1, np.abs(normal(2)))


def test_a_loss_of_many_groups():
    check(Loss("mse"), normal(5003), normal(5003, seed=1), None)


@pytest.mark.parametrize("depth", [3, 4])
def test_attention_in_parts(depth):
    q, k, weights = normal(2, 5, 3 * depth), normal(2, 7, 3 * depth, seed=1), normal(2, 3, 5, 7)
    check(HeadScores(3, 0.5), q, k)
    check(HeadMix(0.5), weights, k)
    check(HeadMix(transposed=True), weights, q)


def test_attention_weights():
    weights, mask = normal(2, 3, 5, 7), np.where(normal(2, 1, 5, 7) > 0, np.float32(-np.inf), 0)
    for causal, given in itertools.product((False, True), (None, mask)):
        check(MaskedSoftmax(causal), weights, given)


def test_doubles_keep_their_digits_and_their_range():
    for terms in (
        [1 + 2**-50, -1, 2**-51],
        [1e300, -3e299],
        [-1e-300, 0],
        [np.inf, 1],
        [np.inf, -np.inf],
        [],
    ):
        scalars = [np.array([term], np.float64) for term in terms]
        for engine in engines():
            [total] = run(engine, TotalLoss((1.0,) * len(terms), guarded=False), *scalars)
            np.testing.assert_allclose(total, sum(terms), rtol=3e-16)
    check(GradientFactor(5.0), step(), np.array([1e60]))
