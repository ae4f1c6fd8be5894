"""Telling a header from a first row of data."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nntrainer_cli.data.cells import is_blank
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.times import parse_times

#: So many numbers in strict order are names, such as wavelengths. Years and equal steps need fewer.
_MIN_ORDERED_NAMES = 8


def _parse_any_number(cell: str) -> float | None:
    return parse_number(cell.replace(",", "."), False)


def _count_values(cells: Sequence[str]) -> int:
    """Return how many of `cells` are numbers, booleans or dates."""
    others = [
        each for each in cells if _parse_any_number(each) is None and each.lower() not in ("true", "false")
    ]
    return len(cells) - (int(np.isnan(parse_times(others, "dmy").local_days).sum()) if others else 0)


def _are_numbered_names(numbers: Sequence[float]) -> bool:
    steps = {second - first for first, second in pairwise(numbers)}
    if not steps or min(steps) * max(steps) <= 0:
        return False
    are_years = all(number.is_integer() and 1800 <= number <= 2200 for number in numbers)
    return are_years or (len(numbers) > 2 and len(steps) == 1) or len(numbers) >= _MIN_ORDERED_NAMES


def is_data_row(first_row: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether `first_row` resembles the `rows` below it: a value above values, or a text that recurs in its column."""
    if _are_numbered_names([number for number in map(_parse_any_number, first_row) if number is not None]):
        return False
    match_count = mismatch_count = 0
    for cell, column in zip(first_row, zip(*rows, strict=True), strict=False):
        cells = [each.strip() for each in column if not is_blank(each)]
        if is_blank(cell) or not cells:
            continue
        if cell in cells or (_count_values([cell]) and _count_values(cells[:20])):
            match_count += 1
        elif _count_values(cells[:20]) == len(cells[:20]):
            return False
        else:
            mismatch_count += 10 * len(set(cells)) <= len(cells)
    return match_count > mismatch_count
