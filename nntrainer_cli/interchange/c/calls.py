"""A schedule as one table of calls, for every number of samples that it may be run with.

Nearly every argument is constant or grows evenly with the samples, so one entry serves a whole range of them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard, cast

from nntrainer_cli.interchange.c import text
from nntrainer_cli.ops.control import GradientOverflowError, LossNotFiniteError

#: The library's own kernel, which copies bytes or sets them to zero, and the size of its arguments.
FILL, FILL_BYTES = "fill_bytes", 32
#: As `Library.list_arguments` would give them.
FILL_ARGUMENTS = (("bytes", "integer"), ("from", "array"), ("to", "array"))
_OUTCOMES: Mapping[type[Exception] | None, str] = {
    LossNotFiniteError: "STOPPED_BY_LOSS",
    GradientOverflowError: "STOPPED_BY_OVERFLOW",
}
_LONG = 1 << 31


class Offset(int):
    """In the arena, in bytes."""


class WholeReal(int):
    """An integer that its routine takes as a real number."""


#: A number, an offset, or the C name of a constant array.
Value = int | float | str


class Placed(NamedTuple):
    """A launch for one number of samples."""

    layer: str
    phase: str
    routine: str
    #: In the order in which the routine's BIND takes them. An absent array is None.
    arguments: Sequence[tuple[str, Value | None]]
    scratch: int = 0
    scratch_bytes: int = 0
    error: type[Exception] | None = None


def convert_argument(value: Any, kind: str) -> Value | None:
    """Return `value` as an argument of the `kind` that `Library.list_arguments` gives."""
    if kind == "real":
        return WholeReal(value) if isinstance(value, int) else float(value)
    return int(value) if kind == "integer" else cast(Value | None, value)


def create_fill(layer: str, phase: str, size_bytes: int, source: Value | None, target: Value) -> Placed:
    """Return the launch that copies `source` to `target`, or that sets `target` to zero."""
    names = (name for name, _ in FILL_ARGUMENTS)
    return Placed(layer, phase, FILL, list(zip(names, (size_bytes, source, target), strict=True)))


def _may_grow(value: Value | None) -> TypeGuard[int]:
    return isinstance(value, Offset) or (isinstance(value, int) and abs(value) < _LONG)


def _fixed_part(launch: Placed) -> object:
    arguments = [(name, type(v), None if _may_grow(v) else v) for name, v in launch.arguments]
    return launch.routine, launch.scratch, arguments


@dataclass
class Entry:
    first: Placed
    minimum: int
    maximum: int
    scratch_bytes: int
    per_row: Mapping[str, int]

    def take_in(self, rows: int, launch: Placed) -> bool:
        """Serve this larger number of samples too, if that needs no other entry."""
        if _fixed_part(launch) != _fixed_part(self.first):
            return False
        growth = {
            name: divmod(value - first, rows - self.minimum)
            for (name, value), (_, first) in zip(launch.arguments, self.first.arguments, strict=True)
            if _may_grow(value) and _may_grow(first) and value != first
        }
        per_row = {name: each for name, (each, _) in growth.items()}
        if any(rest or abs(each) * rows >= _LONG // 2 for each, rest in growth.values()):
            return False
        if self.maximum > self.minimum and per_row != self.per_row:
            return False
        self.maximum, self.per_row = rows, per_row
        self.scratch_bytes = max(self.scratch_bytes, launch.scratch_bytes)
        return True

    def _format_argument(self, name: str, value: Value | None) -> tuple[str, str]:
        """Return the letter of its kind and its macro, as in library/plan.h."""
        if isinstance(value, str):
            return "c", f"CONSTANT({name}, {value})"
        if isinstance(value, WholeReal) and name not in self.per_row:
            value = float(value)
        if isinstance(value, float) and (value or math.copysign(1, value) < 0):
            return "n", f"NUMBER({name}, {text.double(value)})"
        if value and not _may_grow(value):
            return "w", f"WIDE({name}, {value + 1} - 1)" if value == -(1 << 63) else f"WIDE({name}, {value})"
        letter, kind = ("a", "ARENA") if isinstance(value, Offset) else ("i", "WHOLE")
        if each := self.per_row.get(name):
            return letter.upper(), f"{kind}_BY_ROWS({name}, {(value or 0) - each * self.minimum}, {each})"
        if value or isinstance(value, Offset):
            return letter, f"{kind}({name}, {int(value)})"
        return "0", f"ZERO({name})"

    def lines(self, prefix: str) -> Iterator[str]:
        first = self.first
        head = [f"&{prefix}_{first.routine}_kernel", f"ROWS({self.minimum}, {self.maximum})"]
        head += [f"SCRATCH_AT({first.scratch}, {self.scratch_bytes})"] * bool(self.scratch_bytes)
        head += [f".if_stopped = {_OUTCOMES[first.error]}"] if first.error in _OUTCOMES else []
        yield f"    {{LAYER({text.string(first.layer)}) {', '.join(head)}, /* {first.phase} */"
        arguments = [self._format_argument(name, value) for name, value in first.arguments]
        line = f'     WITH("{"".join(letter for letter, _ in arguments)}",'
        for _, macro in arguments:
            if len(line) + len(macro) > 116:
                yield line
                line = " " * 9
            line += f" {macro}"
        yield line + ")},"


def merged(launches_by_rows: Iterable[tuple[int, Mapping[tuple[int, int], Placed]]]) -> list[Entry]:
    """The numbers of samples must rise. Each launch is keyed by its place in the order of running."""
    entries: defaultdict[tuple[int, int], list[Entry]] = defaultdict(list)
    before = None
    for rows, launches in launches_by_rows:
        for place, launch in launches.items():
            own = entries[place]
            if not (own and own[-1].maximum == before and own[-1].take_in(rows, launch)):
                own.append(Entry(launch, rows, rows, launch.scratch_bytes, {}))
        before = rows
    return [entry for place in sorted(entries) for entry in entries[place]]
