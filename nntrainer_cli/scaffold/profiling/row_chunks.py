"""Rows of a table in one buffer, so that each array operation of a profile covers many cells, whatever the source."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.features.feature import FLOAT32_MAX
from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn, ByteTable
from nntrainer_cli.data.sources.float_column import FloatColumn
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array

#: A chunk ends once it has this many cells, or this many bytes.
_CHUNK_CELLS, _CHUNK_BYTES = 1 << 17, 2 << 20
_PADDING = b"\n" * PADDING_BYTES
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
#: An odd multiplier for each 8-byte word of a cell.
_WORD_MULTIPLIERS = np.full(PADDING_BYTES // 8, _HASH_MULTIPLIER).cumprod()


def _mix_bits(words: Array) -> Array:
    words ^= words >> np.uint64(32)
    return words


def hash_cells(cells: ByteColumn) -> Array:
    """Return a uniformly distributed uint64 for each cell, which is the same in every process."""
    lengths = cells.ends - cells.starts
    width = min(8 * math.ceil(lengths.max(initial=1) / 8), PADDING_BYTES)
    hashes = (lengths + 1).astype(np.uint64)
    # A word of zeros adds nothing, so the result does not depend on the lengths of the other cells.
    for words, multiplier in zip(cells.to_matrix(width).view(np.uint64).T, _WORD_MULTIPLIERS, strict=False):
        hashes += _mix_bits(words * multiplier) * _HASH_MULTIPLIER
    if len(long := np.flatnonzero(lengths > PADDING_BYTES)):
        hashes[long] ^= np.fromiter(map(zlib.crc32, cells[long].to_bytes()), np.uint64, len(long))
    return _mix_bits(hashes) * _HASH_MULTIPLIER


def strip_cells(cells: ByteColumn, indices: Array) -> bool:
    """Remove ASCII whitespace from both ends of the cells at `indices`, in place. Return whether there was any."""
    buffer, is_changed = np.frombuffer(cells.buffer, np.uint8), False
    for edges, step, shift in ((cells.starts, 1, 0), (cells.ends, -1, 1)):
        moving = indices[buffer.take(edges.take(indices) - shift) <= ord(" ")]
        while len(moving := moving[cells.starts[moving] < cells.ends[moving]]):
            outermost = buffer.take(edges[moving] - shift)
            moving = moving[(outermost == ord(" ")) | ((outermost >= ord("\t")) & (outermost <= ord("\r")))]
            edges[moving] += step
            is_changed |= bool(len(moving))
    return is_changed


def _copy_cells(cells: ByteColumn) -> ByteColumn:
    """Return `cells` in a buffer that has little else."""
    starts, ends, lengths = cells.starts, cells.ends, cells.ends - cells.starts
    first, last = int(starts.min()), int(ends.max())
    if last - first <= 2 * (int(lengths.sum()) + starts.size):
        content, ends = cells.buffer[first:last], ends - first
    else:  # The buffer holds a column after another.
        ends = lengths.cumsum().reshape(lengths.shape)
        sources = (cells.ends - ends).repeat(lengths.ravel())
        sources += np.arange(len(sources))
        content = np.frombuffer(cells.buffer, np.uint8).take(sources).tobytes()
    ends += PADDING_BYTES
    return ByteColumn(b"".join((_PADDING, content, _PADDING)), ends - lengths, ends)


def _concatenate_texts(columns: Iterable[Column]) -> ByteColumn:
    return ByteColumn.concatenate(list(map(ByteColumn.from_cells, FloatColumn.join_adjacent(columns))))


def _reshape_cells(cells: ByteColumn, column_count: int) -> ByteColumn:
    return ByteColumn(
        cells.buffer, cells.starts.reshape(column_count, -1), cells.ends.reshape(column_count, -1)
    )


@dataclass
class RowChunk:
    """Rows in their order. The profile removes the whitespace around each cell before anything else reads it."""

    #: All columns, in their order. The cells of `float_columns` are empty here.
    table: ByteTable
    #: The columns that the file stores as numbers, all within the range of float32. They are formatted on demand.
    float_columns: Mapping[str, FloatColumn]
    #: For each row: its index among the rows of all files, the line on which it starts, and the index of its file.
    row_indices: Array
    row_numbers: Array
    file_indices: Array
    file_names: Sequence[str]

    @staticmethod
    def concatenate(chunks: Sequence[RowChunk]) -> RowChunk:
        """`chunks` must have the same `float_columns`."""
        first = chunks[0]
        if len(chunks) == 1:
            return first
        return replace(
            first,
            table=replace(first.table, cells=ByteColumn.concatenate([chunk.table.cells for chunk in chunks])),
            float_columns={
                name: FloatColumn.join([chunk.float_columns[name] for chunk in chunks])
                for name in first.float_columns
            },
            row_indices=np.concatenate([chunk.row_indices for chunk in chunks]),
            row_numbers=np.concatenate([chunk.row_numbers for chunk in chunks]),
            file_indices=np.concatenate([chunk.file_indices for chunk in chunks]),
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, name: str) -> ByteColumn:
        return self.float_columns[name] if name in self.float_columns else self.table[name]

    @cached_property
    def is_ascii(self) -> bool:
        return self.table.cells.buffer.isascii()

    def copy_rows(self, rows: slice) -> RowChunk:
        """Return `rows` with a buffer of their own, which has the texts of `float_columns` too."""
        table = replace(self.table, cells=_copy_cells(self.table.slice_rows(rows.start, rows.stop).cells))
        if floats := self.float_columns:
            cells = _concatenate_texts(
                floats[name][rows] if name in floats else table[name] for name in table
            )
            table.cells = _reshape_cells(cells, len(table))
        return replace(
            self,
            table=table,
            float_columns={},
            row_indices=self.row_indices[rows].copy(),
            row_numbers=self.row_numbers[rows].copy(),
            file_indices=self.file_indices[rows].copy(),
        )

    def locate_cell(self, index: int, name: str) -> str:
        """Return the location and the text of the cell of column `name` in the row at `index`, for a message."""
        file_name, text = self.file_names[self.file_indices[index]], self[name][index].strip()
        return f"{file_name}, row {self.row_numbers[index]}, column '{name}': {text[:60]!r}"


def _select_columns(batch: SourceBatch, names: Sequence[str]) -> tuple[ByteColumn, dict[str, FloatColumn]]:
    """Return the cells of a `RowChunk`'s table, and its `float_columns`."""
    if isinstance(batch.columns, ByteTable):
        cells, float_columns = batch.columns.concatenate_columns(names), {}
    else:
        float_columns = {
            name: column
            for name in names
            if isinstance(column := batch[name], FloatColumn)
            and not (np.abs(column.values) > FLOAT32_MAX).any()
        }
        empty = ByteColumn(2 * _PADDING, *np.full((2, batch.row_count), PADDING_BYTES))
        cells = _concatenate_texts(empty if name in float_columns else batch[name] for name in names)
    return _reshape_cells(cells, len(names)), float_columns


def read_chunks(
    batches: Iterable[tuple[int, SourceBatch]], names: Sequence[str], file_names: Sequence[str]
) -> Iterator[RowChunk]:
    """Merge the columns `names` of `batches`, each of which follows the index of its file."""
    positions = {name: position for position, name in enumerate(names)}
    pending: list[RowChunk] = []
    row_count = cell_count = size_bytes = 0
    for file_index, batch in batches:
        cells, float_columns = _select_columns(batch, names)
        if pending and float_columns.keys() != pending[0].float_columns.keys():
            chunk, pending, cell_count, size_bytes = RowChunk.concatenate(pending), [], 0, 0
            yield chunk
        cell_count, size_bytes = cell_count + cells.starts.size, size_bytes + len(cells.buffer)
        row_indices = np.arange(row_count, row_count + batch.row_count)
        row_numbers, file_indices = np.asarray(batch.row_numbers), np.full(batch.row_count, file_index)
        table = ByteTable(positions, cells)
        pending.append(RowChunk(table, float_columns, row_indices, row_numbers, file_indices, file_names))
        row_count += batch.row_count
        if cell_count >= _CHUNK_CELLS or size_bytes >= _CHUNK_BYTES:
            chunk, pending, cell_count, size_bytes = RowChunk.concatenate(pending), [], 0, 0
            yield chunk
    if pending:
        yield RowChunk.concatenate(pending)
