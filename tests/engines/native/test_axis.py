"""The C for sums, repeats, resampling, joins and cuts, against the NumPy bodies."""

import itertools

import numpy as np
import pytest

from nntrainer_cli.ops.arithmetic import Broadcast, SumTo
from nntrainer_cli.ops.batch_gather import GatherBatch, GatherBatchGradient
from nntrainer_cli.ops.image import Upsample, UpsampleGradient
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.ops.shape import Concat, Slice, Split
from tests.engines.native.harness import check, normal

SHAPES = [(3, 5, 37, 33), (2, 1, 1, 7)]


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


@pytest.mark.parametrize("shape", SHAPES)
def test_sums_and_repeats_over_every_set_of_axes(shape):
    for small in set(itertools.product(*((1, size) for size in shape))):
        check(SumTo(small), normal(*shape))
        check(Broadcast(shape), normal(*small), tolerance=0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_resampling(shape, axis):
    for factor, linear in itertools.product((2, 3), (False, True)):
        check(Upsample(axis, factor, linear), normal(*shape))
        check(UpsampleGradient(axis, factor, linear), normal(*resized(shape, axis, shape[axis] * factor)))


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_joins_and_cuts(axis):
    shape = SHAPES[0]
    x, thin = normal(*shape), normal(*resized(shape, axis, 1))
    check(Concat(axis, (0, shape[axis], 2, 1)), None, x, None, thin, tolerance=0)
    check(Split(axis, (1, shape[axis] - 3, 2)), x, tolerance=0)
    check(Slice(axis, 1, shape[axis] - 1), x, tolerance=0)


@pytest.mark.parametrize("inner", [1, 5])
def test_indices_are_repeated(inner):
    indices = 2**24 + np.arange(3 * inner, dtype=np.int32).reshape(3, 1, 1, inner)  # not exact in float32
    check(Broadcast((3, 4, 1, inner)), indices, tolerance=0)


@pytest.mark.on_host("ranks exchange their rows on the host")
@pytest.mark.parametrize("first_sample", [0, 4])
def test_rows_take_their_indices_in_a_shared_batch(first_sample):
    step = np.zeros(len(Step))
    step[Step.FIRST_SAMPLE] = first_sample
    check(GatherBatch(7), normal(3, 5), step)
    check(GatherBatchGradient(3), normal(7, 5), step)
