"""A table's sample as numbers, and measures of how alike some of its rows are."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.data.hashing import hash_rows
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.row_chunks import hash_cells
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile

#: Of a wider table, only so many columns of numbers are measured.
_MAX_MEASUREMENTS = 16
#: Of a wider table, about so many columns tell whether two rows are copies.
_MAX_HASHED_COLUMNS = 256
#: A column of numbers with fewer distinct values is a code or a flag.
_MIN_MEASUREMENT_VALUES = 6


def encode_values(values: Array) -> Array:
    """Return the index of each value among the sorted distinct `values`."""
    return np.asarray(np.unique(values, return_inverse=True)[1])


def compute_ranks(values: Array) -> Array:
    """Return the average rank of each value, in 0..1, so that no outlier dominates. NaN gets the median."""
    is_present, ranks = ~np.isnan(values), np.full(len(values), 0.5)
    _, codes, counts = np.unique(values[is_present], return_inverse=True, return_counts=True)
    ranks[is_present] = (counts.cumsum() - counts / 2)[codes] / max(1, len(codes))
    return ranks


def compute_means(values: Array, codes: Array) -> Array:
    """Return [groups, columns]: the mean of `values` [rows, columns] for each code."""
    counts = np.bincount(codes)
    sums = np.array([np.bincount(codes, column) for column in values.T]).reshape(-1, len(counts))
    return np.asarray(sums.T / np.maximum(counts, 1)[:, None])


def subtract_means(values: Array, codes: Array) -> Array:
    return np.asarray(values - compute_means(values, codes)[codes])


def compute_similarity(within: Array | float, total: Array | float) -> Array:
    """Return 1 - `within` / `total` of two dispersions: 1 for rows that are equal, 0 for rows that are unrelated."""
    return np.where(total > 1e-12, 1 - within / np.maximum(total, 1e-12), 0.0)


def compute_intraclass_correlations(values: Array, codes: Array) -> Array:
    """Return, for each column of `values`, the share of its variance that the groups `codes` explain beyond chance."""
    within = (subtract_means(values, codes) ** 2).sum(axis=0) / max(1, len(codes) - codes.max() - 1)
    return compute_similarity(within, values.var(axis=0))


@dataclass
class Label:
    """The label of each sampled row: a class index, or else a rank."""

    values: Array
    has_classes: bool

    def _get_dispersion(self) -> float:
        """Return the mean distance of two rows that are drawn at random."""
        if self.has_classes:
            return 1 - float(((np.bincount(self.values) / len(self.values)) ** 2).sum())
        return 2 * float(self.values.var())

    def compare_rows(self, first: Array, second: Array) -> float:
        """Return the similarity of the labels of the pairs of rows `first` and `second`."""
        differences = self.values[first] - self.values[second]
        distances = differences != 0 if self.has_classes else differences**2
        return float(compute_similarity(distances.mean(), self._get_dispersion()))

    def compare_groups(self, codes: Array) -> float:
        """Return the similarity of the labels of rows that have the same code."""
        if not self.has_classes:
            return float(compute_intraclass_correlations(self.values[:, None], codes)[0])
        sizes, class_count = np.bincount(codes), int(self.values.max()) + 1
        cells, counts = np.unique(codes * class_count + self.values, return_counts=True)
        impurity = len(codes) - (counts**2 / sizes[cells // class_count]).sum()
        return float(compute_similarity(impurity / max(1, len(codes) - len(sizes)), self._get_dispersion()))

    def subtract_from(self, values: Array) -> Array:
        """Return `values` [rows, columns] without the mean of each row's class."""
        return subtract_means(values, self.values) if self.has_classes else values


class SampleTable:
    """The labelled rows of a profile's sample. Copies count once, since the split keeps them together anyway."""

    def __init__(self, profile: TableProfile, label: ColumnMetadata, has_classes: bool) -> None:
        columns = [each for each in profile.columns if each not in profile.required]
        self.profile, self.columns = profile, columns
        numbers = [each for each in columns if each.numbers.count > 4 * each.texts]
        numbers = [each for each in numbers if each.distinct_count >= _MIN_MEASUREMENT_VALUES]
        self.measured_columns = numbers[:: 1 + len(numbers) // (_MAX_MEASUREMENTS + 1)]
        hashes = hash_cells(label.sample)
        for each in columns[:: 1 + len(columns) // _MAX_HASHED_COLUMNS]:
            if not (each.is_unique and each.numbers.whole and not each.dates.count):  # such as a row's ID
                hashes = hash_rows(np.stack([hashes, hash_cells(each.sample)], axis=1)).view(np.uint64)
        #: The indices in the sample of the rows that are kept.
        self.rows = np.sort(np.unique(hashes, return_index=True)[1])
        self.rows = self.rows[(label.sample.ends > label.sample.starts)[self.rows]]
        values = self.get_codes(label) if has_classes else compute_ranks(self.get_numbers(label))
        self.label = Label(values, has_classes)
        self._ranks: dict[str, Array] = {}

    def get_ranks(self, column: ColumnMetadata) -> Array:
        if column.name not in self._ranks:
            self._ranks[column.name] = compute_ranks(self.get_numbers(column))
        return self._ranks[column.name]

    @property
    def ranks(self) -> Array:
        """The ranks [rows, columns] of `measured_columns`."""
        return np.array(list(map(self.get_ranks, self.measured_columns))).reshape(-1, len(self.rows)).T

    def get_codes(self, column: ColumnMetadata) -> Array:
        return encode_values(hash_cells(column.sample[self.rows]))

    def get_numbers(self, column: ColumnMetadata) -> Array:
        """NaN stands for any cell that is no number."""
        return np.asarray(column.parse_sample()[self.rows])
