"""A pytest plug-in that runs the kernel tests of tests/engines/native, and
tests/engines/gpu/kernels.py, on a device of the engine in $NNTRAINER_TEST_GPU, by default `opencl`.

    python -m pytest -p tests.engines.gpu.on_device tests/engines/gpu/kernels.py tests/engines/native

Launches are planned as for each `--plan-for`, so that one device also runs the tiles and the group sizes of others.
Under Oclgrind, `--exact-buffers` leaves out the guard bytes, so that it sees stray reads too.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.ops.control import GradientOverflowError, RequireFinite
from nntrainer_cli.ops.tensor import Spec
from nntrainer_cli.ops.vocabulary import ScoreWithDerivatives
from tests.engines.native import harness
from tests.support import GPU_ENGINE

KINDS = {
    "itself": {},
    "desktop": {"units": 16, "group_threads": 1024, "local_bytes": 48 << 10},
    "phone": {"units": 2, "group_threads": 64, "local_bytes": 0},
}
#: Tests of what only the native engine has. A single test says so with the mark `on_host`.
NATIVE_ONLY = r"test_(runtime|enums|dense_fusion|image_passes|build)\.py|planar"
#: Fused kernels that the compiler emits only for an engine that supports them.
NATIVE_ONLY_KERNELS = (ScoreWithDerivatives,)
#: The engine holds scalars in float64, but works them out in float32.
SCALAR_TOLERANCE = 3e-7
run_on_host, check_on_any = harness.run, harness.check
programs = defaultdict(set)


def pytest_addoption(parser):
    parser.addoption("--plan-for", default="itself", help=f"some of {', '.join(KINDS)}, with commas")
    parser.addoption("--exact-buffers", action="store_true")
    parser.addoption(
        "--most-work", type=float, default=math.inf, help="skip calls of more elements, threads or flops"
    )
    parser.addoption(
        "--most-programs",
        type=float,
        default=math.inf,
        help="of a kernel, routine and tile; skip calls that need more",
    )
    parser.addoption("--every-routine", action="store_true", help="fail if a routine was never launched")


def pytest_configure(config):
    target = this_machine(GPU_ENGINE)
    devices = [replace(target.device, **KINDS[kind]) for kind in config.getoption("plan_for").split(",")]
    engines = [create_engine(replace(target, device=device)) for device in devices]
    guard_bytes = 0 if config.getoption("exact_buffers") else harness.GUARD_BYTES

    def run(engine, kernel, *inputs, in_place=()):
        if engine.name != GPU_ENGINE:
            return run_on_host(engine, kernel, *inputs, in_place=in_place)
        call = harness.trace_call(kernel, inputs, engine)
        work = sum(t.size for t in (*call.reads, *call.writes)) + kernel.flops(*call.inputs) / 16
        work += sum(each.arguments["groups"] * each.arguments["THREADS"] for each in call.launches or ())
        if work > config.getoption("most_work"):
            pytest.skip("too much work for this device")
        assert call.launches is not None, f"{kernel} has no GPU kernel"
        built = programs[
            type(kernel), *(each.routine for each in call.launches[:1]), *map(tile_of, call.launches[:1])
        ]
        needed = built | {program_of(launch) for launch in call.launches}
        built_routines = {routine for each in programs.values() for routine, *_ in each}
        has_new_routine = any(launch.routine not in built_routines for launch in call.launches)
        if needed != built and len(built) >= config.getoption("most_programs") and not has_new_routine:
            pytest.skip("this kernel has had its share of builds")
        built |= needed
        return run_on_device(engine, call, inputs, in_place, guard_bytes)

    def check(kernel, *inputs, tolerance=1e-5, **more):
        if isinstance(kernel, NATIVE_ONLY_KERNELS):
            return
        is_scalar = all(t.size == 1 for t in harness.trace_call(kernel, inputs).writes)
        check_on_any(
            kernel,
            *inputs,
            tolerance=max(tolerance, SCALAR_TOLERANCE) if tolerance and is_scalar else tolerance,
            **more,
        )

    harness.engines, harness.run, harness.check = (lambda: engines), run, check


def tile_of(launch):
    return tuple(launch.arguments.get(name) for name in ("TILE_M", "TILE_N", "TILE_K", "OWN_M"))


def program_of(launch):
    return launch.routine, *(value for name, value in launch.arguments.items() if name.isupper())


def stopping(engine):
    """A bound call that stops the step."""
    call, pool = harness.trace_call(RequireFinite(), [np.zeros(1)], engine), engine.allocate(8, ())
    pool.filler(0, 8, harness.POISON)()
    return engine.bind(call, [pool.view(call.inputs[0].spec, 0)])


def run_on_device(engine, call, inputs, in_place, guard_bytes):
    """As `harness.run`, with each operand in a pool of its own."""
    sizes = [t and t.buffer.size_bytes + 2 * guard_bytes for t in call.operands]
    pools = [t and engine.allocate(size, ()) for t, size in zip(call.operands, sizes, strict=True)]
    for output, source in in_place:
        pools[len(inputs) + output] = pools[source]
    present = [position for position, tensor in enumerate(call.operands) if tensor]
    for position in present:
        pools[position].filler(0, sizes[position], harness.POISON)()
    host_views = [
        t and pool.host_view(t.spec, guard_bytes) for t, pool in zip(call.operands, pools, strict=True)
    ]
    given = {position: values for position, values in enumerate(inputs) if values is not None}
    for position, values in given.items():
        host_views[position].array[...] = values
        host_views[position].sent()
    bound = engine.bind(
        call, [t and pool.view(t.spec, guard_bytes) for t, pool in zip(call.operands, pools, strict=True)]
    )
    if call.kernel.mutates:
        with pytest.raises(GradientOverflowError):
            [both] = engine.chain([stopping(engine), bound])
            both()
        for position in given.keys() & call.kernel.mutates:
            np.testing.assert_array_equal(
                host_views[position].fetched(), given[position], "changed in a stopped step"
            )
    bound()
    for position in present if guard_bytes else ():
        block = pools[position].host_view(Spec((sizes[position],), np.uint8), 0).fetched()
        assert (block[:guard_bytes] == harness.POISON).all(), "stray write"
        assert (block[-guard_bytes:] == harness.POISON).all(), "stray write"
    arrays = [host_view and host_view.fetched().copy() for host_view in host_views]
    for position in given.keys() - {*call.kernel.mutates, *(source for _, source in in_place)}:
        np.testing.assert_array_equal(arrays[position], given[position], "an input changed")
    return [*arrays[len(inputs) : len(inputs) + len(call.outputs)], *(arrays[i] for i in call.kernel.mutates)]


def is_for_devices(item):
    return not re.search(NATIVE_ONLY, item.nodeid) and not item.get_closest_marker("on_host")


def pytest_collection_modifyitems(items):
    items[:] = filter(is_for_devices, items)


def list_routines():
    """Those that lowerings launch."""
    return {
        f"{file.stem}.{name}"
        for file in (files("nntrainer_cli.engines.gpu") / "kernels").iterdir()
        if file.suffix == ".cl"
        for name in re.findall(r"ROUTINE\((\w+)\)", file.read_text())
    }


def pytest_sessionfinish(session):
    routines = list_routines()
    launched = {routine for built in programs.values() for routine, *_ in built}
    if session.config.getoption("every_routine") and routines - launched:
        print("\nRoutines that no test ran:", *sorted(routines - launched))
        session.exitstatus = 1
