"""Testing whether some columns of a table's sample tell groups of its rows apart."""

import math
from collections.abc import Sequence

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.row_chunks import hash_cells
from nntrainer_cli.scaffold.profiling.sample_statistics import compute_ranks

#: The probability of a false finding, over all the tests of one call.
_SIGNIFICANCE = 0.002
#: The fraction of the groups' entropy that a column must explain. In a large sample, any drift is significant.
_MIN_EXPLAINED_ENTROPY = 0.05
_MAX_LEVELS, _MAX_COLUMNS = 12, 200


def _compute_entropy(counts: Array) -> float:
    fractions = counts[counts > 0] / counts.sum()
    return float(-(fractions * np.log(fractions)).sum())


def _compute_p_value(groups: Array, levels: Array) -> float:
    """Run a G-test of independence on two arrays of small integers. Return 1 if the association is weak."""
    table = np.zeros((groups.max() + 1, levels.max() + 1))
    np.add.at(table, (groups, levels), 1)
    group_counts, level_counts = table.sum(axis=1), table.sum(axis=0)
    freedom = (np.count_nonzero(group_counts) - 1) * (np.count_nonzero(level_counts) - 1)
    entropy = _compute_entropy(group_counts)
    information = entropy + _compute_entropy(level_counts) - _compute_entropy(table)
    if not freedom or information < _MIN_EXPLAINED_ENTROPY * entropy:
        return 1.0
    # The cube root of a chi-squared variable is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    score = (math.cbrt(2 * len(groups) * information / freedom) - 1 + variance) / math.sqrt(variance)
    return math.erfc(score / math.sqrt(2)) / 2


def _get_levels(values: Array) -> list[Array]:
    """Return discretizations of `values`: quantiles of floats, or the most frequent of hashes."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    if values.dtype.kind == "f" and len(distinct) > 2:
        quantiles = compute_ranks(values)
        return [(quantiles * count).astype(np.intp) for count in (2, 6)]
    ranks = (-counts).argsort(kind="stable").argsort()
    return [np.where(counts > 1, np.minimum(ranks, _MAX_LEVELS), _MAX_LEVELS)[inverse]]


class Predictors:
    """The sampled values of some columns. A column that only rises, as a row number does, is left out."""

    def __init__(self, columns: Sequence[ColumnMetadata]) -> None:
        self._values: list[Array] = []
        for column in columns[:_MAX_COLUMNS]:
            is_counter = not column.numbers.falls and column.distinct_count > _MAX_LEVELS and len(columns) > 1
            if column.numbers.count > 4 * column.texts and column.distinct_count > _MAX_LEVELS:
                self._values += [] if is_counter else [column.parse_sample()]
            elif 2 * column.dates.count <= column.present:
                self._values.append(hash_cells(column.sample))

    def can_distinguish(self, groups: Array, comparison_count: int = 1) -> bool:
        """`groups` has a small integer for each row of the sample, or -1. `comparison_count` calls are made."""
        p_values = []
        for values in self._values:
            if len(rows := np.flatnonzero((groups >= 0) & (values == values))):  # NaN is a missing number.
                p_values += [_compute_p_value(groups[rows], levels) for levels in _get_levels(values[rows])]
        return bool(p_values) and min(p_values) * len(p_values) * comparison_count < _SIGNIFICANCE
