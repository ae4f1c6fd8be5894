"""The process's resident memory: what it is, and how much more the machine has."""

import sys
from contextlib import suppress
from pathlib import Path

from nntrainer_cli.engines.target import Target
from nntrainer_cli.system import overheads
from nntrainer_cli.system.cgroups import get_memory_headrooms
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.mapped_code import get_code_correction_bytes


def _kib_field(path: str, name: str) -> int | None:
    """A `Name: 123 kB` line of a file under /proc, in bytes."""
    with suppress(OSError), open(path) as lines:
        return next((int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:")), None)
    return None


def peak_rss_bytes() -> int:
    if (peak := _kib_field("/proc/self/status", "VmHWM")) is not None:
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << (0 if sys.platform == "darwin" else 10)


def rss_bytes() -> int:
    return _kib_field("/proc/self/status", "VmRSS") or peak_rss_bytes()


def process_bytes() -> int:
    """What to allow for the interpreter and its libraries: the value for `Target.process_bytes`.

    It is normally a fixed figure, so that predictions are equal from run to run. If this process is larger, through
    plug-ins, a host program or another platform, the figure rises in steps of 4 MiB. The steps are wide because the
    size of a process varies by half a MiB with the command and with where the libraries are mapped.
    """
    release_freed_memory()  # what compiling modules without cached bytecode has left in the heap
    step_bytes = 4 << 20
    expected_bytes = rss_bytes() + get_code_correction_bytes() + overheads.PROCESS_GROWTH_BYTES
    excess_bytes = max(0, expected_bytes - Target.process_bytes)
    return Target.process_bytes + -(-excess_bytes // step_bytes) * step_bytes


def available_bytes(root: Path = Path("/")) -> int | None:
    """How much more this process can take, by the machine's count and that of every cgroup above it."""
    capacities = [_kib_field(f"{root}/proc/meminfo", "MemAvailable"), *get_memory_headrooms(root)]
    return min((capacity for capacity in capacities if capacity is not None), default=None)
