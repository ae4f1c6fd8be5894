"""Counting the distinct cells of a column in fixed memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.sources.byte_column import ByteColumn, decode_cell
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.row_chunks import hash_cells

#: What is kept of a cell: enough to show that it is too long for a class name, whatever its characters.
_MAX_CELL_BYTES = 4 * (MAX_CLASS_NAME_CHARACTERS + 1)
#: The memory of an entry, without the bytes of its cell.
_ENTRY_BYTES = 64
_MAX_HASH = 2**64 - 1


@dataclass
class DistinctCells:
    """The distinct cells of a column, in the order of their hashes."""

    hashes: Array
    #: The index at which each first occurs, and its number of occurrences.
    first_indices: Array
    counts: Array

    @staticmethod
    def find(hashes: Array) -> tuple[DistinctCells, Array]:
        """Also return, for each of `hashes`, the index of its distinct cell. `np.unique` would sort more slowly."""
        order = hashes.argsort()
        ordered = hashes[order]
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        counts = np.diff(starts, append=len(hashes))
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(starts)).repeat(counts)
        return DistinctCells(ordered[starts], np.minimum.reduceat(order, starts), counts), inverse

    def select(self, indices: Array) -> DistinctCells:
        return DistinctCells(self.hashes[indices], self.first_indices[indices], self.counts[indices])


class CounterSummary(NamedTuple):
    entry_count: int
    scale: int
    #: The occurrences of the most frequent entry.
    max_count: int


class ValueCounter:
    """Exact within `capacity_bytes`. Past that it keeps the cells whose hashes are below a falling threshold.

    Those are a uniform sample of the distinct cells, with exact counts, which does not depend on the order of rows.
    """

    # The entries, in the order of their hashes. Counters without any share these arrays.
    _hashes: Array = np.empty(0, np.uint64)
    _cells: Array = np.empty(0, object)
    _counts: Array = np.empty(0, np.intp)
    _first_rows = _sizes = _counts

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        #: The number of distinct cells that each entry represents.
        self.scale = 1

    def __len__(self) -> int:
        return len(self._hashes)

    def summarize(self) -> CounterSummary:
        return CounterSummary(len(self), self.scale, int(self._counts.max(initial=0)))

    def add_cells(self, cells: ByteColumn, row_indices: Array) -> None:
        hashes = hash_cells(cells)
        if self.scale > 1:
            kept = np.flatnonzero(hashes <= _MAX_HASH // self.scale)
            hashes, cells, row_indices = hashes[kept], cells[kept], row_indices[kept]
        if len(hashes):
            self.add_distinct(DistinctCells.find(hashes)[0], cells, row_indices)

    def add_distinct(self, distinct: DistinctCells, cells: ByteColumn, row_indices: Array) -> None:
        """Count `distinct`, whose indices are those of `cells` and of `row_indices`."""
        if self.scale > 1:
            distinct = distinct.select(distinct.hashes <= _MAX_HASH // self.scale)
        positions = self._hashes.searchsorted(distinct.hashes)
        is_known = np.zeros(len(positions), bool)
        if len(self):
            is_known = self._hashes.take(positions, mode="clip") == distinct.hashes
            self._counts[positions[is_known]] += distinct.counts[is_known]
        if is_known.all():
            return
        new, positions = distinct.select(~is_known), positions[~is_known]
        cells = cells[new.first_indices]
        lengths = np.minimum(cells.ends - cells.starts, _MAX_CELL_BYTES)
        while True:
            old_count = int(self._hashes.searchsorted(np.uint64(_MAX_HASH // self.scale), "right"))
            kept = slice(int(new.hashes.searchsorted(np.uint64(_MAX_HASH // self.scale), "right")))
            if self._sizes[:old_count].sum() + (lengths[kept] + _ENTRY_BYTES).sum() <= self.capacity_bytes:
                break
            self.scale *= 2

        new_positions = positions[kept] + np.arange(kept.stop)
        is_old = np.ones(old_count + kept.stop, bool)
        is_old[new_positions] = False

        def merge(old: Array, added: Array) -> Array:
            merged = np.empty(len(is_old), old.dtype)
            merged[is_old], merged[new_positions] = old[:old_count], added[kept]
            return merged

        truncated = ByteColumn(cells.buffer, cells.starts, cells.starts + lengths)[kept]
        self._cells = merge(self._cells, np.fromiter(truncated.to_bytes(), object, len(truncated)))
        self._hashes, self._counts = merge(self._hashes, new.hashes), merge(self._counts, new.counts)
        self._first_rows = merge(self._first_rows, row_indices[new.first_indices])
        self._sizes = merge(self._sizes, lengths + _ENTRY_BYTES)

    def get_entries(self) -> Iterator[tuple[int, str, int]]:
        """Yield the index of each cell's first row, its text and its count."""
        return zip(
            self._first_rows.tolist(), map(decode_cell, self._cells), self._counts.tolist(), strict=True
        )
