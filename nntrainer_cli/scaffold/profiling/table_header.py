"""Finding a table's header and dialect from its first rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path

from nntrainer_cli.data.cells import Dialect, column_key, require_decoded
from nntrainer_cli.data.classes import are_numbers
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.limits import MAX_TITLE_LINES
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.data.sources.recordings import remove_path_columns
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.profiling.first_row import is_data_row
from nntrainer_cli.scaffold.profiling.number_formats import apply_number_formats, examine_cells

_MAX_ROW_CHARACTERS, _MAX_COLUMNS = 1 << 20, 20_000
#: The rows that decide where the header is and how numbers are written, unless they have more cells or characters.
_FIRST_ROWS, _FIRST_CELLS, _FIRST_CHARACTERS = 500, 30_000, 4 << 20


@dataclass
class TableHeader:
    #: The closed source, which can still find columns by name.
    table: TableSource
    dialect: Dialect
    #: The lines before the header.
    skip_rows: int
    #: The names of the columns that have one, and of those that start with numbers.
    names: list[str]
    number_names: list[str]


@contextmanager
def open_table_file(path: Path, dialect: Dialect, required: Sequence[str]) -> Iterator[TableSource]:
    origin = Origin(str(path))
    with open_regular(path, origin) as file, open_table(file, origin, dialect, required) as table:
        yield table


def _first_rows(path: Path, dialect: Dialect, required: Sequence[str]) -> tuple[TableSource, list[list[str]]]:
    with open_table_file(path, dialect, required) as table:
        rows, character_count = [], 0
        for row in islice(table.read_rows(), min(_FIRST_ROWS, 8 + _FIRST_CELLS // max(1, len(table.names)))):
            rows.append(list(row))
            if (character_count := character_count + sum(map(len, row))) > _FIRST_CHARACTERS:
                break
        return table, rows


def find_header(
    path: Path, dialect: Dialect, required: Sequence[str]
) -> tuple[TableSource, list[list[str]], int]:
    """With no column to look for, it is the first line that the rows after it fit. Also gives the lines before."""
    first_error = None
    try:
        table, rows = _first_rows(path, dialect, required)
        # A spreadsheet pads a title with delimiters, so that it looks like the header of one column.
        if required or sum(map(bool, table.names)) > 1:
            return table, rows, dialect.skip_rows
    except InputError as error:
        if required or error.suggested_key == "quoting":
            raise
        first_error = error
    if dialect.has_header and (found := _skip_titles(path, dialect)):
        return found
    if first_error:
        raise first_error
    return table, rows, dialect.skip_rows


def _skip_titles(path: Path, dialect: Dialect) -> tuple[TableSource, list[list[str]], int] | None:
    for skipped in range(dialect.skip_rows + 1, dialect.skip_rows + MAX_TITLE_LINES):
        try:
            table, rows = _first_rows(path, replace(dialect, skip_rows=skipped), ())
        except InputError as error:
            if error.suggested_key == "quoting":
                raise
            continue
        names = list(filter(None, table.names))
        has_names = len(names) > 1 and all(parse_number(name, False) is None for name in names)
        if rows and has_names and not is_data_row(table.names, rows):
            return table, rows, skipped
    return None


def _reject_data_row(path: Path, dialect: Dialect, required: Sequence[str], keys: TableSection) -> None:
    """Raise an error if the first row is data. It suggests `header` if the `required` columns exist without one."""
    try:
        table, rows = _first_rows(path, dialect, ())
        names = _first_rows(path, replace(dialect, has_header=False), ())[0].names
    except InputError:
        return
    known = set(map(column_key, (*names, *keys.column_names)))
    missing = [name for name in required if column_key(name) not in known]
    if (required and not missing and names != table.names) or is_data_row(table.names, rows):
        cause = f"has no header, since its first row ({', '.join(table.names):.80}) looks like data"
        if not missing:
            raise table.origin.error(cause, "header")
        raise table.origin.error(
            f"{cause}. For '{missing[0]}', use one of {names[0]} to {names[-1]}, or name all columns with "
            "--set train_set.column_names=NAME,NAME,..."
        )


def _units(rows: list[list[str]]) -> list[int]:
    """The columns that are of numbers below the first rows, which may give their units."""
    below = rows[2:]
    columns = range(min(map(len, below), default=0))
    return [
        n
        for n in columns
        if 2 * sum(parse_number(row[n].replace(",", "."), False) is not None for row in below) > len(below)
    ]


def read_header(path: Path, keys: TableSection, required: Sequence[str] = ()) -> TableHeader:
    """`keys` say how the file is written, as far as the user has."""
    dialect = keys.create_dialect(_MAX_ROW_CHARACTERS, _MAX_COLUMNS, allows_missing=True)
    if keys.header and required and not remove_path_columns(required, dialect):
        _reject_data_row(path, replace(dialect, directory_column=None, file_column=None), (), keys)
    try:
        table, first_rows, skipped = find_header(path, dialect, required)
    except InputError as error:
        if required and keys.header:
            _reject_data_row(path, dialect, required, keys)
        # The source suggests that key for any header with a number in it.
        raise InputError(str(error)) if error.suggested_key == "header" else error from None
    if keys.header and not required and is_data_row(table.names, first_rows):
        _reject_data_row(path, dialect, required, keys)
    names = [name for name in table.names if name]
    for name in table.names:
        try:
            require_decoded(name)
        except InputError as error:
            origin = table.origin.within(f"the header, column '{name}'")
            raise origin.error(str(error), error.suggested_key) from None
    if are_numbers(names):
        cause = "its first row is all numbers; expected a header with the columns' names"
        raise table.origin.error(f"{cause}, or --set train_set.header=false")
    columns = zip(table.names, zip_longest(*first_rows, fillvalue=""), strict=False)
    evidence = {name: examine_cells(cells, dialect) for name, cells in columns if name}
    dialect, _ = apply_number_formats(dialect, evidence, keys, table.delimiter)
    numeric = [table.names[position] for position in _units(first_rows) if position < len(table.names)]
    return TableHeader(table, dialect, skipped, names, list(filter(None, numeric)))
