"""Recordings in a directory for each class. The path of a file gives two more columns of its table."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.table import TableSource


def _parse_directory_name(name: str, column: str | None) -> str:
    """Return `name` or, for a Hive partition `column=value`, the value."""
    key, separator, value = name.partition("=")
    if not (separator and column and column_key(key) == column_key(column)):
        return name
    from urllib.parse import unquote

    return "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)


def get_path_cells(name: str, dialect: Dialect) -> dict[str, str]:
    """Return the cell of the dialect's `directory_column` and of its `file_column`, for the file `name`."""
    path = Path(os.path.abspath(name))
    cells = {
        dialect.directory_column: _parse_directory_name(path.parent.name, dialect.directory_column),
        dialect.file_column: f"{path.parent.name}/{path.name}",
    }
    return {column: cell for column, cell in cells.items() if column}


def remove_path_columns(required: Sequence[str], dialect: Dialect) -> list[str]:
    keys = set(map(column_key, filter(None, (dialect.directory_column, dialect.file_column))))
    return [name for name in required if column_key(name) not in keys]


class RecordingSource(TableSource):
    """The stream is the source of one file. A column that the file has itself is not taken from its path."""

    def _read_header(self) -> list[str]:
        present = set(map(column_key, self._stream.names))
        cells = get_path_cells(self.origin.name, self.dialect)
        self._path_cells = {name: cell for name, cell in cells.items() if column_key(name) not in present}
        self.last_row = self._stream.last_row
        return [*self._stream.names, *self._path_cells]

    def _read_blocks(self) -> Iterator[SourceBatch]:
        table, own_count = self._stream, len(self._stream.names)
        table._set_selection(
            {name: position for name, position in self._selected.items() if position < own_count}
        )
        table.number_positions = [position for position in self.number_positions if position < own_count]
        table.label_positions = [position for position in self.label_positions if position < own_count]
        for batch in table._read_blocks():
            columns = {
                name: batch[name]
                if position < own_count
                else [self._path_cells[self.names[position]]] * batch.row_count
                for name, position in self._selected.items()
            }
            yield self._create_batch(columns, batch.row_numbers)
