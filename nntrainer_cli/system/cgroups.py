"""The limits that a container or a service manager puts on this process, by cgroups of version 1 or 2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _words(file: Path) -> list[str]:
    try:
        return file.read_text(errors="surrogateescape").split()
    except OSError:
        return []


def _numbers(*files: Path) -> list[int]:
    """No limit is written as "max" or -1, which are left out."""
    return [int(word) for file in files for word in _words(file) if word.isdecimal()]


def _directories(controller: str, root: Path) -> Iterator[Path]:
    """Of the process's cgroup and all above it. A container sees only the last few, or only the top."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for mount in {controllers, controllers and controller}:
                    for level in (Path(group), *Path(group).parents):
                        yield root / "sys/fs/cgroup" / mount / str(level).lstrip("/")


def get_memory_headrooms(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit. Above `memory.high` a process is not killed, but all but stopped."""
    for directory in _directories("memory", root):
        limits = _numbers(
            directory / "memory.max", directory / "memory.high", directory / "memory.limit_in_bytes"
        )
        if limits:
            used = sum(_numbers(directory / "memory.current", directory / "memory.usage_in_bytes"))
            words = _words(directory / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            cached = (
                counts.get(f"total_{key}", counts.get(key, 0)) for key in ("active_file", "inactive_file")
            )
            yield min(limits) - used + sum(map(int, cached))


def core_quotas(root: Path = Path("/")) -> Iterator[int]:
    """For each limit on processor time, the cores that it takes to use it up."""
    for directory in _directories("cpu", root):
        match _numbers(
            directory / "cpu.max", directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"
        ):
            case [quota, period] if quota and period:
                yield math.ceil(quota / period)
