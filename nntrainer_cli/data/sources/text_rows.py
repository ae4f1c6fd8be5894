"""The records of a language model that are not JSON Lines: the elements of a JSON array, or the rows of a table."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.json_text import parse_literal
from nntrainer_cli.data.limits import MAX_TITLE_LINES
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.data.sources.json_elements import read_elements
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.data.sources.text_reader import TextReader
from nntrainer_cli.errors import InputError

_OBJECT_START = re.compile(r"\s*(\[\s*)?{")
#: A cell is a message, or a list of them, if it has one of these keys. Any other JSON in a cell is text.
_MESSAGE_KEYS = ("role", "from")
_LABEL_VALUES = {"true": True, "false": False}


def read_array(
    file: IO[bytes], origin: Origin, decoder: json.JSONDecoder, dialect: Dialect
) -> Iterator[tuple[int, Any]]:
    chunks = read_elements(
        TextReader(file, dialect.encoding, origin), decoder, dialect.max_row_characters, origin
    )
    return enumerate(chain.from_iterable(chunks), 1)


def _parse_cell(name: str, cell: str) -> Any:
    if _OBJECT_START.match(cell):
        with suppress(ValueError):
            value = parse_literal(cell)
            if any(key in (value[0] if isinstance(value, list) else value) for key in _MESSAGE_KEYS):
                return value
    return _LABEL_VALUES.get(cell.lower(), cell or None) if name == "label" else cell or None


def _open_table(
    path: Path, origin: Origin, dialect: Dialect, known_names: Collection[str], files: ExitStack
) -> TableSource:
    """The header is the first line that has one of `known_names`. If no line has, it is the first of all."""
    known_keys, first_row = set(map(column_key, known_names)), dialect.skip_rows
    for skip_rows in (
        range(first_row, first_row + MAX_TITLE_LINES) if known_keys and dialect.has_header else ()
    ):
        with suppress(InputError), ExitStack() as attempt:
            file = attempt.enter_context(open_regular(path, origin))
            table = attempt.enter_context(open_table(file, origin, replace(dialect, skip_rows=skip_rows), ()))
            if not (table.delimiter and known_keys.isdisjoint(map(column_key, table.names))):
                files.enter_context(attempt.pop_all())
                return table
    file = files.enter_context(open_regular(path, origin))
    return files.enter_context(open_table(file, origin, dialect, ()))


def read_table_records(
    path: Path, origin: Origin, dialect: Dialect, known_names: Collection[str]
) -> Iterator[tuple[int, Any]]:
    """Yield the number and the record of each row. An empty cell is null."""
    with ExitStack() as files:
        table = _open_table(path, origin, dialect, known_names, files)
        names = list(table.select_columns(list(filter(None, table.names))))
        for batch in table.read_batches(64):
            for row, *cells in zip(batch.row_numbers, *map(batch.columns.__getitem__, names), strict=True):
                yield (
                    int(row),
                    {name: _parse_cell(name, cell) for name, cell in zip(names, cells, strict=True)},
                )
