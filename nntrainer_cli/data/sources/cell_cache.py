"""Remembering the number that each distinct cell was parsed as, so that Python runs for few cells of a column."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import numpy as np

from nntrainer_cli.data.sources.byte_column import ByteColumn, decode_cell
from nntrainer_cli.ops.tensor import Array

#: What a `CellCache` holds before it starts again, and the size of an entry without the cell's characters.
_MAX_BYTES, _ENTRY_BYTES = 512 << 10, 128
#: Cells of up to so many 8-byte words are looked up with array operations, in columns of at least so many rows.
_MAX_WORDS, _MIN_INDEXED_ROWS = 4, 256
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _hash_words(words: Array) -> Array:
    hashes: Array = words[:, 0]
    for column in words.T[1:]:
        hashes = hashes * _HASH_MULTIPLIER + column
    return hashes


class _Index:
    """Short cells and their values, sorted by hash. The cells are compared too, so a collision is only a miss."""

    def __init__(self, values: dict[Any, float]) -> None:
        self.entry_count = len(values)
        cells = [cell for cell in values if isinstance(cell, bytes) and len(cell) < 8 * _MAX_WORDS]
        cells = [cell for cell in cells if b"\0" not in cell]
        # A cell that is longer than all of these has a byte where they have padding.
        self._width = 8 * (max(map(len, cells), default=0) // 8 + 1)
        words = np.array(cells, f"S{self._width}").view(np.uint64).reshape(-1, self._width // 8)
        order = (hashes := _hash_words(words)).argsort()
        self._hashes, self._words = hashes[order], words[order].T.copy()
        self._values = np.fromiter(map(values.__getitem__, cells), np.float64)[order]

    def find_values(self, cells: ByteColumn) -> tuple[Array, Array]:
        """Return a value for each of `cells`, and the indices of those that are not in the index."""
        if not len(self._values) or b"\0" in cells.buffer:
            return np.empty(len(cells)), np.arange(len(cells))
        words = cells.to_matrix(self._width).view(np.uint64)
        positions = self._hashes[:-1].searchsorted(_hash_words(words))
        is_missed = (self._words.take(positions, axis=1) != words.T).any(axis=0)
        return self._values.take(positions), np.flatnonzero(is_missed)


class CellCache:
    """Shared by the batches of a source. Each parser, named by its `owner`, has its own entries."""

    def __init__(self) -> None:
        self._values: dict[object, dict[Any, float]] = {}
        self._indexes: dict[object, _Index] = {}
        self._size_bytes = 0

    def map_cells(self, cells: Sequence[str], parse: Callable[[str], float], owner: object) -> Array:
        """Return `parse` of each of `cells` as float64. It is called for new cells, in the order of the rows."""
        if self._size_bytes > _MAX_BYTES:
            self._values, self._indexes, self._size_bytes = {}, {}, 0
        known = self._values.setdefault(owner, {})
        if not isinstance(cells, ByteColumn):
            return self._look_up(cells, parse, known)
        if len(cells) < _MIN_INDEXED_ROWS or not known:
            return self._look_up(cells.to_bytes(), parse, known)
        if owner not in self._indexes or len(known) > 1.25 * self._indexes[owner].entry_count:
            self._indexes[owner] = _Index(known)
        values, missed = self._indexes[owner].find_values(cells)
        if len(missed):
            values[missed] = self._look_up(cells[missed].to_bytes(), parse, known)
        return values

    def _look_up(self, keys: Sequence[Any], parse: Callable[[str], float], known: dict[Any, float]) -> Array:
        with suppress(KeyError):
            return np.fromiter(map(known.__getitem__, keys), np.float64, len(keys))
        for key in filterfalse(known.__contains__, keys):
            known[key] = parse(decode_cell(key) if isinstance(key, bytes) else key)
            self._size_bytes += _ENTRY_BYTES + len(key)
        return np.fromiter(map(known.__getitem__, keys), np.float64, len(keys))
