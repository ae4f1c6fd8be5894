"""What the sources of tables share: finding columns by name, and reporting bad rows."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, Any

from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.columns import Column, ColumnSpec, Schema
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_TITLE_LINES
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.progress import report_file_position, report_progress
from nntrainer_cli.data.sources.cell_cache import CellCache
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError, suggest


class TableSource:
    """Columns of text cells under a header. A format implements `_read_header` and `_read_blocks`."""

    #: Empty for a format that has none.
    delimiter = ""
    #: For progress: the seekable file of a text format; else the number of the last row, or 0 if it is unknown.
    file: IO[bytes] | None = None
    last_row = 0
    #: Multiplies the size of a block. If it is over 1, the stream must not be a pipe.
    block_factor = 1

    def __init__(
        self,
        stream: Any,
        origin: Origin,
        dialect: Dialect,
        required: Sequence[str],
        hint: str = "",
        on_bad_row: Callable[[InputError], None] | None = None,
    ) -> None:
        """`hint` ends the error about a missing `required` column. With `on_bad_row`, a bad row is skipped."""
        self.origin, self.dialect, self.on_bad_row = origin, dialect, on_bad_row
        self._stream, self._required, self._hint = stream, required, hint
        #: The line on which the next row starts, counting from 1.
        self.row = 1
        self.names = self._read_header()
        self._keys = list(map(column_key, self.names))
        self._width = max((position + 1 for position, name in enumerate(self.names) if name), default=0)
        self._set_selection({})
        self._cache = CellCache()
        #: The positions of the columns that hold numbers, and of the labels. They identify a row of units.
        self.number_positions: Sequence[int] = ()
        self.label_positions: Sequence[int] = ()
        #: Applied to the batches of each block, so that reading ahead neither waits for input nor reorders errors.
        self.preload_batches: Callable[[Iterator[SourceBatch]], Iterator[SourceBatch]] = iter

    def _read_header(self) -> list[str]:
        raise NotImplementedError

    def _read_blocks(self) -> Iterator[SourceBatch]:
        """Yield the selected columns, in batches of any size. The rows read so far precede any wait or error."""
        raise NotImplementedError

    def read_schema(self) -> Schema:
        return Schema(tuple(map(ColumnSpec, self.names)))

    def read_batches(self, row_count: int) -> Iterator[SourceBatch]:
        """Yield the columns that `select_columns` chose."""
        for block in self._read_blocks():
            for batch in self.preload_batches(block.split_rows(row_count)):
                yield batch
                self._report_progress(batch)

    def _report_progress(self, batch: SourceBatch) -> None:
        if self.file:
            report_file_position(self.origin.name, self.file)
        elif batch.row_count:
            report_progress(self.origin.name, "rows", int(batch.row_numbers[-1]), self.last_row)

    def read_rows(self) -> Iterator[tuple[str, ...]]:
        """Yield each row's cells, up to the last named column."""
        self._set_selection({str(position): position for position in range(self._width)})
        for batch in self.read_batches(256):
            yield from zip(*batch.columns.values(), strict=True)

    def _set_selection(self, positions: dict[str, int]) -> None:
        """`positions` has, by name, the position in the file of each column of a batch."""
        self._selected = positions
        self._selected_indices = {name: index for index, name in enumerate(positions)}
        self._spellings = {name: self.names[position] for name, position in positions.items()}

    def _create_batch(self, columns: Mapping[str, Column], row_numbers: Column) -> SourceBatch:
        return SourceBatch(
            columns, len(row_numbers), self.origin, row_numbers, self._spellings, cache=self._cache
        )

    def select_columns(
        self, names: Sequence[str], others: Collection[str] = (), optional: bool = False
    ) -> dict[str, int]:
        """Add the columns that `find_columns` finds to every batch, under the spellings of `names`."""
        positions = self.find_columns(names, others, optional)
        self._set_selection(positions | self._selected)
        return positions

    def find_columns(
        self, names: Sequence[str], others: Collection[str] = (), optional: bool = False
    ) -> dict[str, int]:
        """Return the position of each of `names`; with `optional`, of those that the table has.

        An exact match wins. No other spelling matches a column that one of `names` or `others` matches exactly.
        """
        exact: dict[str, list[int]] = {}
        similar: dict[str, list[int]] = {}
        claimed = {*names, *others}
        for position, (name, key) in enumerate(zip(self.names, self._keys, strict=True)):
            (exact.setdefault(name, []) if name in claimed else similar.setdefault(key, [])).append(position)
        positions = {}
        for name in dict.fromkeys(names):
            matches = exact.get(name) or similar.pop(column_key(name), [])
            if len(matches) > 1:
                spellings = dict.fromkeys(self.names[position] for position in matches)
                hint = f", as {' and '.join(map(repr, spellings))}; name one exactly" * (len(spellings) > 1)
                raise self.origin.error(f"the header has the column '{name}' twice{hint}")
            if matches:
                positions[name] = matches[0]
            elif not optional:
                raise self.origin.error(
                    f"has no column '{name}' apart from one that is used under another spelling"
                )
        return positions

    def require_columns(self, names: Sequence[str], header: Sequence[str] | None = None) -> None:
        header = self.names if header is None else header
        if not set(map(column_key, names)) <= set(map(column_key, header)):
            raise self._create_header_error(names, header)

    def _create_header_error(self, required: Sequence[str], header: Sequence[str]) -> InputError:
        if not any(header):
            return self.origin.error("is empty; expected a header with the columns' names, and rows")
        if re.search("[\0\udc80-\udcff]", "".join(header)):
            return self.origin.error(
                "is not UTF-8 text; save it so, or set 'encoding' (to utf-16 or cp1252, say)", "encoding"
            )
        present = set(map(column_key, header))
        missing = next(name for name in required if column_key(name) not in present)
        hint = suggest(missing, (name[:60] for name in header if name))
        if present.isdisjoint(map(column_key, required)):
            if any(parse_number(name, self.dialect.decimal_comma) is not None for name in header):
                cause = (
                    f"has no column '{missing}', and its first row ({', '.join(header):.80}) looks like data"
                )
                hint = "if it has no header, set 'header = false', and list its columns in 'column_names'"
                return self.origin.error(f"{cause}; {hint}", "header")
            hint += f"; a header must be within {MAX_TITLE_LINES} lines of 'skip_rows', and fit 'delimiter'"
        return self.origin.error(f"has no column '{missing}'; {hint}{self._hint}")

    def _reject_row(self, row: int, message: str, suggested_key: str = "") -> None:
        error = self.origin.within(f"row {row}").error(message, suggested_key)
        if not self.on_bad_row:
            raise error from None
        self.on_bad_row(error)
