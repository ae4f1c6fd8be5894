"""Whether two columns of text are a pair that the label compares, or the parts of one text."""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from nntrainer_cli.data.wordpiece import IDEOGRAPHS, UNSPACED_LETTERS
from nntrainer_cli.scaffold.profiling.association import Predictors
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile

#: The word overlap is measured on so many rows of the sample, and so many characters of a cell.
_MAX_ROWS, _MAX_CHARACTERS = 2000, 2000
#: Of more columns of text, only the longest are tried as a pair.
_MAX_CANDIDATES = 4
#: Short texts are a pair only beside so few other columns, since a table of records has addresses and names too.
_FEW_COLUMNS, _SENTENCE_WORDS, _PHRASE_WORDS = 5, 6, 2
#: The parts of one text differ in length by more than this factor.
_LENGTH_RATIO = 2
_WORD = re.compile(f"[{IDEOGRAPHS}{UNSPACED_LETTERS}]|[^\\W{IDEOGRAPHS}{UNSPACED_LETTERS}]+")
_SIDE = re.compile(r"left|right|first|second|source|target|src|tgt|\d")
_QUERY_NAME = re.compile(r"question|query|premise|claim|anchor")
_REPLY_NAME = re.compile(r"answer|passage|context|doc|sentence|hypothesis|evidence|positive|candidate|title")
_HEADING_NAME = re.compile(r"title|subject|head|summary|name|pros")


def list_text_columns(columns: Sequence[ColumnMetadata]) -> list[ColumnMetadata]:
    """Return those of `columns` whose cells have several words, and are no dates."""
    return [
        each for each in columns if each.words > 1.5 * each.present and 2 * each.dates.count < each.present
    ]


def _have_paired_names(first: ColumnMetadata, second: ColumnMetadata) -> bool:
    """As `sentence1` and `sentence2`, `text_a` and `text_b`, or `query` and `passage`."""
    a, b = first.name.lower(), second.name.lower()
    if _SIDE.sub("", a) == _SIDE.sub("", b) or (
        len(a) == len(b) and sum(map(str.__ne__, a, b, strict=True)) == 1
    ):
        return True
    return any(_QUERY_NAME.search(x) and _REPLY_NAME.search(y) for x, y in ((a, b), (b, a)))


def _overlap_predicts_label(first: ColumnMetadata, second: ColumnMetadata, profile: TableProfile) -> bool:
    """Whether the labels tell the rows whose two texts share many words from those that share few."""
    overlaps = np.full(len(profile.sample), np.nan)
    rows = np.arange(0, len(overlaps), 1 + len(overlaps) // _MAX_ROWS)
    for row, *cells in zip(rows, first.sample[rows], second.sample[rows], strict=True):
        a, b = (set(_WORD.findall(cell[:_MAX_CHARACTERS].lower())) for cell in cells)
        overlaps[row] = len(a & b) / max(1, min(len(a), len(b)))
    median = np.nanmedian(overlaps)
    is_high = overlaps > median if median < 1 else overlaps == 1
    return Predictors(profile.required).can_distinguish(np.where(np.isnan(overlaps), -1, is_high))


def find_text_pair(columns: Sequence[ColumnMetadata], profile: TableProfile) -> list[ColumnMetadata]:
    """Return two of `columns` that their names or their word overlap show to be a pair, or else none."""
    longest = sorted(list_text_columns(columns), key=lambda each: -each.words)[:_MAX_CANDIDATES]
    min_words = _PHRASE_WORDS if len(columns) - 2 <= _FEW_COLUMNS else _SENTENCE_WORDS
    pairs = [
        (first, second)
        for first, second in combinations([each for each in columns if each in longest], 2)
        if any(each.words > min_words * profile.rows for each in (first, second))
        and max(first.distinct_count, second.distinct_count) > 0.3 * profile.rows
    ]
    named = (pair for pair in pairs if _have_paired_names(*pair))
    overlapping = (pair for pair in pairs if _overlap_predicts_label(*pair, profile))
    return list(next(named, None) or next(overlapping, ()))


def is_text_pair(texts: Sequence[ColumnMetadata], profile: TableProfile) -> bool:
    """Without other evidence, texts of similar length are a pair, unless one is named like a heading."""
    if len(texts) != 2:
        return False
    first, second = texts
    if _have_paired_names(first, second) or _overlap_predicts_label(first, second, profile):
        return True
    shorter, longer = sorted((first.words, second.words))
    return longer < _LENGTH_RATIO * shorter and not any(
        _HEADING_NAME.search(each.name.lower()) for each in texts
    )
