"""Finding the column that identifies an entity, such as a recording or a patient, whose rows are not independent.

An ordinary category may determine the label too. So a column must both tie rows together and look like an identifier.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_names import is_quantity_name
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.sample_statistics import (
    SampleTable,
    compute_intraclass_correlations,
    compute_means,
    compute_similarity,
    encode_values,
)
from nntrainer_cli.scaffold.profiling.time_columns import has_sorted_times

_ENTITY_NAME = re.compile(
    r"(?i)id|(patient|subj(ect)?|participant|person|speaker|animal|rec(ording)?|session|trial|clip|video|file"
    r"|device|sensor|machine|serial)[\W_]?(id|no|nr|num(ber)?|name|code)?"
)
_ID_NAME = re.compile(r"(?i:.*[\W_](id|uuid))|.*[a-z](Id|ID)")
_CATEGORY_NAME = re.compile(
    r"(?i)(.*[\W_])?(type|kind|cat(egory)?|class|grade|level|brand|model)([\W_\d].*)?"
)
#: A word or a hash with a digit in it, as opposed to a range or a quantity such as `10-19` or `5 kg`.
_ID_VALUE = re.compile(
    r"(?i)[a-z][\w./\\#-]* ?#?\d[\w./\\-]*|[\da-f-]{6,}(?<!-\d\d)(?<!-\d\d\d)|\d\w*[a-z]\d\w*"
)
#: The similarity from which rows share their label, or are near copies.
_SHARED = 0.9
#: The similarity from which the rows of an entity are not independent.
_DEPENDENT = 0.3
#: The fewest entities: of a column whose name says what it is, or of files; of any other column. Then, many.
_MIN_NAMED_COUNT, _MIN_COUNT, _MANY = 4, 8, 20
#: Of a wider table, columns of numbers are candidates only if they are named as such, or among so many at each end.
_EDGE_COLUMNS = 32


@dataclass
class Candidate:
    """A partition of the sampled rows, by a column or, without one, by file."""

    table: SampleTable
    column: ColumnMetadata | None
    codes: Array

    @cached_property
    def _sizes(self) -> Array:
        return np.bincount(self.codes)

    @cached_property
    def count(self) -> int:
        return self.column.distinct_count if self.column else self.table.profile.files

    @cached_property
    def _effective_count(self) -> float:
        """The number of values, discounted for their imbalance."""
        return len(self.codes) ** 2 / float((self._sizes**2).sum())

    @cached_property
    def is_named(self) -> bool:
        return not self.column or bool(_ENTITY_NAME.fullmatch(self.column.name))

    @cached_property
    def _ranks(self) -> Array:
        return self.table.ranks[:, [each is not self.column for each in self.table.measured_columns]]

    @cached_property
    def label_similarity(self) -> float:
        return self.table.label.compare_groups(self.codes)

    @cached_property
    def _feature_similarity(self) -> float:
        """How alike the measurements of an entity's rows are, beyond what their classes explain."""
        if not self._ranks.shape[1]:
            return 0.0
        return float(
            compute_intraclass_correlations(self.table.label.subtract_from(self._ranks), self.codes).mean()
        )

    @cached_property
    def has_near_copies(self) -> bool:
        columns = [each for each in self.table.measured_columns if each is not self.column]
        deficits = (
            1 - compute_intraclass_correlations(self.table.get_ranks(each)[:, None], self.codes)[0]
            for each in columns
        )
        # Most tables fail at their first columns, so that the others need not be ranked.
        is_alike = all(total <= (1 - _SHARED) * len(columns) for total in accumulate(deficits))
        return len(columns) > 1 and is_alike and self._feature_similarity >= _DEPENDENT

    @cached_property
    def _is_contiguous(self) -> bool:
        return bool(np.count_nonzero(np.diff(self.codes)) < 1.05 * len(self._sizes))

    @property
    def _is_balanced(self) -> bool:
        """Whether the sizes vary far less than those of random draws do."""
        return bool(self._sizes.var() < 0.25 * (self._sizes.mean() - 1))

    @cached_property
    def _is_quantity(self) -> bool:
        """Whether neighbouring numbers have similar rows, which arbitrary identifiers do not."""
        assert self.column
        if is_quantity_name(self.column.name):
            return True
        codes = encode_values(self.table.get_numbers(self.column))
        if self.label_similarity < _SHARED:
            means = compute_means(self._ranks, codes)
            return bool(
                compute_similarity((np.diff(means, axis=0) ** 2).mean(), 2 * means.var(axis=0).mean()) > 0.5
            )
        first_rows, numbers = np.unique(codes, return_index=True)[1], self.column.numbers
        # Entities that are numbered in the order of their classes.
        is_serial = (
            self._is_contiguous and numbers.high - numbers.low < self.count and not 1 < numbers.low < 100
        )
        if is_serial and self.table.label.has_classes:
            return False
        return self.table.label.compare_rows(first_rows[:-1], first_rows[1:]) > 0.4

    @cached_property
    def _has_identifiers(self) -> bool:
        assert self.column
        if _ID_NAME.fullmatch(self.column.name):
            return True
        if not self.column.texts:
            return not self._is_quantity
        cells = list(self.column.sample[:: 1 + len(self.column.sample) // 100])
        return sum(bool(_ID_VALUE.fullmatch(cell)) for cell in cells) > 0.8 * len(cells)

    @cached_property
    def score(self) -> int:
        """The number of ways in which the values are more like those of an identifier than of a category."""
        if not self.column:
            return 0
        if not (self.is_named or self.column.texts or self._has_identifiers):
            return 0
        is_many = self._effective_count >= 0.75 * _MANY and self.count >= _MANY
        return sum(
            (
                2 * self.is_named,
                self._has_identifiers,
                is_many,
                is_many and self.table.profile.rows <= 10 * self.count,
                self._is_contiguous or self._is_balanced,
                self._feature_similarity >= _DEPENDENT and (is_many or self._has_identifiers),
            )
        )

    @cached_property
    def is_entity(self) -> bool:
        label, min_count = self.table.label, _MIN_NAMED_COUNT if self.is_named else _MIN_NAMED_COUNT + 1
        if self.count < min_count or self._effective_count < 0.75 * min_count:
            return False
        if len(self.codes) - len(self._sizes) < 15:  # too few repeats to measure
            return False
        is_shared = self.label_similarity >= _SHARED
        if is_shared and label.has_classes and self.count < 2 * (label.values.max() + 1):
            return False  # A class needs an entity on each side.
        if not self.column or (self.is_named and (self.count >= _MIN_COUNT or self._has_identifiers)):
            return max(self.label_similarity, self._feature_similarity) >= _DEPENDENT
        is_number = 2 * (self.column.numbers.count + self.column.dates.count) > self.column.present
        is_scattered = not self._is_contiguous and self.table.profile.rows < 4 * self.count
        if is_number and is_scattered and self._feature_similarity < _DEPENDENT:
            return False  # As a feature, such a number is too fine to be memorized.
        is_even = self._effective_count >= 0.4 * len(self._sizes)  # A category has a few frequent values.
        if not (is_even and (is_shared or self.has_near_copies)):
            return False
        if self.count >= _MIN_COUNT and (self.column.texts or self._effective_count >= 0.75 * _MIN_COUNT):
            is_rare_word = self.table.profile.rows < 1.8 * self.count and not self._has_identifiers
            # Categories have missing values more often than identifiers do.
            return (
                not is_rare_word
                and self.score >= 2
                and (self._has_identifiers or not self.column.blank_count)
            )
        is_recorded = self.has_near_copies or (self._is_contiguous and not is_number)
        return is_shared and is_recorded and self._has_identifiers


def _may_identify(column: ColumnMetadata, table: SampleTable) -> bool:
    row_count = table.profile.rows
    if column.dates.count and (has_sorted_times(column) or not table.label.has_classes):
        return False
    if _CATEGORY_NAME.fullmatch(column.name) or (
        column.texts and _CATEGORY_NAME.fullmatch(column.sample[0][:40])
    ):
        return False
    if not (column.texts or column.numbers.whole) or column.blank_count > 0.2 * row_count:
        return False
    return _MIN_NAMED_COUNT <= column.distinct_count <= 0.8 * row_count


def _rank_entity(entity: Candidate) -> tuple[int, ...]:
    assert entity.column
    has_id_name = entity.column.name.lower().endswith("id")
    doubt = (0, 0) if entity.is_named else (1, -entity.score - has_id_name)
    return (bool(entity.column.blank_count), *doubt, entity.count)


def find_entities(table: SampleTable) -> list[Candidate]:
    """Return the partitions into entities. The first is the one to split by: the most certain, then the coarsest."""
    profile, edges = table.profile, (*table.columns[:_EDGE_COLUMNS], *table.columns[-_EDGE_COLUMNS:])
    columns = [
        each
        for each in table.columns
        if (each.texts or each in edges or _ENTITY_NAME.fullmatch(each.name)) and _may_identify(each, table)
    ]
    candidates = (Candidate(table, each, table.get_codes(each)) for each in columns)
    entities = [each for each in candidates if each.is_entity]
    entities.sort(key=_rank_entity)
    files = Candidate(table, None, encode_values(profile.sample.file_indices[table.rows]))
    # A column's values may start again in each file.
    if files.is_entity and not (entities and entities[0].count <= files.count):
        entities.insert(0, files)
    return entities
