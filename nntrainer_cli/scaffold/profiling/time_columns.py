"""The columns of a table that may be its clock."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.clock import PLAUSIBLE_DAYS
from nntrainer_cli.data.times import SERIAL_EPOCH, parse_times
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.sequence_profile import Sequenced

_TIME_WORDS = {
    *(
        "time",
        "timestamp",
        "stamp",
        "ts",
        "t",
        "date",
        "datetime",
        "dt",
        "ds",
        "epoch",
        "unix",
        "unixtime",
        "uptime",
    ),
    *(
        "year",
        "yr",
        "month",
        "week",
        "day",
        "hour",
        "minute",
        "second",
        "sec",
        "ms",
        "milli",
        "micro",
        "nano",
    ),
    *("millisecond", "step", "timestep", "tick", "frame", "cycle", "period", "seq", "counter"),
}
#: Words that may accompany those in the name of a clock. Others, as in `time_to_failure`, make it a quantity.
_QUALIFIERS = {
    "s",
    "us",
    "ns",
    "h",
    "min",
    "in",
    "utc",
    "local",
    "elapsed",
    "idx",
    "index",
    "no",
    "number",
    "id",
}
#: The parts of a date that follow its year, each with its names and its range.
_PARTS = (
    (("month", "mon", "mo", "mnth"), 1, 12),
    (("day", "dy"), 1, 31),
    (("hour", "hr"), 0, 24),
    (("minute", "min"), 0, 59),
)
#: A column of such a name and at most such values starts again, so it cannot order rows alone.
_CYCLE_LENGTHS = {"month": 12, "week": 53, "day": 31, "hour": 24, "minute": 60, "second": 60}
#: Smaller numbers, which would be before 1985, are more likely counters than Unix times.
_MIN_UNIX_DAYS = 5479
#: A column with at most so many distinct times divides the rows into periods, and does not order them.
_MAX_PERIOD_COUNT = 20


class Candidate(NamedTuple):
    columns: Sequence[ColumnMetadata]
    has_dates: bool
    #: Whether it is known to hold times. Otherwise only the order of its values could show that.
    is_certain: bool


def _split_words(name: str) -> list[str]:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [word[:-1] if word[-1] == "s" and word[:-1] in _TIME_WORDS else word for word in words]


def _has_time_name(metadata: ColumnMetadata) -> bool:
    words = set(_split_words(metadata.name))
    return bool(words & _TIME_WORDS) and words <= _TIME_WORDS | _QUALIFIERS


def find_numeric_date_order(metadata: ColumnMetadata) -> str | None:
    """Return `ymd` for a column of stamps such as 2024033114, which are Unix times without that `date_order`."""
    numbers = metadata.numbers
    if metadata.texts or not (numbers.whole and 1.9e9 <= numbers.low <= numbers.high < 2.1e9):
        return None
    invalid_count = np.count_nonzero(np.isnan(parse_times(metadata.sample, "ymd").dates))
    return "ymd" if invalid_count <= metadata.missing_count else None


def profile_numeric_dates(metadata: ColumnMetadata) -> Sequenced | None:
    """Return the range of a column of Unix times, serial dates or numbers such as 20240331, in days; else None.

    Serial dates look like many quantities, so they need the word `date` in the name.
    """
    numbers, order = metadata.numbers, find_numeric_date_order(metadata)
    may_be_serial = not {"date", "datetime"}.isdisjoint(_split_words(metadata.name))
    if (
        metadata.texts
        or not (SERIAL_EPOCH if may_be_serial else 190_001) <= numbers.low <= numbers.high < 1e19
    ):
        return None
    extremes = parse_times([f"{math.floor(each)}" for each in (numbers.low, numbers.high)], order)
    first_day = PLAUSIBLE_DAYS[0] if np.isnan(extremes.offsets[0]) else _MIN_UNIX_DAYS
    if (
        not (first_day <= extremes.dates[0] <= extremes.dates[1] <= PLAUSIBLE_DAYS[1])
        or numbers.high > 10 * numbers.low
    ):
        return None
    days = parse_times(metadata.sample, order).local_days
    if np.count_nonzero(is_invalid := np.isnan(days)) > metadata.missing_count:
        return None
    dates = Sequenced()
    dates.add(np.concatenate([days[~is_invalid], extremes.local_days]))
    return dates


def choose_date_order(metadata: ColumnMetadata) -> str:
    """Return the likeliest `date_order` of a column of dates."""
    return find_numeric_date_order(metadata) or metadata.dates.find_orders(metadata.sample)[0]


def has_date_name(metadata: ColumnMetadata) -> bool:
    """Whether the name suits a column of dates, as `order_date` and `created_at` do."""
    return not {"date", "datetime", "time", "timestamp", "ts", "epoch", "unix", "at"}.isdisjoint(
        _split_words(metadata.name)
    )


def has_sorted_times(column: ColumnMetadata, may_restart: bool = True) -> bool:
    """Whether `column` holds times that are in order, oldest or newest first."""
    if column.distinct_count <= _MAX_PERIOD_COUNT:
        return False
    if 2 * column.dates.count > column.present:
        sequences = [each for each in column.dates.orders.values() if each.count == column.dates.count]
    elif (_has_time_name(column) or has_date_name(column)) and not column.texts:
        # A duration that a table is sorted by has irregular steps.
        steps = np.abs([step for step in column.numbers.steps if step] or [1])
        sequences = [column.numbers] * bool(
            column.numbers.low > 1e9 or np.ptp(np.percentile(steps, [25, 75])) < np.median(steps) / 2
        )
    else:
        return False
    max_restarts = 0.1 * column.distinct_count if may_restart else 0
    return any(min(each.falls, each.count - 1 - each.falls) <= max_restarts for each in sequences)


def _find_parts(columns: Sequence[ColumnMetadata], first_part: int) -> Iterator[ColumnMetadata]:
    """Yield the columns of consecutive `_PARTS`, from the index `first_part`."""
    for names, low, high in _PARTS[first_part:]:
        named = (
            each for each in columns if each.name.lower() in names and not each.texts and each.numbers.whole
        )
        if not (
            part := next(
                (each for each in named if low <= each.numbers.low <= each.numbers.high <= high), None
            )
        ):
            return
        yield part


def _is_cyclic(metadata: ColumnMetadata) -> bool:
    length = _CYCLE_LENGTHS.get("".join(_split_words(metadata.name)), -np.inf)
    return metadata.numbers.whole and metadata.numbers.high <= length


def find_candidates(columns: Sequence[ColumnMetadata]) -> Iterator[Candidate]:
    """Yield the likeliest first."""
    texts = [each for each in columns if each.present and each.dates.count == each.present]
    ranges = {each.name: each.dates.orders[each.dates.find_orders(each.sample)[0]] for each in texts}
    times_of_day = [each for each in texts if 0 <= ranges[each.name].low <= ranges[each.name].high <= 1]
    numbers = [each for each in columns if each.numbers.count and not each.texts]
    for each in columns:
        dates = ranges.get(each.name) or profile_numeric_dates(each)
        if dates and each not in times_of_day:
            # Beside dates that seldom repeat, a column such as 7:42 is more likely a duration.
            has_repeats = each.distinct_count < 0.8 * each.present
            times = [other for other in times_of_day if has_repeats or has_date_name(other)]
            parts = sorted(times, key=has_date_name, reverse=True)[:1] or list(_find_parts(columns, 2))
            is_certain = each in texts or has_date_name(each) or _has_time_name(each)
            yield Candidate([each, *parts] if dates.whole else [each], True, is_certain)
    for each in numbers:
        is_year = each.name.lower() in ("year", "yr") and 1000 <= each.numbers.low <= each.numbers.high < 3000
        if is_year and each.numbers.whole and (parts := list(_find_parts(columns, 0))):
            yield Candidate([each, *parts], True, True)
    for each in sorted(numbers, key=_has_time_name, reverse=True):
        is_counter = (
            each.numbers.whole and 10 * each.numbers.falls < each.numbers.count < 50 * each.distinct_count
        )
        if each.distinct_count > 2 and not _is_cyclic(each) and (_has_time_name(each) or is_counter):
            yield Candidate([each], False, _has_time_name(each))
    for each in times_of_day:
        if not ranges[each.name].falls:
            yield Candidate([each], True, False)


def parse_sample_times(columns: Sequence[ColumnMetadata]) -> Array | None:
    """Return the days of the sampled rows by the likeliest column of dates, with its time of day. None without one."""
    candidate = next((each for each in find_candidates(columns) if each.has_dates and each.is_certain), None)
    if not candidate:
        return None
    parts = (parse_times(each.sample, choose_date_order(each)) for each in candidate.columns)
    return np.asarray(sum(np.nan_to_num(part.local_days) for part in parts))
