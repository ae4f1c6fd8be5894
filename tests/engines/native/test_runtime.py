"""The boundary between Python and C, the thread pool, and the choice of instruction set."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.control import GradientOverflowError, RequireFinite
from nntrainer_cli.ops.elementwise import Add, Affine
from nntrainer_cli.ops.linear import MatMul
from tests.engines.native.harness import assert_close, engines, native, native_engine, normal, run, trace_call

NO_SCRATCH = np.empty(0, np.uint8)


def bind_add(**changes):
    arguments = {"count": 8, "x": normal(8), "other": normal(8), "y": normal(8)} | changes
    return engines()[0].library.bind("add", 1, arguments, NO_SCRATCH)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": normal(7)}, "x has 7 elements, not 8"),
        ({"x": np.zeros(8)}, "x has the wrong element type"),
        ({"x": np.zeros(8, np.int32)}, "x has the wrong element type"),
        ({"x": np.zeros(8, ">f4")}, "x has the wrong element type"),
        ({"x": np.zeros(33, np.uint8)[1:].view(np.float32)}, "x has the wrong element type"),
        ({"x": normal(16)[::2]}, "x is not C-contiguous"),
        ({"x": normal(2, 4).T}, "x is not C-contiguous"),
        ({"x": None}, "x must be an array"),
        ({"y": np.frombuffer(bytes(32), np.float32)}, "y is read-only"),
        ({"count": -8}, "count is too small"),
        ({"count": 8.0}, "count must be an integer"),
        ({"cuont": 8}, "cuont is not an argument"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=f"add: {message}"):
        bind_add(**changes)


def test_a_number_that_its_field_cannot_hold_is_rejected():
    with pytest.raises(ValueError, match="stream is too large"):
        engines()[0].library.measure("dropout", 1, {"count": 8, "sample_size": 8, "stream": 2**32})


def test_scratch_is_checked_and_may_lie_anywhere():
    library, y = engines()[0].library, np.empty(40, np.float32)
    arguments = {"rows": 4000, "columns": 40, "x": np.ones((4000, 40), np.float32), "y": y}
    needed = library.measure("column_sum", 2, arguments)
    with pytest.raises(ValueError, match="scratch is too small"):
        library.bind("column_sum", 2, arguments, np.empty(needed - 1, np.uint8))
    for offset in range(1, 65, 7):
        block = np.full(needed + 128, 7, np.uint8)
        library.run(library.bind("column_sum", 2, arguments, block[offset : offset + needed]))
        assert (y == 4000).all() and (block[:offset] == 7).all() and (block[offset + needed :] == 7).all()


def test_a_call_keeps_its_arrays_until_it_is_dropped():
    x = normal(8)
    watcher, call = weakref.ref(x), bind_add(x=x)
    del x
    assert watcher() is not None
    del call
    assert watcher() is None


def test_other_types_run_on_numpy():
    x, y = np.full(3, 1 + 1e-12), np.empty(3)
    engines()[0].bind(trace_call(Add(), [x, x], engines()[0]), [x, x, y])()
    assert (y == 2 * x).all()


def test_a_chain_keeps_the_order_and_stops_at_a_guard():
    engine, x, guard, seen = engines()[1], np.ones(3, np.float32), np.ones(1), []
    double = engine.bind(trace_call(Affine(2), [x], engine), [x, x])
    require = engine.bind(trace_call(RequireFinite(), [guard], engine), [guard])
    chain = engine.chain([double, double, lambda: seen.append(x[0]), double, require, double])
    assert len(chain) == 3
    for part in chain:
        part()
    assert (seen, x[0]) == ([4], 16)
    guard[0] = np.nan
    with pytest.raises(GradientOverflowError):
        chain[-1]()
    assert x[0] == 32


def test_denormals_are_flushed_inside_kernels_only():
    x = np.full(100_000, 1e-30, np.float32)
    for engine in engines():
        assert not run(engine, Affine(1e-10), x)[0].any()
        assert (x * np.float32(1e-10)).all()


@pytest.mark.parametrize("threads", [2, 7])
def test_results_repeat_bit_for_bit_while_callers_compete(threads):
    engine, a, b = native_engine(threads), normal(30, 4001), normal(4001, 50)
    with ThreadPoolExecutor(3) as callers:
        results = set(callers.map(lambda _: run(engine, MatMul(), a, b, None)[0].tobytes(), range(40)))
    assert len(results) == 1


@pytest.mark.parametrize(("m", "n", "k"), [(3, 5, 7), (64, 130, 700), (500, 300, 40)])
def test_a_matmul_is_right_on_many_threads(m, n, k):
    a, b = normal(m, k), normal(k, n)
    assert_close(run(native_engine(48), MatMul(), a, b, None), [a @ b])


def test_threads_start_only_to_run_and_again_after_a_fork():
    script = """
import os, numpy as np
from nntrainer_cli.engines.choice import create_engine, this_machine
library, x = create_engine(this_machine()).library, np.ones(100_000, np.float32)
count = lambda: len(os.listdir("/proc/self/task"))
arguments, before = dict(count=x.size, x=x, other=x, y=x), count()
library.measure("add", 3, arguments)
call = library.bind("add", 3, arguments, np.empty(0, np.uint8))
assert count() == before
library.run(call)
assert count() == before + 2
if not os.fork():
    library.run(call)
    os._exit(0 if (x == 4).all() and count() == 3 else 1)
assert os.wait()[1] == 0
"""
    if sys.platform != "linux":
        pytest.skip("counts threads in /proc")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_environment_forces_an_instruction_set(monkeypatch):
    for isa in native.instruction_sets():
        monkeypatch.setenv("NNTRAINER_ISA", isa)
        assert create_engine(this_machine()).describe() == f"native ({isa})"
    monkeypatch.setenv("NNTRAINER_ISA", "mmx")
    with pytest.raises(InputError, match="NNTRAINER_ISA is 'mmx', but this machine and build run"):
        this_machine()


def test_too_many_threads_are_rejected():
    with pytest.raises(InputError, match="from 1 to 256"):
        this_machine(threads=5000)
