"""Pooling against the NumPy kernels."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from nntrainer_cli.ops.channels_last import Geometry, Pool, PoolGradient
from nntrainer_cli.ops.pooling import (
    AveragePool2d,
    AveragePool2dGradient,
    GlobalMaxPool,
    GlobalMaxPoolGradient,
    MaxPool2d,
    MaxPool2dGradient,
)
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import NUMPY, check, engines, normal, run

each_case = pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((3, 6, 8, 12), ((2, 2), (2, 2), (0, 0, 0, 0))),
        ((2, 32, 7, 5), ((2, 2), (2, 2), (0, 0, 0, 0))),
        ((2, 17, 5, 7), ((2, 2), (2, 2), (0, 1, 0, 1))),
        ((5, 35, 13, 11), ((3, 3), (2, 2), (1, 1, 1, 1))),
        ((1, 1, 9, 10), ((1, 2), (3, 4), (0, 0, 1, 0))),
        ((2, 3, 15, 17), ((15, 17), (1, 1), (0, 0, 0, 0))),
    ],
)


def last(image):
    return image.transpose(0, 2, 3, 1)


def geometry_of(shape, settings):
    return Geometry(Window(*settings), shape[0], shape[2:], shape[1], shape[1])


@each_case
def test_average(shape, settings):
    x, geometry = normal(*shape), geometry_of(shape, settings)
    (y,) = run(NUMPY, AveragePool2d(*settings), x)
    check(Pool(geometry, average=True), last(x), expected=[last(y), None])
    (dx,) = run(NUMPY, AveragePool2dGradient(*settings, image=shape[2:]), y)
    check(PoolGradient(geometry), last(y), None, expected=[last(dx)])


@each_case
@pytest.mark.parametrize("relu", [False, True])
def test_maximum_with_ties(shape, settings, relu):
    x, geometry = np.round(normal(*shape)), geometry_of(shape, settings)
    x[0, 0, :3] = -np.inf
    y, max_indices = run(NUMPY, MaxPool2d(*settings), np.maximum(x, 0) if relu else x)
    dy = normal(*y.shape, seed=1)
    (dx,) = run(NUMPY, MaxPool2dGradient(*settings, image=shape[2:]), dy, max_indices)
    for engine in engines():
        pooled, own_max_indices = run(engine, Pool(geometry, average=False, relu=relu), last(x))
        np.testing.assert_array_equal(pooled, last(y))
        (spread,) = run(engine, PoolGradient(geometry), last(dy), own_max_indices)
        np.testing.assert_allclose(spread, last(dx * (x > 0) if relu else dx), atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 6, 24, 24), (2, 1, 5, 33), (1, 3, 2, 71), (2, 2, 3, 3)])
def test_halving_planar_images(shape):
    settings, x = ((2, 2), (2, 2), (0, 0, 0, 0)), np.round(normal(*shape))
    geometry = replace(geometry_of(shape, settings), planar=True)
    (mean,) = run(NUMPY, AveragePool2d(*settings), x)
    check(Pool(geometry, average=True), x, expected=[mean, None])
    dy = normal(*mean.shape, seed=1)
    shared = run(NUMPY, AveragePool2dGradient(*settings, image=shape[2:]), dy)
    check(PoolGradient(geometry), dy, None, expected=shared)

    y, max_indices = run(NUMPY, MaxPool2d(*settings), x)
    (dx,) = run(NUMPY, MaxPool2dGradient(*settings, image=shape[2:]), dy, max_indices)
    for engine, relu in product(engines(), (False, True)):
        pooled, own_max_indices = run(engine, Pool(geometry, average=False, relu=relu), x)
        np.testing.assert_array_equal(pooled, np.maximum(y, 0) if relu else y)
        (spread,) = run(engine, PoolGradient(geometry), dy, own_max_indices)
        np.testing.assert_array_equal(spread, dx * (x > 0) if relu else dx)


@pytest.mark.parametrize("relu", [False, True])
def test_maximum_keeps_nan(relu):
    x = np.ones((4, 2, 2, 1), np.float32)
    x.reshape(4, 4)[np.diag_indices(4)] = np.nan
    kernel = Pool(Geometry(Window((2, 2), (2, 2)), 4, (2, 2), 1, 1), average=False, relu=relu)
    for engine in engines():
        assert np.isnan(run(engine, kernel, x)[0]).all()


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((3, 7, 33, 35), ((16, 17), (5, 3), (2, 1, 0, 4))),
        ((1, 2, 1, 300), ((1, 256), (1, 40), (1, 0, 0, 0))),  # the first row of windows is all padding
    ],
)
@pytest.mark.on_host("it has no OpenCL version")
def test_maximum_of_a_window_with_more_cells_than_a_byte_counts(shape, settings):
    x = np.round(normal(*shape))
    x[0, 0], x[0, 1, 0, 7] = -np.inf, np.nan
    y, max_indices = run(NUMPY, MaxPool2d(*settings), x)
    check(MaxPool2d(*settings), x, tolerance=0)
    check(MaxPool2dGradient(*settings, image=shape[2:]), normal(*y.shape), max_indices, tolerance=0)


@pytest.mark.parametrize("shape", [(1, 2, 1, 1), (3, 5, 7, 9), (4, 9, 16, 16)])
def test_maximum_of_a_channel_with_ties(shape):
    x = np.round(normal(*shape)) - 5
    x[0, 0, 0, -1] = np.nan
    (y,) = run(NUMPY, GlobalMaxPool(), x)
    check(GlobalMaxPool(), x, tolerance=0)
    check(GlobalMaxPoolGradient(), x, y, normal(*y.shape), tolerance=0)
