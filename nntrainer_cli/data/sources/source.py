"""The interface of a source that is read in order, and the batches that it yields."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from nntrainer_cli.data.columns import Column, ColumnBatch, Schema
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.byte_column import ByteColumn, ByteTable
from nntrainer_cli.data.sources.cell_cache import CellCache
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array


@dataclass
class SourceBatch(ColumnBatch):
    """A batch that knows where its cells came from."""

    origin: Origin
    #: The line on which each row of a table starts, counting from 1.
    row_numbers: Column = ()
    #: The file's own spelling of each column name.
    header: Mapping[str, str] = field(default_factory=dict)
    #: Called with a path and a message template if part of that file is ignored.
    report_ignored: Callable[[str, str], None] | None = None
    #: Shared by the batches of one source.
    cache: CellCache = field(default_factory=CellCache)
    #: For each feature, the values that a worker thread has decoded, by cell.
    preloaded: Mapping[object, Mapping[Any, Any]] = field(default_factory=dict)
    #: The values of columns that several readers parse, such as a date that is a feature and the clock.
    parsed: dict[object, Any] = field(default_factory=dict, init=False)

    def locate_cell(self, index: int, column: str) -> Origin:
        """Return the origin of the cell of `column` in the row at `index`."""
        return self.origin.within(f"row {self.row_numbers[index]}, column '{self.header[column]}'")

    def find_row(self, column: str, cell: Any) -> int:
        """Return the index of the first row in which `column` holds `cell`."""
        return list(self[column]).index(cell)

    def _parse_cell[T](self, column: str, parse: Callable[[Any], T], cell: Any) -> T:
        try:
            return parse(cell)
        except InputError as error:
            origin = self.locate_cell(self.find_row(column, cell), column)
            raise origin.error(str(error), error.suggested_key) from None

    def map_cells[T](self, column: str, parse: Callable[[Any], T]) -> list[T]:
        """Apply `parse` to a column, calling it once for each distinct cell. Its InputError gets the location."""
        cells = list(self[column])
        values = {cell: self._parse_cell(column, parse, cell) for cell in dict.fromkeys(cells)}
        return list(map(values.__getitem__, cells))

    def map_to_numbers(
        self, column: str, parse: Callable[[str], float], owner: object, rows: Array | None = None
    ) -> Array:
        """As `map_cells`, as float64 and for the indices `rows`. Results are cached for each `owner`."""
        cells: Any = self[column]
        if rows is not None:
            cells = cells[rows] if isinstance(cells, ByteColumn) else [*map(cells.__getitem__, rows.tolist())]
        return self.cache.map_cells(cells, partial(self._parse_cell, column, parse), owner)

    def slice_rows(self, start: int, stop: int) -> SourceBatch:
        columns = (
            self.columns.slice_rows(start, stop)
            if isinstance(self.columns, ByteTable)
            else {name: column[start:stop] for name, column in self.columns.items()}
        )
        return replace(
            self, columns=columns, row_count=stop - start, row_numbers=self.row_numbers[start:stop]
        )

    def split_rows(self, row_count: int) -> Iterator[SourceBatch]:
        """Yield all rows, in batches of at most `row_count`."""
        if self.row_count <= row_count:
            yield self
        else:
            for start in range(0, self.row_count, row_count):
                yield self.slice_rows(start, min(start + row_count, self.row_count))


class Source(Protocol):
    def read_schema(self) -> Schema: ...

    def read_batches(self, row_count: int) -> Iterator[SourceBatch]:
        """Yield all rows in order, in batches of at most `row_count`. The rows before an error come first."""


def parse_batch[T](
    batch: SourceBatch,
    parse: Callable[[SourceBatch], T],
    on_bad_row: Callable[[InputError], None] | None = None,
) -> Iterator[tuple[SourceBatch, T]]:
    """Yield `batch` with the result of `parse`, which works column by column.

    If that fails, the batch is bisected: the rows before the first bad one are yielded, and its error is raised or,
    with `on_bad_row`, reported. Results therefore never depend on the batch size.
    """
    try:
        values = parse(batch)
    except InputError as error:
        if batch.row_count == 1:
            if not on_bad_row:
                raise
            on_bad_row(error)
            return
    else:
        yield batch, values
        return
    middle = batch.row_count // 2
    yield from parse_batch(batch.slice_rows(0, middle), parse, on_bad_row)
    yield from parse_batch(batch.slice_rows(middle, batch.row_count), parse, on_bad_row)
