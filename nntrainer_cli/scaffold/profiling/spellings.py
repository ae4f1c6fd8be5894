"""Deciding which spellings of a class or a category are one value, and whether `NA` is a value at all."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nntrainer_cli.data.cells import column_key, is_blank
from nntrainer_cli.data.classes import class_name, fold_spelling, get_spelling, name_classes
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.association import Predictors
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile
from nntrainer_cli.scaffold.template import class_list

#: The markers of a missing value that are also names of things, in lower case.
_NAME_LIKE_MARKERS = ("na", "null", "none", "nil")
#: The most frequent groups of spellings that are tested in a column.
_MAX_TESTED_GROUPS = 200
#: A column of numbers may hold codes if it has up to this many values, or if each has so many rows on average.
_MAX_FEW_CODES, _MIN_ROWS_PER_CODE = 10, 5
#: With more values than this, numbers that are equal in value are not tested for a difference.
_MAX_CODES = 1000
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{2,3}")


def _group_spellings(counts: Counter[str], get_key: Callable[[str], str]) -> list[list[str]]:
    """Return the spellings that share a key. The most frequent ones come first, also within each group."""
    groups: dict[str, list[str]] = {}
    for spelling, _ in counts.most_common():
        groups.setdefault(get_key(spelling), []).append(spelling)
    return list(groups.values())


def _fold_category(spelling: str) -> str:
    return "" if is_blank(spelling) else fold_spelling(spelling)


def _has_zero_padding(cells: ByteColumn) -> bool:
    first, second = cells.to_matrix(2).T
    return bool(((first == ord("0")) & (second >= ord("0")) & (second <= ord("9"))).any())


def _has_uneven_zeros(cells: ByteColumn) -> bool:
    """Whether some fractions end in 0 although their lengths differ, as in no program's output."""
    fractions = set(re.findall("[.,]([0-9]+)", "\n".join(cells[:: 1 + len(cells) // _MAX_CODES])))
    return len(set(map(len, fractions))) > 1 and any(each[1:].endswith("0") for each in fractions)


def _are_abbreviations(names: Collection[str]) -> bool:
    """Whether `NA` would look like one of `names`, as it does beside `EU` and `APAC`."""
    matches = [re.fullmatch("(?!YES$|TRUE$|FALSE$|MALE$|FEMALE$)[A-Z]{2,5}", name) for name in names]
    return sum(map(bool, matches)) > len(names) / 2 and any(len(name) == 2 for name in set(names) - {"NO"})


class ColumnSpellings:
    """The spellings in one column, and the evidence of the other columns about them."""

    def __init__(self, column: ColumnMetadata, profile: TableProfile) -> None:
        self.column, self._profile = column, profile
        self.is_exact = column_key(column.name) in map(column_key, profile.keys.exact_spelling)

    @cached_property
    def _others(self) -> list[ColumnMetadata]:
        return [each for each in self._profile.columns if each is not self.column]

    def count_spellings(self, cells: Iterable[tuple[str, int]]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for cell, count in cells:
            counts[self._get_spelling(cell)] += count
        return counts

    def _get_spelling(self, cell: str) -> str:
        dialect = self._profile.dialect
        return "" if dialect.is_declared_missing(cell) else get_spelling(cell, dialect.decimal_comma)

    @cached_property
    def counts(self) -> Counter[str]:
        """The count of each spelling. That of an empty cell, or of one of `missing_values`, is empty."""
        return self.count_spellings((*self.column.values.items(), *self.column.blank_values.items()))

    @cached_property
    def _predictors(self) -> Predictors:
        """The labels tell the spellings of a feature apart, and the features those of a label."""
        labels = self._profile.required
        return Predictors(labels if labels and self.column not in labels else self._others)

    @cached_property
    def _sample_ids(self) -> tuple[dict[str, int], Array]:
        """An id for each spelling in the sample, and the id of each row."""
        cells, ids = list(self.column.sample), dict[str, int]()
        cell_ids = {cell: ids.setdefault(self._get_spelling(cell), len(ids)) for cell in dict.fromkeys(cells)}
        return ids, np.fromiter(map(cell_ids.__getitem__, cells), np.intp, len(cells))

    def can_distinguish(self, groups: Sequence[Collection[str]], comparison_count: int = 1) -> bool:
        """Whether the other columns tell apart the rows that have the spellings of each of `groups`."""
        ids, row_ids = self._sample_ids
        group_ids = np.full(len(ids), -1)
        for index, spellings in enumerate(groups):
            group_ids[[ids[spelling] for spelling in spellings if spelling in ids]] = index
        return self._predictors.can_distinguish(group_ids[row_ids], comparison_count)

    def find_distinct_groups(self, groups: Iterable[list[str]]) -> list[list[str]]:
        """Return those of `groups` whose spellings the other columns tell apart."""
        tested = [group for group in groups if len(group) > 1][:_MAX_TESTED_GROUPS]
        return [group for group in tested if self.can_distinguish(list(zip(group[:8])), len(tested))]

    def needs_exact_categories(self) -> bool:
        """Whether the column of a feature needs the key `exact_spelling`."""
        if self.is_exact or ("NA" in self.counts and _are_abbreviations(self.column.values)):
            return True
        return bool(self.find_distinct_groups(_group_spellings(self.counts, _fold_category)))

    def holds_codes(self, is_label: bool) -> bool:
        """Whether the column's numbers are names, because their values would lose what their spellings tell."""
        column = self.column
        is_few = column.distinct_count <= _MAX_FEW_CODES
        if not (is_few or _MIN_ROWS_PER_CODE * column.distinct_count <= column.present) or column.scale > 1:
            return False
        if self.is_exact:
            return True
        is_inexact = max(column.numbers.high, -column.numbers.low) >= 2**53
        if is_inexact and all(name.lstrip("-").isdigit() for name in column.values):
            return True
        is_padded = _has_zero_padding(column.sample)
        if is_label and column.numbers.whole and is_padded:
            return True
        if column.distinct_count > _MAX_CODES or (column.numbers.whole and not is_padded):
            return False
        if not (is_label or is_padded or _has_uneven_zeros(column.sample)):
            return False
        folded = Counter(
            {group[0]: self.counts[group[0]] for group in _group_spellings(self.counts, fold_spelling)}
        )
        equal_groups = [group for group in _group_spellings(folded, class_name) if len(group) > 1]
        return bool(equal_groups and ((is_label and is_few) or self.find_distinct_groups(equal_groups)))

    def is_class(self, marker: str, names: Collection[str], is_numeric: bool) -> bool:
        """Whether `marker`, which can mean a missing label, is a class beside `names`. Raise if that is ambiguous."""
        if self.is_exact or marker.lower() not in _NAME_LIKE_MARKERS or (is_numeric and is_blank(marker)):
            return self.is_exact
        if set(map(str.lower, names)) <= {"true", "false", "yes", "no"} and len(names) > 1:
            return False
        is_common_marker = any(
            marker in each.blank_values and not _are_abbreviations(each.values) for each in self._others
        )
        is_abbreviation = marker == "NA" and _are_abbreviations(names)
        is_distinct = self.can_distinguish([[marker], names])
        # A writer that leaves cells empty has no need for another marker.
        is_redundant = "" in self.counts or not is_blank(marker)
        if is_distinct and not is_common_marker and (is_abbreviation or is_redundant or len(names) == 1):
            return True
        # It is missing unless two signs speak for a class, or one does and the other columns do not use it.
        if is_distinct + is_abbreviation + (len(names) == 1) <= is_common_marker:
            return False
        raise InputError(
            f"--label {self.column.name}: {marker!r}, in {self.counts[marker]} row(s), may be a class or a missing "
            f"label; use --set 'train_set.exact_spelling={self.column.name}' for the first, or "
            f"--set train_set.missing_values={marker} for the second"
        )

    @cached_property
    def has_opaque_inputs(self) -> bool:
        """Whether another column holds texts or names files, whose evidence no test here can see."""
        return any(
            each.is_free_text or (each.texts and all(map(_FILE_NAME.fullmatch, each.sample[:20])))
            for each in self._others
        )


@dataclass
class LabelClasses:
    names: list[str]
    #: The rows of each.
    counts: list[int]
    #: Whether the column needs the key `exact_spelling`.
    is_exact: bool
    missing_count: int
    #: The markers that only the key `missing_values` makes missing.
    missing_values: list[str]
    #: The groups of spellings that are one class, and those that are several although they fold alike.
    merged: list[list[str]] = field(default_factory=list)
    distinct: list[list[str]] = field(default_factory=list)


def find_classes(spellings: ColumnSpellings, is_numeric: bool) -> LabelClasses:
    """Return the classes of a label. If it `is_numeric`, the words among its numbers mark missing labels."""
    column, counts = spellings.column, spellings.counts.copy()
    words = {name for name in column.text_values if is_numeric and name.lower() not in ("true", "false")}
    markers = [name for name in counts if name and (is_blank(name) or name in words)]
    others = counts.keys() - {"", *markers}
    missing = [marker for marker in markers if not spellings.is_class(marker, others, is_numeric)]
    missing_count = sum(counts.pop(name, 0) for name in ("", *missing))
    groups = _group_spellings(counts, str if spellings.is_exact else fold_spelling)
    distinct = spellings.find_distinct_groups(group for group in groups if not is_numeric)
    # Without evidence, the case of a single letter or a symbol such as `mW` is taken to matter.
    distinct += [
        group
        for group in groups
        if len(group) > 1 and group not in distinct and group[0].isalpha() and max(map(len, group)) <= 2
        if spellings.has_opaque_inputs and len(set(map(len, group))) == 1
    ]
    merged = [group for group in groups if len(group) > 1 and group not in distinct]
    # The key `classes` can keep some spellings apart and let others merge, unless a list cannot hold the names.
    is_special = bool(distinct or len(missing) < len(markers))
    is_exact = spellings.is_exact or (is_special and not (merged and class_list(list(counts))))
    if is_exact:
        names, merged = list(counts), []
    else:
        names = [name for group in groups for name in (group if group in distinct else group[:1])]
    declared = [marker for marker in missing if is_exact or not is_blank(marker)]
    members = {group[0]: group for group in merged}
    totals = [sum(counts[each] for each in members.get(name, [name])) for name in names]
    return LabelClasses(name_classes(names), totals, is_exact, missing_count, declared, merged, distinct)
