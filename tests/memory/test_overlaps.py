"""Outputs that overlap the consumed part of their inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.errors import InternalError
from nntrainer_cli.interchange.c.compaction import limit_drift
from nntrainer_cli.memory.blocks import extent
from nntrainer_cli.memory.planners import search
from nntrainer_cli.memory.tensor_pool import place
from nntrainer_cli.memory.verifier import verify
from nntrainer_cli.ops.kernel import STEP, Call, Kernel, Trace
from nntrainer_cli.ops.launch import Launch, Operand
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Spec, Tensor


def create_tensor(name, size_bytes):
    return Tensor.new(name, "activation", Spec((size_bytes,), np.int8))


def create_schedule(input_bytes, layers, preserves_inputs=False):
    """A layer is its output's size, its distance or None, its scratch, and how far back its second input is or 0."""
    schedule = Schedule(Trace(Tensor.new("step", "input", STEP)), False, preserves_inputs=preserves_inputs)
    tensors = schedule.input_buffers[:] = [create_tensor("input", input_bytes)]
    for index, (size_bytes, distance_bytes, scratch_bytes, skip) in enumerate(layers):
        inputs = tensors[-1], tensors[-min(skip, len(tensors))] if skip else None
        tensors = [*tensors, create_tensor(f"y{index}", size_bytes)]
        launch = Launch("routine", x=Operand(0), y=Operand(2))
        if distance_bytes is not None:
            launch.allow_overlap("y", "x", distance_bytes)
        scratch = (create_tensor(f"scratch{index}", scratch_bytes),)
        schedule.calls.append(Call(Kernel(), inputs, (tensors[-1],), "", "forward", scratch, (launch,)))
    schedule.results = {"y": tensors[-1]}
    return schedule


SIZES = st.integers(1, 3000)
LAYERS = st.lists(
    st.tuples(
        SIZES, st.none() | st.integers(0, 1000), st.integers(0, 300), st.sampled_from([0, 0, 0, 1, 2, 4])
    ),
    min_size=1,
    max_size=12,
)


@settings(deadline=None, derandomize=True, database=None)
@given(SIZES, LAYERS)
def test_moves_never_enlarge_a_drawn_schedule(input_bytes, layers):
    schedule = create_schedule(input_bytes, layers)
    unmoved_bytes = place(schedule, "search").size_bytes
    limit_drift(schedule, "search")
    verify(pool := place(schedule, "search"))
    assert (
        pool.size_bytes < unmoved_bytes
        if len(schedule.calls) > len(layers)
        else pool.size_bytes == unmoved_bytes
    )


@settings(deadline=None, derandomize=True, database=None)
@given(SIZES, LAYERS, st.booleans())
def test_drawn_schedules_read_only_intact_bytes(input_bytes, layers, preserves_inputs):
    schedule = create_schedule(input_bytes, layers, preserves_inputs)
    pool = place(schedule, "search")
    verify(pool)
    assert pool.lower_bound_bytes <= pool.size_bytes <= extent(pool.blocks, search(pool.blocks))
    owners, offsets = np.full(pool.size_bytes, -1), pool.offsets_by_buffer()

    def view(tensor):
        return owners[offsets[tensor.buffer] :][: tensor.size]

    view(schedule.input_buffers[0])[:] = id(schedule.input_buffers[0])
    for call, (_, distance_bytes, _, _) in zip(schedule.calls, layers, strict=True):
        (x, second), (y,), (scratch,) = call.inputs, call.outputs, call.scratch
        view(scratch)[:] = id(scratch)
        # Each byte of x is read as late as the distance allows.
        lead_bytes = y.size if distance_bytes is None else distance_bytes
        for written in range(0, y.size + 50, 50):
            view(y)[:written] = id(y)
            unread = 0 if lead_bytes >= y.size else max(0, written - lead_bytes)
            assert (view(x)[unread:] == id(x)).all()
        assert all((view(each) == id(each)).all() for each in (y, second, scratch) if each)
    assert all((view(each) == id(each)).all() for each in schedule.get_final_tensors())


def test_a_short_chain_needs_one_tensor_and_its_distances():
    pool = place(create_schedule(6400, [(6400, 128, 0, 0)] * 5), "search")
    assert (pool.lower_bound_bytes, pool.size_bytes) == (6400 + 128, 6400 + 5 * 128)


def test_a_long_chain_never_needs_more_than_two_tensors():
    assert place(create_schedule(6400, [(6400, 640, 0, 0)] * 200), "search").size_bytes == 2 * 6400


def test_a_few_moves_keep_a_long_chain_near_the_lower_bound():
    schedule = create_schedule(6400, [(6400, 128, 64, 0)] * 200)
    limit_drift(schedule, "search")
    pool = place(schedule, "search")
    verify(pool)
    assert pool.size_bytes <= 1.13 * (6400 + 128 + 64) and len(schedule.calls) <= 200 + 200 // 5


def test_a_chain_is_lifted_where_its_tensors_are_small():
    block = [(6400, 5440, 0, 0), (1280, 64, 0, 0), (1280, 256, 0, 0)]
    assert place(create_schedule(1280, block * 20), "search").size_bytes == 5440 + 1280 + 64


def test_the_verifier_rejects_less_than_the_distance():
    pool = place(create_schedule(6400, [(6400, 100, 0, 0)]), "search")
    assert pool.offsets[:2] == [128, 0]
    for offsets in ([64, 0], [0, 0], [0, 128]):
        pool.offsets[:2] = offsets
        with pytest.raises(InternalError, match="y0 overlaps input"):
            verify(pool)


def test_an_input_of_a_later_launch_is_not_overlapped():
    schedule = create_schedule(6400, [(6400, 64, 0, 0)])
    pool = place(schedule, "search")
    schedule.calls[0].launches += (Launch("routine", x=Operand(0)),)
    assert place(schedule, "search").size_bytes == 2 * 6400
    with pytest.raises(InternalError, match="y0 overlaps input"):
        verify(pool)


def test_the_verifier_rejects_an_overlap_with_an_input_that_is_read_again():
    pool = place(create_schedule(640, [(640, 64, 0, 0), (640, None, 0, 2)]), "search")
    offsets = {"input": 64, "y0": 0, "y1": 6400}
    pool.offsets[:] = [offsets.get(buffers[0].name, 0) for buffers in pool.tenants]
    with pytest.raises(InternalError, match="input is unwritten or overwritten"):
        verify(pool)
