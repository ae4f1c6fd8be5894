"""Profiling the columns of numbers of a wide table together, since a chunk holds few rows of each."""

from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.features.feature import FLOAT32_MAX
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.row_chunks import RowChunk, hash_cells
from nntrainer_cli.scaffold.profiling.sequence_profile import Sequenced
from nntrainer_cli.scaffold.profiling.text_cells import CellClassifier, CellKind
from nntrainer_cli.scaffold.profiling.value_counter import DistinctCells

#: The first rows, which give `Sequenced.steps`.
_STEP_ROWS = 16


class WideNumbers:
    """A column stays here while it has only numbers and blank cells. Then its own metadata takes over."""

    def __init__(self, columns: Sequence[ColumnMetadata], classifier: CellClassifier) -> None:
        """Of `columns`, which are all of the table's, those that do not count their numbers start here."""
        self._columns, self._classifier = columns, classifier
        self.is_held = np.array([not metadata.counts_numbers for metadata in columns])
        self._counts, self._falls = np.zeros((2, len(columns)), np.intp)
        self._lows, self._highs, self._lasts = np.full((3, len(columns)), np.nan)
        self._are_whole = np.ones(len(columns), bool)
        self._first_values, self._row_count = np.empty((len(columns), 0)), 0

    def add_values(self, chunk: RowChunk, first: int, values: Array) -> None:
        """`values` [columns, rows] has the plain decimals of the columns from index `first`, and NaN for others."""
        held = np.flatnonzero(self.is_held[first : first + len(values)])
        if not len(held):
            return
        values, held = values[held], held + first
        has_text = self._parse_other_cells(chunk, held, values)
        for index in held[has_text].tolist():
            self._release_column(index, int(chunk.row_indices[0]))
        values, held = values[~has_text], held[~has_text]
        if not chunk.row_indices[0]:
            if not self._first_values.size:
                self._first_values = np.full((len(self._columns), min(len(chunk), _STEP_ROWS)), np.nan)
            self._first_values[held] = values[:, :_STEP_ROWS]
        self._row_count = int(chunk.row_indices[-1]) + 1
        self._counts[held] += len(chunk) - np.isnan(values).sum(axis=1)
        self._lows[held] = np.fmin(self._lows[held], np.fmin.reduce(values, axis=1))
        self._highs[held] = np.fmax(self._highs[held], np.fmax.reduce(values, axis=1))
        self._are_whole[held] &= ~(np.floor(values) < values).any(axis=1)
        values = np.column_stack([self._lasts[held], values])
        if (is_missing := np.isnan(values))[:, 1:].any():  # A missing cell repeats the number before it.
            sources = np.maximum.accumulate(np.arange(values.shape[1]) * ~is_missing, axis=1)
            values = np.take_along_axis(values, sources, axis=1)
        self._falls[held] += (values[:, 1:] < values[:, :-1]).sum(axis=1)
        self._lasts[held] = values[:, -1]

    def _parse_other_cells(self, chunk: RowChunk, held: Array, values: Array) -> Array:
        """Complete `values` in place. Return whether each column has a cell that is neither a float32 nor blank."""
        for number in self._classifier.dialect.missing_numbers:
            values[values == number] = np.nan
        has_text = np.zeros(len(held), bool)
        columns, rows = np.divmod(np.flatnonzero(np.isnan(values)), values.shape[1])
        if len(rows):
            indices, cells = (held[columns], rows), chunk.table.cells
            cells = ByteColumn(cells.buffer, cells.starts[indices], cells.ends[indices])
            distinct, inverse = DistinctCells.find(hash_cells(cells))
            kinds, numbers = self._classifier.classify_cells(cells[distinct.first_indices])
            values[columns, rows] = numbers[inverse]
            is_text = (kinds != CellKind.BLANK) & ~(np.abs(numbers) <= FLOAT32_MAX)
            has_text[columns[is_text[inverse]]] = True
        return has_text

    def _release_column(self, index: int, row_count: int) -> None:
        """Hand the statistics of the first `row_count` rows to the column's metadata."""
        self.is_held[index], metadata = False, self._columns[index]
        metadata.missing_count = metadata.blank_count = row_count - int(self._counts[index])
        if self._counts[index]:
            first_values = self._first_values[index]
            metadata.numbers = Sequenced(
                count=int(self._counts[index]),
                low=float(self._lows[index]),
                high=float(self._highs[index]),
                last=float(self._lasts[index]),
                falls=int(self._falls[index]),
                whole=bool(self._are_whole[index]),
                steps=np.diff(first_values[~np.isnan(first_values)]).tolist(),
            )

    def release_columns(self) -> None:
        for index in np.flatnonzero(self.is_held).tolist():
            self._release_column(index, self._row_count)
