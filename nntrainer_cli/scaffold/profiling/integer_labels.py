"""Whether a label of integers numbers classes or counts something, by its name and its distribution."""

import re
from collections.abc import Mapping

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: Without other evidence, up to this many different integers are classes.
MAX_DEFAULT_CLASSES = 10
#: More integers than that are classes only if each has this many rows on average.
_MIN_ROWS_PER_CLASS = 5
_CLASS_WORDS = re.compile(
    r"class|label|category|cat|type|kind|id|code|cluster|group|digit|letter|character|species|genre|topic|intent"
    r"|activity|gesture|action|command|subject|speaker|region|state|occupation|industry|diagnosis|fault"
)
#: Names that say only that the column is to be predicted.
_TARGET_WORDS = re.compile("target|y|output|outcome")
_COUNT_WORDS = re.compile(
    r"count|cnt|total|sum|amount|quantity|qty|age|price|cost|sales|demand|duration|visits|times|children|kids"
    r"|(year|month|week|day|hour|minute|second|unit|claim|order|call|click|goal|purchase|defect|death|room)s"
)


def _split_words(name: str) -> list[str]:
    """`NumVisits` and `num_visits` both give `num` and `visits`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|#", name)] or [""]


def has_count_name(name: str) -> bool:
    """`number of rooms` has one, and `class number` has none."""
    words = _split_words(name)
    starts_with_number = len(words) > 1 and words[0] in ("n", "nb", "num", "number", "total", "count", "#")
    return starts_with_number or words[:2] == ["no", "of"] or bool(_COUNT_WORDS.fullmatch(words[-1]))


def has_class_name(name: str) -> bool:
    """The last word decides, so `class size` has none. A word for a number may follow it."""
    words = _split_words(name)
    if len(words) > 1 and words[-1] in ("no", "nr", "num", "number", "index", "idx"):
        words.pop()
    return bool(_CLASS_WORDS.fullmatch(words[-1])) and not has_count_name(name)


def _has_count_tail(values: Array, counts: Array) -> bool:
    """Whether the frequencies fall from near 0 into a tail that has gaps or fades out. A code such as 99 is no tail."""
    if set(str(int(values[-1]))) == {"9"} and values[-1] > values[-2] + 1:
        values, counts = values[:-1], counts[:-1]
    if len(values) < 5 or values[0] not in (0, 1) or values[3] != values[0] + 3:
        return False
    if values[-1] - values[0] >= len(values):
        return bool(counts.argmax() < 3 and counts.max() > 2 * counts[-1])
    tail = counts[counts.argmax() :]
    falls = len(tail) > 4 and (np.diff(tail) <= np.sqrt(tail[:-1])).all()
    return bool(values[0] == 0 and falls and counts[-1] < 0.02 * counts.sum())


def are_class_ids(name: str, frequencies: Mapping[float, int]) -> bool:
    """`frequencies` has the number of rows for each of three or more integers in the column `name`."""
    values, counts = np.array(sorted(frequencies.items())).T
    if has_count_name(name):
        return False
    if len(values) <= MAX_DEFAULT_CLASSES:
        return has_class_name(name) or not _has_count_tail(values, counts)
    if counts.mean() < _MIN_ROWS_PER_CLASS:
        return False
    last_word = _split_words(name)[-1]
    if has_class_name(name) and last_word != "label":
        return True
    # `label` and `target` also name quantities. An encoder numbers classes from 0 or 1, and few are absent.
    is_enumeration = values[0] in (0, 1) and values[-1] - values[0] < 1.1 * len(values)
    is_generic = last_word == "label" or _TARGET_WORDS.fullmatch(last_word)
    return bool(is_enumeration and is_generic and not _is_peaked(counts))


def _is_peaked(counts: Array) -> bool:
    """Whether neighbouring values have similar frequencies that differ widely overall, as a quantity's do."""
    roots = np.sqrt(counts)
    is_balanced = np.quantile(counts, 0.1) > 0.4 * counts.mean()
    return bool(not is_balanced and np.mean(np.diff(roots) ** 2) < roots.var())
