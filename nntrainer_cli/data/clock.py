"""The clock of a series: the time of each row, and the steps between two times."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import cast

import numpy as np

from nntrainer_cli.data.cells import Dialect
from nntrainer_cli.data.features.datetime import parse_time_column
from nntrainer_cli.data.features.number import NumberParser
from nntrainer_cli.data.keys.table import STEP_SECONDS, split_hours, split_step
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.times import DAY_SECONDS, Times, parse_times
from nntrainer_cli.ops.tensor import Array

#: A kept column is taken for dates only if they lie within 1900 to 2100, in days since 1970.
PLAUSIBLE_DAYS = (-25_567, 47_482)
#: The columns of numbers that may follow a year. Those from the hour on may follow a date.
_PART_UNITS = ("month", "day", "hour", "minute", "second")


def _to_dates(seconds: Array) -> Array:
    return (seconds // DAY_SECONDS).astype("datetime64[D]")


def _add_months(dates: Array, counts: Array) -> Array:
    """The last day of a month stays the last day."""
    months, day = dates.astype("datetime64[M]"), np.timedelta64(1, "D")
    start, end = (
        (months + each.astype("timedelta64[M]")).astype(dates.dtype) for each in (counts, counts + 1)
    )
    is_last = (dates + day).astype(months.dtype) > months
    return np.asarray(np.where(is_last, end - day, np.minimum(start + (dates - months), end - day)))


def _format_offset(seconds: float) -> str:
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else "Z"


class TimeStep:
    """A value of `time_step`."""

    def __init__(self, text: str) -> None:
        self.count, self.unit = split_step(text)
        #: In seconds or, without a unit, in the clock's own numbers. That of a month is the mean.
        self.size = self.count * STEP_SECONDS.get(self.unit, 1)
        #: Whether it counts local days, which daylight saving makes unequal.
        self.is_calendar = STEP_SECONDS.get(self.unit, 0) >= DAY_SECONDS
        #: The local times of each day's first and last row, and the weekmask of the days that have rows.
        self.hours = split_hours(text)

    def _split_days(self, seconds: Array) -> tuple[Array, Array, int]:
        """Return the date of each of `seconds`, its steps from that day's first row, and the steps in a day."""
        assert self.hours
        first, last, _ = self.hours
        seconds = np.nan_to_num(seconds) + self.size / 2  # so that jitter does not change the date
        steps = (seconds % DAY_SECONDS - first) / self.size - 0.5
        day_steps = round((last - first) / self.size) + 1
        return _to_dates(seconds), steps.clip(0, day_steps - 1), day_steps

    def measure_intervals(self, starts: Array, ends: Array) -> Array:
        """Return the steps from each of `starts` to each of `ends`, without rounding."""
        steps: Array = (ends - starts) / self.size
        if self.hours:
            (start_dates, start_steps, day_steps), (end_dates, end_steps, _) = map(
                self._split_days, (starts, ends)
            )
            day_counts = np.busday_count(start_dates, end_dates, self.hours[2])
            steps = np.where(np.isnan(steps), np.nan, day_counts * day_steps + end_steps - start_steps)
        elif self.unit == "business day":
            rows = np.flatnonzero(steps > 0)
            steps[rows] = np.maximum(np.busday_count(_to_dates(starts[rows]), _to_dates(ends[rows])), 1)
            steps[rows] /= self.count
        return steps

    def format_later(self, origins: Array, step_counts: Array) -> list[str | None]:
        """Return the time `step_counts` steps after each row of `Clock.parse_origins`, or None if it is unknown."""
        values, offsets = origins.T
        texts: list[str | None] = []
        if self.unit:
            texts += self._format_dates(np.nan_to_num(values), offsets, step_counts)
        else:
            decimals = max(0, 6 - math.floor(math.log10(self.size)))  # A step such as 1/12 is rounded.
            texts += map("{:.15g}".format, (values + step_counts * self.size).round(decimals).tolist())
        for row in np.flatnonzero(np.isnan(values)).tolist():
            texts[row] = None
        return texts

    def _format_dates(self, seconds: Array, offsets: Array, step_counts: Array) -> list[str]:
        """Return ISO 8601 texts, with the same UTC `offsets` as the local `seconds` have."""
        if self.hours:
            dates, steps, day_steps = self._split_days(seconds)
            day_counts, steps = np.divmod(np.rint(steps).astype(np.int64) + step_counts, day_steps)
            dates = np.busday_offset(dates, day_counts, "forward", self.hours[2])
            seconds = dates.astype(np.float64) * DAY_SECONDS + self.hours[0] + steps * self.size
        elif self.unit in ("business day", "month", "year"):
            dates = _to_dates(seconds)
            if self.unit == "business day":
                dates = np.busday_offset(dates, round(self.count) * step_counts, roll="backward")
            else:
                dates = _add_months(
                    dates, round(self.count) * (12 if self.unit == "year" else 1) * step_counts
                )
            seconds = dates.astype(np.float64) * DAY_SECONDS + seconds % DAY_SECONDS
        else:
            seconds = seconds + self.size * step_counts
        unit = "s" if self.size >= 1 else "ms" if self.size >= 1e-3 else "us"
        stamps = np.rint(seconds * {"s": 1, "ms": 1e3, "us": 1e6}[unit]).astype(f"datetime64[{unit}]")
        texts = stamps.astype("U26")
        offsets, indices = np.unique_inverse(np.nan_to_num(offsets, nan=np.inf))
        suffixes = np.array(["" if np.isinf(each) else _format_offset(each) for each in offsets])
        texts = np.where(
            self.is_calendar & (seconds % DAY_SECONDS == 0), texts.astype("U10"), texts + suffixes[indices]
        )
        return cast(list[str], texts.tolist())


class Clock:
    """The columns that `time` names: one of numbers or dates, or the parts of a date, from the coarsest."""

    #: Whether the model file names no clock, so that the rows may only be found to be newest first.
    is_implicit = False

    def __init__(
        self, columns: Sequence[str], step: str | None, date_order: str | None, dialect: Dialect
    ) -> None:
        self.columns, self.step = tuple(columns), TimeStep(step) if step else None
        self._date_order, self._dialect = date_order, replace(dialect, allows_missing=True)
        self._number_parser = NumberParser(self._dialect, True, "time")

    def _find_first_number(self, batch: SourceBatch, name: str) -> float | None:
        """Return the first cell of the column `name` that is not missing, if it is a number."""
        cells = map(batch[name].__getitem__, range(batch.row_count))
        return parse_number(
            next(filterfalse(self._dialect.is_missing_value, cells), ""), self._dialect.decimal_comma
        )

    def _has_numbers(self, batch: SourceBatch) -> bool:
        if self.step or len(self.columns) > 1:
            return bool(self.step and not self.step.unit)
        return self._find_first_number(batch, self.columns[0]) is not None

    def _parse_dates(self, batch: SourceBatch) -> Times:
        first, *others = self.columns
        dates, seconds, offsets = parse_time_column(batch, first, self._date_order, self._dialect)
        is_year = bool(others) and (self._find_first_number(batch, first) or np.inf) < 10_000
        for name, unit in zip(others, _PART_UNITS[0 if is_year else 2 :], strict=False):
            if self._find_first_number(batch, name) is None:
                time = parse_time_column(batch, name, self._date_order, self._dialect)
                return Times(dates + 0 * time.dates, time.seconds, np.fmin(offsets, time.offsets))
            values = self._number_parser.parse(batch, [name])[:, 0]
            if unit == "month":
                months = np.nan_to_num(dates).astype("datetime64[D]").astype("datetime64[M]")
                months += np.nan_to_num(values - 1).astype("timedelta64[M]")
                dates = months.astype("datetime64[D]").astype(np.float64) + 0 * (dates + values)
            elif unit == "day":
                dates = dates + values - 1
            else:
                dates, seconds = dates + 0 * values, seconds + STEP_SECONDS[unit] * values
        return Times(dates, seconds, offsets)

    def parse(self, batch: SourceBatch) -> Array:
        """Return each row's time, in seconds or as its own number. It is NaN if the cell or the column is missing."""
        if not batch.columns.keys() >= set(self.columns):
            return np.full(batch.row_count, np.nan)
        if self._has_numbers(batch):
            return self._number_parser.parse(batch, self.columns[:1])[:, 0]
        times = self._parse_dates(batch)
        return (
            times.local_seconds
            if self.step and (self.step.is_calendar or self.step.hours)
            else times.utc_seconds
        )

    def count_steps(self, starts: Array, ends: Array) -> Array:
        """Return the whole steps from each of `starts` to each of `ends`: -1 backwards, and 1 if a time is NaN.

        Only equal times are 0 steps apart, and only if the clock has a step.
        """
        if not self.step:
            return np.where(ends < starts, -1, 1)
        steps = np.fmin(
            np.fmax(np.rint(self.step.measure_intervals(starts, ends)), 1), np.iinfo(np.int32).max
        )
        return np.where(ends < starts, -1, steps.astype(np.int64) * (ends != starts))

    def parse_origins(self, batch: SourceBatch) -> Array:
        """Return [rows, 2]: each row's local seconds and UTC offset, or its number. What is unknown is NaN."""
        if self.step and self.step.unit and batch.columns.keys() >= set(self.columns):
            times = self._parse_dates(batch)
            return np.column_stack([times.local_seconds, times.offsets])
        return np.column_stack([self.parse(batch), np.full(batch.row_count, np.nan)])


class ImplicitClock(Clock):
    """The first of `columns` that holds dates. A cell that is no date counts as missing."""

    is_implicit = True
    _column: str | None = None

    def _parse_column(self, batch: SourceBatch, name: str) -> Times:
        return parse_times(cast(list[str], batch[name]), self._date_order)

    def _has_dates(self, batch: SourceBatch, name: str) -> bool:
        if (
            10_000 <= (self._find_first_number(batch, name) or 0) < 100_000
        ):  # more likely an ID than a serial date
            return False
        dates = self._parse_column(batch, name).dates
        dates = dates[~np.isnan(dates)]
        return bool(len(dates)) and PLAUSIBLE_DAYS[0] <= dates.min() <= dates.max() <= PLAUSIBLE_DAYS[1]

    def parse(self, batch: SourceBatch) -> Array:
        if self._column not in batch.columns:
            present = filter(batch.columns.__contains__, self.columns)
            self._column = next((name for name in present if self._has_dates(batch, name)), None)
        if self._column is None:
            return np.full(batch.row_count, np.nan)
        self.columns = (self._column,)
        return self._parse_column(batch, self._column).utc_seconds
