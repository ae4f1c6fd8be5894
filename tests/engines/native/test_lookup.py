"""Reading by index in C, against NumPy."""

import itertools

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.embedding import (
    Gather,
    GatherGradient,
    Lookup,
    LookupGradient,
    ToIndices,
)
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.loss import RowWeights
from tests.engines.native.harness import NUMPY, check, engines, normal, run


def indices_below(limit, *shape):
    return np.random.default_rng(0).integers(limit, size=shape, dtype=np.int32)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 1), (7, 19), (900, 70)])
def test_embedding(rows, width):
    indices = indices_below(rows, 3, 1, 101)
    check(Lookup(strict=True), indices, normal(rows, width), None, tolerance=0)
    check(LookupGradient(0, rows), indices, normal(3, 1, 101, width), tolerance=0)


@pytest.mark.parametrize("shape", [(2, 1, 3, 1), (3, 9, 37, 19)])
@pytest.mark.parametrize("axis", [1, 2, 3])
def test_gather_with_indices_that_repeat_along_any_axes(shape, axis):
    picked = (*shape[:axis], 23, *shape[axis + 1 :])
    choices = [{size} if position in (0, axis) else {1, size} for position, size in enumerate(picked)]
    for sizes in itertools.product(*choices):
        indices = indices_below(shape[axis], *sizes)
        check(Gather(axis), normal(*shape), indices, tolerance=0)
        check(GatherGradient(axis, shape), normal(*picked), indices, tolerance=0)


@pytest.mark.on_host("it has no OpenCL version")
def test_floats_become_indices():
    check(ToIndices(5, "here"), np.float32([-0.0, 0, 1, 3, 4]))
    check(ToIndices(5, "here", truncate=True), np.float32([-0.9, 0, 0.9, 1, 3.5, 4.999]))


@pytest.mark.parametrize("bad", [-1, 5, 2.9999, -0.5, 1e-20, 3e9, -3e9, np.inf, np.nan])
@pytest.mark.on_host("it has no OpenCL version")
def test_a_float_that_is_no_index_gets_the_message_of_numpy(bad):
    messages = set()
    for engine in (NUMPY, *engines()):
        with pytest.raises(InputError, match=r"^here: the data holds the index") as caught:
            run(engine, ToIndices(5, "here"), np.float32([1, bad, 2]))
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("bad", [-1, 5, 2**31 - 1])
@pytest.mark.on_host("a device is only given indices that the host has checked")
def test_an_index_out_of_range_is_never_followed(bad):
    indices, table = np.int32([[1], [bad], [2]]), normal(5, 4)
    for (kernel, *inputs), engine in itertools.product(
        (
            (Lookup(strict=True), indices, table, None),
            (
                Lookup(0, Encoding("FP16", (5, 4)), strict=True),
                indices,
                table.astype("f2").view("u1").ravel(),
                None,
            ),
            (Gather(0), table, indices),
            (GatherGradient(0, (5, 4)), normal(3, 4), indices),
            (RowWeights(), indices, normal(5)),
        ),
        engines(),
    ):
        with pytest.raises(InputError, match=f"holds the index {bad}; expected a whole number from 0 to 4"):
            run(engine, kernel, *inputs)
