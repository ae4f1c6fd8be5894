"""The engine's own C sources: those that a plan needs, and the names that they share."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nntrainer_cli.engines import native

SOURCES = Path(native.__file__).parent / "csrc"
POOL = SOURCES / "runtime/pool.c"
#: The library has a binder of its own, which reads constant tables.
_BINDER = SOURCES / "runtime/binder.c"
#: At the margin, and neither local to its file nor a type: a function, or a variable.
_SHARED = re.compile(
    r"^(?!static|typedef|enum|struct|union|[A-Z_]*INLINE|_Static|__attr|[A-Z_]+\(|return)"
    r"(?:_Alignas\(\w+\) )?(?:\w+[ *]+)+(?:\(\*(?:const )?)?(\w+)\s*[(\[;=]",
    re.MULTILINE,
)


class _File(NamedTuple):
    includes: list[Path]
    #: Those that a header declares, or that a source defines.
    shared: set[str]
    #: All other names in it.
    used: set[str]
    #: The preprocessor line on which all that follows its includes depends, or "".
    condition: str


@cache
def _read(path: Path) -> _File:
    text = re.sub(r"(?s)/\*.*?\*/", "", path.read_text())
    included = ((path.parent / name).resolve() for name in re.findall(r'#include "(.+)"', text))
    used = set(re.findall(r"\w+", _SHARED.sub("", text)))
    condition = re.fullmatch(r'(?s)\s*(?:#include "\S+"\s*)*(#ifn?def \w+)\n.*#endif\s*', text)
    headers = [each for each in included if each.exists()]
    return _File(headers, set(_SHARED.findall(text)), used, condition[1] if condition else "")


@cache
def _with_headers(path: Path) -> frozenset[Path]:
    return frozenset([path]).union(*map(_with_headers, _read(path).includes))


def _all(suffix: str) -> list[Path]:
    return sorted(path.resolve() for pattern in ("*", "runtime/*") for path in SOURCES.glob(pattern + suffix))


def shared_names() -> list[str]:
    """They get the model's prefix, so that two models link into one program."""
    return sorted(set().union(*(_read(path).shared for path in _all(".h"))))


def needed_files(kernel_files: Iterable[str], threaded: bool, is_portable: bool) -> dict[str, Path]:
    """These files and all that they include or call, by their names below `csrc`."""
    left_out = {_BINDER.resolve()} | (set() if threaded else {POOL.resolve()})
    other_build = "#ifndef PORTABLE" if is_portable else "#ifdef PORTABLE"
    sources = [path for path in _all(".c") if path not in left_out and _read(path).condition != other_build]
    definers = {name: path for path in sources for name in _read(path).shared}
    names = {"scratch.c", "pool.c", *(Path(file).name for file in kernel_files)}
    waiting, needed = [path for path in sources if path.name in names], set[Path]()
    while waiting:
        files = _with_headers(waiting.pop())
        needed |= files
        declared = set[str]().union(*(_read(path).shared for path in files))
        called = declared & set[str]().union(*(_read(path).used for path in files))
        waiting += {definers[name] for name in called if name in definers} - needed
    needed |= _with_headers((SOURCES / "kernel.h").resolve()) | {(SOURCES / "runtime/processor.h").resolve()}
    return {path.relative_to(SOURCES.resolve()).as_posix(): path for path in sorted(needed)}
