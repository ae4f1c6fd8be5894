"""Telling rows that repeat by nature, as those of a few categorical columns do, from copies."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.external_sort import BLOCK_BYTES
from nntrainer_cli.data.hashing import hash_rows
from nntrainer_cli.data.order import permute
from nntrainer_cli.ops.tensor import Array

#: Wider rows, such as images, are never taken for discrete.
_MAX_COLUMNS = 64
#: A discrete row repeats by nature if it is this share of all rows, and occurs more often than this count.
FREQUENT_SHARE, FREQUENT_COUNT = 0.01, 20


def sample_distinct_rows(rows: DiskArray, ignored: Sequence[int] = ()) -> Array:
    """Return the distinct rows of a random sample, with 0 in the columns `ignored`."""
    count = min(rows.samples, BLOCK_BYTES // (8 * rows.size))
    sample = rows.take(np.sort(permute(0, rows.samples, np.arange(count)))).astype(np.float64)
    sample[:, list(ignored)] = 0
    return np.asarray(sample[np.unique(hash_rows(sample.copy()), return_index=True)[1]])


def is_discrete(values: Array, row_count: int) -> bool:
    """Whether the distinct `values` of a column recur among `row_count` distinct rows, or are dense integers."""
    values = values[~np.isnan(values)]
    if 2 * len(values) <= row_count:
        return True
    return bool((values == np.rint(values)).all() and np.ptp(values) < 2 * len(values))


def find_max_copies(rows: DiskArray, category_indices: Collection[int], distinct_count: int) -> float:
    """Return how often a row may occur and still be taken for copies of one observation.

    It is 1 if the `distinct_count` different rows fill half of their columns' combinations: new data then repeats them
    too, and holding out whole combinations would only hide them from training. With a continuous column it is inf.
    """
    if rows.size > _MAX_COLUMNS:
        return math.inf
    sample, columns = sample_distinct_rows(rows), []
    for index, column in enumerate(sample.T):
        values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        if index not in category_indices and not is_discrete(values, len(sample)):
            return math.inf
        columns.append((len(sample) ** 2 / float((counts**2).sum()), codes))
    combination_count, prefixes = 1.0, np.zeros(len(sample), np.int64)
    for effective_count, codes in sorted(columns, key=lambda column: -column[0]):
        refined = np.unique(prefixes * len(sample) + codes, return_inverse=True)[1]
        if refined.max() > prefixes.max():  # Otherwise the earlier columns determine this one.
            combination_count, prefixes = combination_count * effective_count, refined
    if combination_count <= 2 * distinct_count:
        return 1
    return max(FREQUENT_COUNT, FREQUENT_SHARE * rows.samples)
