"""The interval between the rows of a log."""

import numpy as np

from nntrainer_cli.data.clock import TimeStep
from nntrainer_cli.data.keys.table import STEP_SECONDS, format_step
from nntrainer_cli.data.times import DAY_SECONDS
from nntrainer_cli.ops.tensor import Array

#: A clock is regular if this fraction of its intervals is so close to a whole number of steps.
_MIN_REGULAR_FRACTION, _MAX_JITTER_STEPS = 0.8, 0.3
#: A longer interval is a break, and says nothing about the step.
_MAX_COMPARED_STEPS = 50
#: Over fewer days, it may be chance that no row falls on a weekend.
_MIN_BUSINESS_DAYS = 15
#: With rows on fewer days, it may be chance that they keep to some hours.
_MIN_OPEN_DAYS = 5
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def _get_quantile(values: Array, fraction: float) -> float:
    return float(np.sort(values)[int(fraction * len(values))])


def _estimate_size(intervals: Array) -> float:
    """Return the interval between adjacent rows, although up to 70% of the rows are missing or times jitter."""
    size = _get_quantile(intervals[intervals < 1.5 * _get_quantile(intervals, 0.25)], 0.5)
    adjacent = intervals[np.rint(intervals / size) == 1]
    mean, is_exact = float(adjacent.mean()), np.mean(np.abs(adjacent - size) <= 1e-6 * size) > 0.8
    tolerance = (1e-5 if is_exact else 1e-2) * mean
    return next(
        size for digits in (1, 2, 3, 9) if abs((size := float(f"{mean:.{digits}g}")) - mean) <= tolerance
    )


def _name_step(seconds: float, intervals: Array, times: Array) -> str:
    months = round(seconds / STEP_SECONDS["month"])
    is_weekly = np.mean(np.rint(intervals / DAY_SECONDS) % 7 == 0) > 0.9
    if months and abs(seconds / STEP_SECONDS["month"] - months) < 0.09 and not is_weekly:
        return format_step(months, "month") if months % 12 else format_step(months // 12, "year")
    for unit in ("week", "day", "hour", "minute"):
        count = round(seconds / STEP_SECONDS[unit])
        if count and abs(seconds / STEP_SECONDS[unit] - count) <= 0.02:
            if (count, unit) == (1, "day") and np.ptp(times) >= _MIN_BUSINESS_DAYS * DAY_SECONDS:
                is_weekday = np.is_busday((times // DAY_SECONDS).astype("datetime64[D]"))
                unit = "business day" if is_weekday.mean() > 0.99 else unit
            return format_step(count, unit)
    return format_step(seconds, "second")


def _format_time(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + f":{second:02}" * bool(second)


def add_open_hours(step: str, times: Array) -> str:
    """Return `step` with the hours and the weekdays to which the local `times` keep, if they leave any out."""
    times, size = np.sort(times[~np.isnan(times)]), TimeStep(step).size
    days, starts = np.unique(times // DAY_SECONDS, return_index=True)
    seconds, resolution = times % DAY_SECONDS, 60 if size >= 60 else 1
    first, last = (
        resolution * round(_get_quantile(seconds[rows], fraction) / resolution)
        for rows, fraction in ((starts, 0.25), (starts - 1, 0.75))
    )
    is_inside = (seconds > first - size / 2) & (seconds < last + size / 2)
    if len(days) < _MIN_OPEN_DAYS or not first < last < DAY_SECONDS or is_inside.mean() < 0.99:
        return step
    counts = np.bincount(times.astype(np.int64) // DAY_SECONDS % 7, minlength=7)
    names = [_WEEKDAYS[index] for index in np.flatnonzero(np.roll(counts > 0.002 * len(times), 3))]
    weekdays = f" on {' '.join(names)}" if len(names) < 7 and np.ptp(days) >= 7 else ""
    if not weekdays and last - first + 2 * size >= DAY_SECONDS - 3600:
        return step
    return f"{step} from {_format_time(first)} to {_format_time(last)}{weekdays}"


def find_step(starts: Array, ends: Array, has_dates: bool) -> str | None:
    """Return the `time_step` of rows at `starts` that are followed by rows at `ends`, or None if they are irregular."""
    starts, ends = starts[ends > starts], ends[ends > starts]
    if len(starts) < 2 or not 1e-9 <= (size := _estimate_size(ends - starts)) < 1e18:
        return None
    step = _name_step(size, ends - starts, ends) if has_dates else format_step(size, "")
    counts = TimeStep(step).measure_intervals(starts, ends)
    counts = counts[counts < _MAX_COMPARED_STEPS]
    is_regular = np.abs(counts - np.maximum(np.rint(counts), 1)) <= _MAX_JITTER_STEPS
    return step if is_regular.mean() >= _MIN_REGULAR_FRACTION else None
