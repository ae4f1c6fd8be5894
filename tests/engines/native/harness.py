"""Runs one kernel on the native engine, and beside its NumPy body."""

from functools import cache

import numpy as np
import pytest

from nntrainer_cli.compiler.launches import choose_launches
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.engines.target import Target
from nntrainer_cli.ops.kernel import Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Spec, Tensor

native = pytest.importorskip("nntrainer_cli.engines.native", exc_type=ImportError)

NUMPY = Engine(Target("numpy", 1))
GUARD_BYTES = 256
POISON = 0xFF  # NaN as a float
#: Elements from which `check` leaves out the run on one thread. Only an emulator, which is slow, sets it.
LARGE_CALL = np.inf


def native_engine(threads, instruction_set=None):
    return native.NativeEngine(Target("native", threads, instruction_set or native.instruction_sets()[0]))


@cache
def engines():
    """Every instruction set that the machine runs, on one thread and on an odd number."""
    return [native_engine(threads, isa) for isa in native.instruction_sets() for threads in (1, 3)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def step(learning_rate=0.01, iteration=0, samples=1, first_sample=0, seed=0, loss_scale=1, first_part=1):
    return np.array(
        [learning_rate, iteration, samples, first_sample, seed, loss_scale, first_part], np.float64
    )


def trace_call(kernel, inputs, engine=None):
    tensors = [None if a is None else Tensor.new("input", "input", Spec(a.shape, a.dtype)) for a in inputs]
    schedule = Schedule(Trace(Tensor.new("step", "state", Spec(step().shape, np.float64))), training=False)
    call = schedule.trace.record(kernel, tuple(tensors))
    if engine:
        choose_launches(schedule, engine)
    return call


def run(engine, kernel, *inputs, in_place=()):
    """The outputs and then the mutated inputs. Memory starts as NaN, and writes outside an operand fail."""
    call = trace_call(kernel, inputs, engine)
    blocks = [t and np.full(t.buffer.size_bytes + 2 * GUARD_BYTES, POISON, np.uint8) for t in call.operands]
    for output, source in in_place:
        blocks[len(inputs) + output] = blocks[source]
    arrays = [
        tensor and block[GUARD_BYTES:-GUARD_BYTES].view(tensor.dtype).reshape(tensor.shape)
        for tensor, block in zip(call.operands, blocks, strict=True)
    ]
    given = {position: values for position, values in enumerate(inputs) if values is not None}
    for position, values in given.items():
        arrays[position][...] = values
    bound = engine.bind(call, arrays)
    assert hasattr(bound, "calls") == (engine.name == "native"), f"{kernel} has no C"
    with np.errstate(all="ignore"):
        bound()
    for block in (block for block in blocks if block is not None):
        assert (block[:GUARD_BYTES] == POISON).all() and (block[-GUARD_BYTES:] == POISON).all(), "stray write"
    for position in given.keys() - {*kernel.mutates, *(source for _, source in in_place)}:
        assert_equal(arrays[position], given[position], "an input changed")
    return [*arrays[len(inputs) : len(inputs) + len(call.outputs)], *(arrays[i] for i in kernel.mutates)]


def assert_close(actual, expected, tolerance=1e-5, message="", medians=2):
    """Each float within `tolerance` of its own size, and anything else exactly.

    A sum whose terms cancel is no more exact than its neighbours, so no size counts as less than a few `medians`
    of them all. Unlike their largest, which is the upper limit, that is not moved by some large values.
    """
    for got, requested in zip(actual, expected, strict=True):
        if requested is None or requested.dtype.kind != "f" or not tolerance:
            assert_equal(got, requested, message)
            continue
        sizes = np.abs(np.where(np.isfinite(requested), requested, 0), dtype=np.float64)
        if not sizes.any():
            assert_equal(got, requested, message)
            continue
        scale = np.maximum(sizes, min(medians * np.median(sizes[sizes > 0]), sizes.max()))
        got, requested = got / scale, requested / scale
        with np.errstate(invalid="ignore"):
            if got.shape != requested.shape or not (np.abs(got - requested) <= tolerance).all():
                np.testing.assert_allclose(got, requested, rtol=0, atol=tolerance, err_msg=message)


def assert_equal(got, expected, message):
    """NumPy's assertion is several times slower than a comparison, so it only sees what may differ."""
    if not np.array_equal(got, expected):
        np.testing.assert_array_equal(got, expected, message)


def check(kernel, *inputs, expected=None, tolerance=1e-5, medians=2):
    """On every engine the kernel gives `expected` (by default as NumPy), and the same bits in place."""
    if expected is None:
        expected = run(NUMPY, kernel, *inputs)
    call = trace_call(kernel, inputs)
    is_large = sum(tensor.size for tensor in (*call.reads, *call.writes)) >= LARGE_CALL
    for engine in [each for each in engines() if each.threads > 1] if is_large else engines():
        actual = run(engine, kernel, *inputs)
        assert_close(
            actual, expected, tolerance, f"{kernel} on {engine.describe()}, {engine.threads} threads", medians
        )
        for output, source in kernel.in_place:
            if source >= len(inputs) or call.outputs[output] is None or inputs[source] is None:
                continue
            if call.outputs[output].buffer.size_bytes == inputs[source].nbytes:
                assert_close(run(engine, kernel, *inputs, in_place=[(output, source)]), actual, 0, "in place")
