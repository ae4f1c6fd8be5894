"""Rows in series (a file's, or a group's within a file): splitting them for validation.

Splitting comes first, so that no row is in both a training window and a validation window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice, pairwise
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.hashing import hash_ranges, hash_samples
from nntrainer_cli.data.splitting.split import Splitter, get_indices_by_side
from nntrainer_cli.data.splitting.stratify import Strata, select_latest
from nntrainer_cli.ops.tensor import Array

#: A long series is split in about this many blocks. More would waste more rows at their edges.
_BLOCKS = 50
#: The rows that are assigned to their sides together.
_SPLIT_ROWS = 16_384


class Piece(NamedTuple):
    start: int
    stop: int  # exclusive
    starts_series: bool
    #: A unit goes to one side of the split as a whole.
    starts_unit: bool


def _read_strata(classes: DiskArray | None, class_count: int, rows: Array) -> Array:
    """A missing class counts as the last one."""
    ids = classes.take(rows)[:, 0] if classes else np.zeros(len(rows))
    return np.where(np.isnan(ids), class_count - 1, ids).astype(np.int64)


@dataclass
class Series:
    #: For each series, its number of rows and whether it is the first of its group.
    lengths: DiskArray
    rows: int
    groups: int
    window: int

    def _whole(self) -> Iterator[Piece]:
        start = 0
        for _, chunk in self.lengths.chunks():
            for length, starts_group in chunk.tolist():
                yield Piece(start, start + length, True, bool(starts_group))
                start += length

    def _pieces(self) -> Iterator[Piece]:
        """The units are groups if there are several, and otherwise blocks of rows."""
        if self.groups > 1:
            yield from self._whole()
            return
        block = 1 if self.window == 1 else max(2 * self.window, self.rows // _BLOCKS)
        for series in self._whole():
            length = series.stop - series.start
            count = max(1, length // block)
            for index in range(count):
                start, stop = (series.start + length * edge // count for edge in (index, index + 1))
                yield Piece(start, stop, index == 0, True)

    def shorter_than(self, rows: int) -> int:
        return sum(piece.stop - piece.start < rows for piece in self._whole())

    def latest_runs(self, fraction: float, lead_rows: int) -> Iterator[tuple[range, bool]]:
        """Hold out the end of each group, led by the `lead_rows` that precede its first held-out row."""
        starts = (piece.start for piece in self._whole() if piece.starts_unit)
        groups, cut = pairwise(chain(starts, [self.rows])), 0
        for piece in self._whole():
            if piece.starts_unit:
                first, end = next(groups)
                cut = end - round(fraction * (end - first))
            yield range(piece.start, min(cut, piece.stop)), False
            if cut < piece.stop:
                yield range(max(piece.start, cut - lead_rows), piece.stop), True

    def runs(self) -> Iterator[tuple[range, bool]]:
        """Without a split: each series, none of them held out."""
        return ((range(piece.start, piece.stop), False) for piece in self._whole())

    def _get_row_strata(self, classes: DiskArray | None, class_count: int) -> Strata:
        return lambda: (
            _read_strata(classes, class_count, np.arange(start, min(start + _SPLIT_ROWS, self.rows)))
            for start in range(0, self.rows, _SPLIT_ROWS)
        )

    def split_latest(
        self, classes: DiskArray | None, class_count: int, fraction: float
    ) -> Iterator[tuple[range, bool]]:
        """As `split_runs`, but hold out the last rows of each class."""

        def find_side_changes() -> Iterator[int]:
            start, previous = 0, False
            for sides in select_latest(self._get_row_strata(classes, class_count), class_count, fraction):
                yield from (start + np.flatnonzero(np.diff(sides, prepend=previous))).tolist()
                start, previous = start + len(sides), sides[-1]

        changes, is_held_out = find_side_changes(), False
        change = next(changes, self.rows)
        for start, stop, *_ in self._whole():
            while change < stop:
                yield range(start, change), is_held_out
                start, change, is_held_out = change, next(changes, self.rows), not is_held_out
            yield range(start, stop), is_held_out

    def split_rows(
        self, inputs: Sequence[Field], classes: DiskArray | None, class_count: int, splitter: Splitter
    ) -> Iterator[tuple[Array, bool]]:
        """As `split_runs` where each row is a unit, but with arrays of rows in place of their runs."""
        strata = self._get_row_strata(classes, class_count)
        return get_indices_by_side(splitter.assign(strata, class_count, hash_samples(inputs), inputs))

    def _hash_units(self, inputs: Sequence[Field]) -> Iterator[Array]:
        starts = (piece.start for piece in self._pieces() if piece.starts_unit)
        hashes = hash_ranges(hash_samples(inputs), pairwise(chain(starts, [self.rows])))
        return (np.array(chunk, np.int64) for chunk in batched(hashes, 2048, strict=False))

    def split_runs(
        self, inputs: Sequence[Field], classes: DiskArray | None, class_count: int, splitter: Splitter
    ) -> Iterator[tuple[range, bool]]:
        """Unbroken stretches of rows, and whether each is held out.

        A unit's class is that of its last row. Units whose rows have the same `inputs` are copies.
        """

        def strata() -> Iterator[Array]:
            last_rows = (piece.stop - 1 for piece in self._pieces() if piece.starts_unit)
            while len(rows := np.fromiter(islice(last_rows, 2048), np.int64)):
                yield _read_strata(classes, class_count, rows)

        held_out = splitter.assign(strata, class_count, self._hash_units(inputs))
        sides = (side for chunk in held_out for side in chunk.tolist())
        run, held = range(0), False
        for piece in self._pieces():
            side = next(sides) if piece.starts_unit else held
            if piece.starts_series or side != held:
                yield run, held
                run, held = range(piece.start, piece.stop), side
            else:
                run = range(run.start, piece.stop)
        yield run, held
