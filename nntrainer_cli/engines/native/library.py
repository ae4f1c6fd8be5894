"""Finds the compiled kernels: one extension module for each instruction set."""

import os
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Protocol, cast

from nntrainer_cli.engines.native._cpu import instruction_sets as supported_sets
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

ISA_VARIABLE = "NNTRAINER_ISA"


class Library(Protocol):
    """What csrc/python/module.c exports."""

    def measure(self, kernel: str, threads: int, arguments: Mapping[str, object], /) -> int: ...
    def list_arguments(
        self, kernel: str, threads: int, arguments: Mapping[str, object], /
    ) -> list[tuple[str, str]]: ...
    def bind(
        self, kernel: str, threads: int, arguments: Mapping[str, object], scratch: Array, /
    ) -> object: ...
    def has_bf16(self) -> bool: ...
    def panel_columns(self) -> int: ...
    def get_lane_count(self) -> int: ...
    def run(self, *calls: object) -> int: ...
    def copy_finite(self, destination: Array, source: Array, /) -> bool: ...
    def kernels(self) -> list[str]: ...
    def describe(self, kernel: str, /) -> tuple[str, int]: ...


_USABLE = tuple(name for name in supported_sets() if find_spec(f"{__package__}._{name}"))
if not _USABLE:
    raise ImportError("the native kernels were not built for this processor")


def instruction_sets() -> tuple[str, ...]:
    """The sets that were built and that this processor runs, the fastest first."""
    return _USABLE


def own_instruction_set() -> str:
    """The one that the environment forces, else the fastest. Raises ImportError if its kernels do not load."""
    name = os.environ.get(ISA_VARIABLE) or _USABLE[0]
    if name not in _USABLE:
        raise InputError(f"{ISA_VARIABLE} is {name!r}, but this machine and build run {', '.join(_USABLE)}")
    load(name)
    return name


def load(instruction_set: str) -> Library:
    """For a set that this machine does not run, a build of the kernels that can only `measure`."""
    if instruction_set in _USABLE:
        return cast(Library, import_module(f"{__package__}._{instruction_set}"))
    try:
        return cast(Library, import_module(f"{__package__}._{instruction_set}_sizes"))
    except ImportError as error:
        raise InputError(
            f"this installation cannot plan for {instruction_set} ({error}); install again with a C compiler"
        ) from None
