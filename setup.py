"""Builds the native engine: the same C sources, once for each instruction set of the target.

`python setup.py build_ext --inplace` compiles only what changed, and `NNTRAINER_BUILD_ISA=avx2` limits it to
the sets named. Every extension is optional: without a compiler the package runs on NumPy.
"""

import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "nntrainer_cli.engines.native"
SOURCES = Path("nntrainer_cli/engines/native/csrc")
FLAGS = [
    *("-std=gnu11", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv", "-DPy_LIMITED_API=0x030E0000"),
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

#: The floats in a vector, and the vector registers, as in csrc/vector.h.
VECTORS = {"baseline": (4, 16), "avx2": (8, 16), "avx512": (16, 32), "neon": (4, 32), "portable": (1, 16)}


def predefined_macros() -> dict[str, str]:
    """They say what the compiler builds for. The kernel's word does not: a 32-bit system may run on a 64-bit one."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    flags = (os.environ.get(name, "") for name in ("CFLAGS", "ARCHFLAGS"))
    command = [*shlex.split(" ".join([compiler, *flags])), "-dM", "-E", "-x", "c", os.devnull]
    try:
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    except OSError:
        return {}
    return {
        name: value for name, _, value in (line.removeprefix("#define ").partition(" ") for line in lines)
    }


MACROS = predefined_macros()
#: ARMv6 has no instruction for the 64-bit atomic operations of the thread pool.
LIBRARIES = ["m", "atomic"] if MACROS.get("__GCC_ATOMIC_LLONG_LOCK_FREE", "2") != "2" else ["m"]
#: A measuring build never computes. Told to generate code when it links, GCC skips what nothing calls, which is most.
AT_LINK_TIME = ["-flto", "-flto-partition=one"] if "__GNUC__" in MACROS and "__clang__" not in MACROS else []


def instruction_sets() -> dict[str, list[str]]:
    """The compiler flags of each set to build. csrc/python/cpu.c chooses among them by the same macros."""
    sets: dict[str, list[str]] = {"baseline": []}
    if "__x86_64__" in MACROS:
        sets |= {"avx2": AVX2, "avx512": AVX512}
    elif "__aarch64__" in MACROS:
        sets = {"neon": []}
    elif "__i386__" in MACROS:
        sets = {"baseline": ["-msse2", "-mfpmath=sse"]}  # the x87 unit does not round to float32
    requested = os.environ.get("NNTRAINER_BUILD_ISA")
    return {name: sets[name] for name in requested.split(",")} if requested else sets


def measuring_flags(lanes: int, registers: int) -> list[str]:
    """For a build that runs on any processor, and only says what scratch the kernels need on another."""
    portable = ["-DPORTABLE"] * (lanes == 1)
    return [
        f"-DLANES={lanes}",
        f"-DREGISTERS={registers}",
        *portable,
        "-Og",
        "-w",
        "-Wno-psabi",
        *AT_LINK_TIME,
    ]


def extension(name: str, sources: list[Path], flags: list[str]) -> Extension:
    return Extension(
        f"{PACKAGE}._{name}",
        sorted(map(str, sources)),
        include_dirs=[str(SOURCES)],
        extra_compile_args=[*FLAGS, *flags, f"-DMODULE=_{name}"],
        extra_link_args=["-pthread", *flags],
        libraries=LIBRARIES,
        depends=sorted(map(str, SOURCES.rglob("*.h"))),
        py_limited_api=True,
        optional=True,
    )


def is_stale(target: Path) -> bool:
    """Whether an object file is older than anything that the compiler read to make it."""
    rule = target.with_suffix(".d")
    if not (target.exists() and rule.exists()):
        return True
    names = rule.read_text().replace("\\\n", " ").partition(": ")[2].split()
    inputs = map(Path, [*names, "setup.py"])
    return any(not path.exists() or path.stat().st_mtime > target.stat().st_mtime for path in inputs)


class BuildKernels(build_ext):
    """Keeps the objects of each instruction set apart, and compiles the stale ones side by side."""

    def build_extension(self, ext: Extension) -> None:
        directory = str(Path(self.build_temp, ext.name.rpartition(".")[2]))
        objects = self.compiler.object_filenames(ext.sources, output_dir=directory)

        def compile_one(source: str, target: str) -> None:
            if self.force or is_stale(Path(target)):
                flags = [*ext.extra_compile_args, "-MMD"]
                self.compiler.compile(
                    [source], output_dir=directory, include_dirs=ext.include_dirs, extra_postargs=flags
                )

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(compile_one, ext.sources, objects))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=ext.libraries,
            extra_postargs=ext.extra_link_args,
        )


kernels = [*SOURCES.glob("*.c"), *SOURCES.glob("runtime/*.c"), SOURCES / "python/module.c"]
setup(
    ext_modules=[
        extension("cpu", [SOURCES / "python/cpu.c"], []),
        *(extension(name, kernels, flags) for name, flags in instruction_sets().items()),
        *(
            extension(f"{name}_sizes", kernels, measuring_flags(*VECTORS[name]))
            for name in VECTORS
            if name not in ({"baseline", "neon"} & instruction_sets().keys())
        ),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
