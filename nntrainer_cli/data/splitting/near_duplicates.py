"""Finding rows that are copies except for a time stamp or an ID."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.external_sort import BLOCK_BYTES, read_blocks, sort_records, spool_records
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.hashing import hash_rows
from nntrainer_cli.data.splitting.discrete_rows import (
    FREQUENT_COUNT,
    FREQUENT_SHARE,
    is_discrete,
    sample_distinct_rows,
)
from nntrainer_cli.ops.tensor import Array

#: Copies must be this share of the rows, plus this multiple of the count that coincidence explains.
_MIN_COPY_SHARE, _COINCIDENCE_FACTOR = 0.01, 4
#: The share of distinct values from which a column of integers may be an ID.
_MIN_DISTINCT_SHARE = 0.99
#: In a wider table, the sample has too few rows to tell IDs and continuous columns.
_MAX_COLUMNS = 512


def _find_identifiers(rows: DiskArray) -> list[int]:
    """Return the columns that, in the first rows, hold distinct integers or increase strictly."""
    sample = rows.take(np.arange(min(rows.samples, BLOCK_BYTES // rows.sample_bytes)))
    distinct_counts = (np.diff(np.sort(sample, axis=0), axis=0) > 0).sum(axis=0) + 1
    is_distinct = distinct_counts >= _MIN_DISTINCT_SHARE * len(sample)
    is_increasing = (np.diff(sample, axis=0) > 0).all(axis=0)
    return list(np.flatnonzero(is_distinct & (sample == np.rint(sample)).all(axis=0) | is_increasing))


def _estimate_collision_probability(column: Array) -> float:
    """Return the probability that two independent rows are equal in `column`, which is of distinct rows."""
    counts = np.unique(column, return_counts=True)[1]
    observed = float((counts * (counts - 1)).sum()) / len(column) ** 2
    values = np.sort(column[~np.isnan(column)])
    # Rounded values collide even if those of the sample do not.
    step = next((10.0**-digits for digits in range(7) if (values == values.round(digits)).all()), 0.0)
    spread = 2 * (values[3 * len(values) // 4] - values[len(values) // 4]) if len(values) else 0
    return max(observed, step / max(spread, step) if step else 0)


def _estimate_min_copies(rows: DiskArray, ignored: Sequence[int], categories: Sequence[int]) -> float:
    """Return the count of copies that is no coincidence; inf if no column besides `ignored` is continuous."""
    sample = sample_distinct_rows(rows, ignored)
    indices = [index for index in range(rows.size) if index not in ignored]
    if all(index in categories or is_discrete(np.unique(sample[:, index]), len(sample)) for index in indices):
        return math.inf
    probability = math.prod(_estimate_collision_probability(sample[:, index]) for index in indices)
    return _MIN_COPY_SHARE * rows.samples + _COINCIDENCE_FACTOR * probability * rows.samples**2 / 2


def _hash_without_columns(
    rows: DiskArray, ignored: Sequence[int], frequent: Sequence[int] = ()
) -> Iterator[Array]:
    """Yield the hash of each row without the columns `ignored` or, if that is in `frequent`, of the whole row."""
    step = BLOCK_BYTES // max(32, rows.sample_bytes)
    for start in range(0, rows.samples, step):
        indices = np.arange(start, min(rows.samples, start + step))
        values = rows.take(indices)
        values[:, ignored] = 0
        hashes = hash_rows(values)
        if frequent and (is_frequent := np.isin(hashes, frequent)).any():
            hashes[is_frequent] = hash_rows(rows.take(indices[is_frequent]))
        yield hashes


def _count_copies(hashes: DiskArray) -> tuple[int, list[int]]:
    """Return the count of rows that repeat an infrequent row, and the frequent hashes, such as an idle sensor's."""
    copy_count, frequent = 0, set()
    for block, is_complete in sort_records(read_blocks(hashes)):
        starts = np.flatnonzero(np.diff(block[:, 0], prepend=-1))
        lengths = np.diff(starts, append=len(block))
        is_frequent = (lengths > max(FREQUENT_COUNT, FREQUENT_SHARE * hashes.samples)) | (not is_complete)
        copy_count += int((lengths[~is_frequent] - 1).sum())
        frequent.update(block[starts[is_frequent], 0].tolist())
    return copy_count, sorted(frequent)


def hash_near_duplicates(field: Field, files: ExitStack) -> tuple[DiskArray, bool] | None:
    """Return a hash of each row of a table that ignores its dates and IDs, and whether any hashes may be equal.

    Return None if the rows must be compared whole, because they would otherwise be equal by coincidence.
    """
    rows, dates = field.array, list(field.feature.datetime_indices)
    if not 1 < rows.size <= _MAX_COLUMNS:
        return None
    for ignored in filter(None, dict.fromkeys([(*sorted({*dates, *_find_identifiers(rows)}),), (*dates,)])):
        min_copies = _estimate_min_copies(rows, ignored, field.feature.category_indices)
        if min_copies >= rows.samples:
            continue
        hashes = spool_records(_hash_without_columns(rows, ignored), 1, files)
        copy_count, frequent = _count_copies(hashes)
        if not (copy_count or frequent):
            return hashes, False
        if copy_count > min_copies:
            return spool_records(_hash_without_columns(rows, ignored, frequent), 1, files), True
    return None
