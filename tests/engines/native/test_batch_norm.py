"""Batch normalisation in C against the NumPy kernels."""

import numpy as np
import pytest

from nntrainer_cli.ops.batch_norm import (
    Moments,
    Normalize,
    NormalizeGradient,
    NormalizeSums,
    StoredMoments,
    UpdateMoving,
    mean_and_variance,
)
from nntrainer_cli.ops.convolution import ChannelSum
from nntrainer_cli.ops.fused import FoldNormalization, FusedNormalize
from tests.engines.native.harness import NUMPY, check, engines, normal, run

each_case = pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 1, 1, 1), 3), ((7, 13, 11, 37), 3), ((3, 5, 33, 41), 1), ((6, 4, 3, 2), 0), ((9, 19, 1, 1), 1)],
)


@each_case
def test_forward(shape, axis):
    x, residual = normal(*shape) + 1, normal(*shape, seed=1)
    gamma, beta = normal(2, shape[axis])
    check(Moments(axis), x)
    check(ChannelSum(), x)
    inputs = x, *run(NUMPY, Moments(axis), x), gamma, beta
    check(Normalize(axis, 1e-3, True), *inputs)
    (y,) = run(NUMPY, Normalize(axis, 1e-3, True), *inputs)
    check(FusedNormalize(axis, 1e-3, relu=True), *inputs, residual, expected=[np.maximum(y + residual, 0)])
    capped = FusedNormalize(axis, 1e-3, relu=True, capped=True)
    check(capped, *inputs, 5 * residual, expected=[np.clip(y + 5 * residual, 0, 6)])


@each_case
def test_backward(shape, axis):
    x, dy, gamma = normal(*shape) + 1, normal(*shape, seed=1), normal(shape[axis])
    (moments,) = run(NUMPY, Moments(axis), x)
    check(NormalizeSums(axis, 1e-3), dy, x, moments)
    *_, sums = run(NUMPY, NormalizeSums(axis, 1e-3), dy, x, moments)
    check(NormalizeGradient(axis, 1e-3), dy, moments, gamma, x, sums)
    check(NormalizeGradient(axis, 1e-3), dy, moments, gamma, None, None)


@pytest.mark.parametrize("axis", [1, 3])
def test_variance_survives_a_large_mean(axis):
    x = normal(16, 9, 31, 5) + 10_000
    expected = x.var(axis=tuple({0, 1, 2, 3} - {axis}), dtype=np.float64)
    for engine in engines():
        _, variance = mean_and_variance(*run(engine, Moments(axis), x))
        np.testing.assert_allclose(variance, expected, rtol=1e-5)


def test_moving_statistics():
    mean, variance = normal(21), normal(21, seed=1) ** 2
    check(StoredMoments(), mean, variance)
    check(UpdateMoving(0.9), *run(NUMPY, Moments(1), normal(5, 21, 2, 2)), mean, variance)


@pytest.mark.parametrize("biased", [False, True])
def test_folding(biased):
    mean, deviation, gamma, beta, bias = normal(5, 21)
    scale = gamma / np.sqrt(deviation**2 + 1e-3)
    expected = [scale, (bias * biased - mean) * scale + beta]
    inputs = mean, deviation**2, gamma, beta, bias if biased else None
    check(FoldNormalization(1e-3), *inputs, expected=expected)
