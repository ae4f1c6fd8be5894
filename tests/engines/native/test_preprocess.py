"""Scaling, augmentation and class centroids in C, against NumPy."""

import itertools

import numpy as np
import pytest

from nntrainer_cli.ops.knn import CentroidScores, ClassSums, UpdateCentroids
from nntrainer_cli.ops.preprocess import MinMaxScale, RandomFlip, RandomShift, UnitLength, UnitLengthGradient
from nntrainer_cli.ops.random import Noise
from tests.engines.native.harness import NUMPY, check, normal, run, step

each_matrix = pytest.mark.parametrize("shape", [(1, 1), (5, 19), (70, 259)])


@each_matrix
def test_min_max_scale(shape):
    x = normal(*shape)
    for values in (x, x + 9, x - 9, x * 0 + 3, np.where(x == x.max(), np.float32("nan"), x)):
        check(MinMaxScale(), values, tolerance=0)


@each_matrix
@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_unit_length(shape, epsilon):
    x = normal(*shape)
    x[0] = 0
    check(UnitLength(epsilon), x)
    check(UnitLengthGradient(epsilon), normal(*shape, seed=1), *run(NUMPY, UnitLength(epsilon), x))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (6, 2, 4, 5), (10, 3, 17, 37)])
def test_flips_and_shifts_draw_the_numbers_of_numpy(shape):
    x, now = normal(*shape), step(iteration=3, first_sample=5, seed=7)
    noise = Noise(0xFEDCBA77, max(1, shape[0] // 2))  # two images to a sample, as under `distribute`
    for directions in itertools.product((False, True), repeat=2):
        check(RandomFlip(*directions, noise), x, now, tolerance=0)
    for fraction, backward in itertools.product((0.1, 0.6, 3.0), (False, True)):
        check(RandomShift(fraction, noise, backward), x, now, tolerance=0)


@each_matrix
def test_centroids(shape):
    x, labels = normal(*shape), normal(shape[0], 4).round()
    labels[:, 2] = -9  # a class that has no sample
    sums, counts = run(NUMPY, ClassSums(), x, labels)
    centroids, seen = normal(4, shape[1], seed=1), np.float32([0, 3, 0, 1])
    check(ClassSums(), x, labels, tolerance=0)
    check(UpdateCentroids(), sums, counts, centroids, seen)
    check(CentroidScores(), x, centroids, seen, medians=0)
