"""Describing this machine as a target, and the engine of a target."""

import mmap
import os
from dataclasses import replace

from nntrainer_cli.config.limits import MAX_THREADS
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.system.cgroups import core_quotas

ENGINES = ("native", "numpy", "opencl")


def usable_cores(process: int = 0) -> int:
    """Those that a process may run on, by default this one, as far as this one's cgroups have time for them."""
    cores = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *core_quotas())


def this_machine(engine: str | None = None, threads: int | None = None, device: str | None = None) -> Target:
    """By default the native engine where it was built, with the widest vectors, on all usable cores.

    Naming a device without an engine chooses `opencl`.
    """
    if engine is not None and engine not in ENGINES:
        raise InputError(f"unknown engine '{engine}'; {suggest(engine, ENGINES)}")
    if threads is None:
        threads = usable_cores()
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"the number of threads must be from 1 to {MAX_THREADS}, not {threads}")
    plain = Target("numpy", threads, page_bytes=mmap.PAGESIZE)
    if device is not None and engine in ("native", "numpy"):
        raise InputError(f"the device '{device}' is for the opencl engine, not for {engine}")
    if engine == "numpy":
        return plain
    if engine == "opencl" or device is not None:
        from nntrainer_cli.engines.gpu.devices import find_device

        engine = engine or "opencl"
        return replace(plain, engine=engine, device=find_device(engine, device))
    try:
        from nntrainer_cli.engines.native.library import own_instruction_set

        return replace(plain, engine="native", instruction_set=own_instruction_set())
    except ImportError as error:
        missing = f"the native engine cannot be loaded ({error}); install again with a C compiler on the path"
        if engine == "native":
            raise InputError(f"{missing}, or use the numpy engine") from None
        warn(f"{missing}. Running on the slower numpy engine")
        return plain


def create_engine(target: Target) -> Engine:
    if target.engine == "numpy":
        return Engine(target)
    if target.device:
        from nntrainer_cli.engines.gpu.engine import GpuEngine

        return GpuEngine(target)
    from nntrainer_cli.engines.native import NativeEngine

    return NativeEngine(target)
