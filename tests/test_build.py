"""What setup.py builds, by what the compiler says of its target. The compilers are mocks."""

import runpy
import sys
import types

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("macros", "kernels", "libraries"),
    [
        ("__arm__ 1\n#define __GCC_ATOMIC_LLONG_LOCK_FREE 1", ["baseline"], ["m", "atomic"]),
        ("__arm__ 1\n#define __GCC_ATOMIC_LLONG_LOCK_FREE 2", ["baseline"], ["m"]),
        ("__aarch64__ 1", ["neon"], ["m"]),
        ("__i386__ 1", ["baseline"], ["m"]),
        ("__x86_64__ 1", ["baseline", "avx2", "avx512"], ["m"]),
    ],
)
def test_the_compiler_decides_and_not_the_kernel(tmp_path, monkeypatch, macros, kernels, libraries):
    (tmp_path / "cc").write_text(f"echo '#define {macros}'")
    monkeypatch.setenv("CC", f"sh {tmp_path}/cc")
    monkeypatch.setenv("_PYTHON_HOST_PLATFORM", "linux-aarch64")
    monkeypatch.delenv("NNTRAINER_BUILD_ISA", raising=False)
    built = {}
    tools = types.SimpleNamespace(
        Extension=lambda name, sources, **options: (name.rpartition("._")[2], options["libraries"]),
        setup=lambda ext_modules, **_: built.update(ext_modules),
        build_ext=object,
    )
    for name in ("setuptools", "setuptools.command.build_ext"):
        monkeypatch.setitem(sys.modules, name, tools)
    runpy.run_path(str(ROOT / "setup.py"))
    assert [name for name in built if name != "cpu" and not name.endswith("_sizes")] == kernels
    assert built[kernels[0]] == libraries
