"""Results go to standard output; progress and warnings to standard error."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import click

#: Control characters in users' text are shown, not obeyed by the terminal.
VISIBLE_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


class _StatusLine:
    """A line on the terminal of standard error, which is redrawn in place and erased before a message."""

    _is_drawn = False

    def draw(self, text: str) -> None:
        """Line wrapping is turned off for `text`, since a carriage return could not undo it."""
        self._is_drawn, text = True, text.translate(VISIBLE_CONTROLS).replace("\n", " ")
        click.echo(f"\r\x1b[?7l{text}\x1b[K\x1b[?7h", nl=False, err=True)

    def erase(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            click.echo("\r\x1b[K", nl=False, err=True)


status_line = _StatusLine()


def _write(text: str) -> None:
    """A reader that has left, as `head` does, has all that it wanted. The command still finishes its work."""
    with suppress(BrokenPipeError):
        click.echo(text, nl=False)


def print_result(text: str = "") -> None:
    _write(text.translate(VISIBLE_CONTROLS) + "\n")


def print_fragment(text: str) -> None:
    """Without a line end. A reader that has left ends the command, which has nothing else to give."""
    click.echo(text.translate(VISIBLE_CONTROLS), nl=False)


def print_diagnostic(text: str) -> None:
    status_line.erase()
    click.echo(text.translate(VISIBLE_CONTROLS), err=True)


def print_json(value: Any) -> None:
    """An iterator in a dict is written as a list, a few items at a time, so that a long one takes no memory."""
    for chunk in _json_chunks(value):
        _write(chunk)
    print_result()


def _dumps(value: Any) -> str:
    import json

    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(finite(value))


def _json_chunks(value: Any) -> Iterator[str]:
    if isinstance(value, Iterator):
        yield "["
        for index, items in enumerate(batched(value, 128, strict=False)):
            yield ", " * bool(index) + _dumps(items)[1:-1]
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator | dict) for item in value.values()):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' * bool(index)}{_dumps(key)}: "
            yield from _json_chunks(item)
        yield "}"
    else:
        yield _dumps(value)


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Iterable[Sequence[object]], left: Collection[int] = (0,), indent: str = "") -> str:
    """Aligned columns: those numbered in `left` to the left, the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [c.ljust(widths[i]) if i in left else c.rjust(widths[i]) for i, c in enumerate(row)] for row in cells
    )
    return "\n".join(indent + "  ".join(row).rstrip() for row in aligned)
