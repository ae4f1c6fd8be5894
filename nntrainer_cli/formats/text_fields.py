"""Formatting rows of text a column at a time, and escaping users' text for a terminal, a spreadsheet and JSON."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

from nntrainer_cli.formats.escapes import (
    CONTROL_CHARACTER,
    NEEDS_CSV_ESCAPE,
    escape_controls,
    escape_csv_cell,
)

#: A part of each of several rows: one text for all of them, or a text for each.
type Field = str | list[str]

_CHARACTERS_PER_CHUNK = 32 << 10
#: Maps each byte to 0 if it may need an escape anywhere in a cell, to 1 if it may as the first, and else to 2.
_BYTE_CLASSES = bytes(
    0 if not 32 <= byte < 127 or byte in b'",;' else 1 if byte in b" -=+@" else 2 for byte in range(256)
)


def _escape_column(cells: list[str], pattern: re.Pattern[str], escape: Callable[[str], str]) -> list[str]:
    """Call `escape` once for each distinct one of `cells` in which `pattern` occurs."""
    # A separator's class is 0, so any more zeros are in the cells.
    classes = ("\n" + "\n".join(cells)).encode(errors="surrogatepass").translate(_BYTE_CLASSES)
    if classes.count(0) == len(cells) and b"\0\1" not in classes:
        return cells
    escaped = {cell: escape(cell) for cell in filter(pattern.search, set(cells))}
    return list(map(escaped.get, cells, cells, strict=True)) if escaped else cells


def escape_plain_column(cells: list[str]) -> list[str]:
    return _escape_column(cells, CONTROL_CHARACTER, escape_controls)


def escape_csv_column(cells: list[str]) -> list[str]:
    return _escape_column(cells, NEEDS_CSV_ESCAPE, escape_csv_cell)


def format_optional(prefix: str, cells: list[Any], escape: Callable[[list[str]], list[str]]) -> list[Field]:
    """Return the fields of `prefix` and each of `cells`, which are all texts or all numbers. None gives no text."""
    is_constant = cells[0] == cells[-1] and cells.count(cells[0]) == len(cells)
    present = cells[:1] if is_constant else cells
    if has_none := None in present:
        present = [cell for cell in present if cell is not None]
    if not present:
        return []
    texts = escape(present) if isinstance(present[0], str) else list(map(repr, present))
    if not has_none:
        return [prefix, texts[0] if is_constant else texts]
    remaining = iter(texts)
    return [["" if cell is None else prefix + next(remaining) for cell in cells]]


def join_rows(fields: Iterable[Field], row_count: int) -> list[str]:
    columns = (repeat(field, row_count) if isinstance(field, str) else field for field in fields)
    return list(map("".join, zip(*columns, strict=True)))


def _merge_constants(fields: Iterable[Field]) -> Sequence[Field]:
    merged: list[Field] = []
    for field in fields:
        if merged and isinstance(field, str) and isinstance(merged[-1], str):
            merged[-1] += field
        else:
            merged.append(field)
    return merged


def iterate_chunks(fields: Iterable[Field], row_count: int) -> Iterator[str]:
    """Yield the text of all rows in chunks. The `fields` of a single row are consumed lazily, so it may be long."""
    if row_count == 1:
        text = ""
        for field in fields:
            text += field if isinstance(field, str) else field[0]
            if len(text) > _CHARACTERS_PER_CHUNK:
                yield text
                text = ""
        yield text
        return
    merged = _merge_constants(fields)
    pieces, character_count = [""] * (row_count * len(merged)), 0
    for index, field in enumerate(merged):
        pieces[index :: len(merged)] = [field] * row_count if isinstance(field, str) else field
        character_count += len(field) * row_count if isinstance(field, str) else sum(map(len, field))
    step = 1 + len(pieces) * _CHARACTERS_PER_CHUNK // (character_count + 1)
    for start in range(0, len(pieces), step):
        yield "".join(pieces[start : start + step])
