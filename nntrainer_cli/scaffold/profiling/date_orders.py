"""Whether a column's dates have the day, the month or the year first."""

from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.times import DATE_ORDERS, parse_times
from nntrainer_cli.ops.tensor import Array

#: One reading is preferred to another if it is better by this factor.
_MIN_RATIO = 2.5


def _count_traversals(days: Array) -> float:
    """Return how often the rows cross the range of `days`: 1 if they are sorted, in either direction."""
    return float(np.abs(np.diff(days)).sum() / np.ptp(days)) if np.ptp(days) else 1


def find_date_orders(cells: Sequence[str]) -> list[str]:
    """Return the values of `date_order` that may be meant: none if it has no effect, and several if it is ambiguous.

    `cells` are in the order of their rows. Those that are no date are ignored. Since most dates such as 23-01-05 exist
    with the year at either end, the reading in which the rows are sorted, or that spans far fewer years, decides that.
    """
    readings = {order: parse_times(cells, order).dates for order in DATE_ORDERS}
    counts = {order: np.count_nonzero(~np.isnan(days)) for order, days in readings.items()}
    if all(np.array_equal(days, readings["dmy"], equal_nan=True) for days in readings.values()):
        return []
    valid = {
        order: days[~np.isnan(days)]
        for order, days in readings.items()
        if counts[order] == max(counts.values())
    }
    if "ymd" in valid and len(valid) > 1:
        year_first = valid.pop("ymd")
        traversals = min(map(_count_traversals, valid.values()))
        if _MIN_RATIO * _count_traversals(year_first) < traversals:
            return ["ymd"]
        is_less_sorted = _count_traversals(year_first) > _MIN_RATIO * traversals
        if not (is_less_sorted or np.ptp(year_first) > _MIN_RATIO * max(map(np.ptp, valid.values()))):
            valid["ymd"] = year_first
    first, *others = valid.values()
    return list(valid)[: 1 if all(np.array_equal(first, days) for days in others) else None]
