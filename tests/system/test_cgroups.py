"""The limits of a container, on made-up files."""

import pytest

from nntrainer_cli.engines import choice
from nntrainer_cli.memory.process import available_bytes
from nntrainer_cli.system import cgroups

VERSION_2, VERSION_1 = "0::/outer/inner", "5:cpu,cpuacct:/docker/f00\n4:memory:/docker/f00\n0::/"


def machine(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (
        files | {"proc/self/cgroup": membership, "proc/meminfo": "MemAvailable: 8 kB"}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "capacity"),
    [
        (
            VERSION_2,
            {"outer/memory.max": "max", "outer/memory.high": 5000, "outer/memory.current": 900},
            4100,
        ),
        (VERSION_2, {"outer/inner/memory.max": 3000, "outer/inner/memory.high": 5000}, 3000),
        (VERSION_2, {"memory.high": 2000, "outer/inner/memory.max": 3000, "memory.current": 1}, 1999),
        (VERSION_2, {"outer/memory.max": "max", "outer/memory.current": 900}, 8192),
        (
            VERSION_1,
            {
                "memory/memory.limit_in_bytes": 5000,
                "memory/memory.usage_in_bytes": 3000,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 400",
            },
            2400,
        ),
    ],
)
def test_memory_limits(tmp_path, membership, files, capacity):
    assert available_bytes(machine(tmp_path, membership, files)) == capacity


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (VERSION_2, {"outer/cpu.max": "250000 100000", "outer/inner/cpu.max": "max 100000"}, 3),
        (VERSION_2, {"cpu.max": "20000 100000", "outer/cpu.max": "400000 100000"}, 1),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_a_quota_limits_the_default_threads(tmp_path, monkeypatch, membership, files, cores):
    root = machine(tmp_path, membership, files)
    monkeypatch.setattr(choice, "core_quotas", lambda: cgroups.core_quotas(root))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8), raising=False)
    assert choice.this_machine("numpy").threads == cores
