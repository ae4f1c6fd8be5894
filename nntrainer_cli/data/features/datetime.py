"""A column of dates or times, as a trend and as phases of the year, the week and the day."""

import math
from collections.abc import Collection
from functools import partial
from typing import cast

import numpy as np

from nntrainer_cli.data.cells import Dialect
from nntrainer_cli.data.features.column import ColumnFeature
from nntrainer_cli.data.features.column_transforms import ColumnTransform, Cyclic
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.times import AmbiguousDateError, Times, parse_date, parse_times
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: The length of each cycle, in days.
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


def _parse_cell(order: str | None, dialect: Dialect, cell: str) -> float:
    """Return the local days since 1970, or NaN if `cell` is missing and may be."""
    if dialect.allows_missing and dialect.is_missing_value(cell):
        return math.nan
    try:
        return parse_date(cell, order)
    except AmbiguousDateError:
        hint = "may have the day, the month or the year first; set 'date_order' to dmy, mdy or ymd"
        raise InputError(f"{cell.strip()[:60]!r} {hint}", suggested_key="date_order") from None
    except ValueError:
        hint = "is not a date or a time, such as 2024-03-31, 31 Mar 2024 or 2024-03-31 14:05"
        hint += f" (with 'date_order = {order}')" if order else ""
        raise InputError(f"{cell.strip()[:60]!r} {hint}") from None


def parse_time_column(batch: SourceBatch, name: str, order: str | None, dialect: Dialect) -> Times:
    """Parse the column `name`. A missing cell is NaN if `dialect` allows it, and any other bad cell is an error."""
    if (key := (Times, name, dialect.allows_missing)) in batch.parsed:
        return cast(Times, batch.parsed[key])
    times = parse_times(cast(list[str], batch[name]), order)
    is_suspect = np.isnan(times.dates)
    if dialect.missing_values and dialect.allows_missing:  # A marker may be a date, such as 9999-12-31.
        for marker in parse_times(list(dialect.missing_values), order).local_days:
            is_suspect |= times.local_days == marker
    if len(rows := is_suspect.nonzero()[0]):
        days = batch.map_to_numbers(name, partial(_parse_cell, order, dialect), Times, rows)
        times.dates[rows[np.isnan(days)]] = np.nan
    batch.parsed[key] = times
    return times


def count_values(parts: Collection[str]) -> int:
    """Return the number of values that a datetime with these `parts` is encoded as."""
    return ("trend" in parts) + 2 * sum(cycle in parts for cycle in CYCLES)


class DatetimeFeature(ColumnFeature):
    """The trend is one value, in days. A cycle is two: the sine and the cosine of its phase."""

    is_number = False
    is_datetime = True
    requires_float64 = True

    def __init__(self, name: str, parts: Collection[str], order: str | None, dialect: Dialect) -> None:
        super().__init__(name)
        self._order, self._dialect = order, dialect
        self._periods = [days for part, days in CYCLES.items() if part in parts]
        self.normalized_width = int("trend" in parts)
        self.width = count_values(parts)

    def parse(self, batch: SourceBatch) -> Array:
        return parse_time_column(batch, self.name, self._order, self._dialect).local_days

    def parse_cell(self, cell: str) -> float:
        return _parse_cell(self._order, self._dialect, cell)

    def get_transforms(self, index: int) -> list[ColumnTransform]:
        return [*super().get_transforms(index), *(Cyclic(index, period) for period in self._periods)]
