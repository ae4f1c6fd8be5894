"""Parsing a column of dates and times. The cells that have one pattern of digits share one `Layout`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.data.columns import factorize_values
from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn
from nntrainer_cli.data.time_layouts import DIGIT_FIELDS, Layout, Traits, find_layout
from nntrainer_cli.ops.tensor import Array

DAY_SECONDS = 86_400
DATE_ORDERS = ("dmy", "mdy", "ymd")
#: Up to this many cells are faster one by one than as arrays.
_MAX_SCALAR_CELLS = 12
#: The cells that are converted together, which bounds the temporary arrays, and a larger block's bytes for each.
_CHUNK_CELLS, _BYTES_PER_CHUNK_CELL = 4096, 72
_MAX_CELL_BYTES = PADDING_BYTES - 1
_TO_PATTERN = bytes.maketrans(b"123456789", b"0" * 9)
_NO_DIGITS = dict.fromkeys(DIGIT_FIELDS, 0)
_NO_LAYOUT = Layout({}, Traits())
#: A spreadsheet's serial number of 1970-01-01, and those of 1930 and 2100, between which a number is a serial date.
SERIAL_EPOCH, _MIN_SERIAL, _MAX_SERIAL = 25_569, 10_959, 73_051
_EPOCH_ORDINAL = datetime(1970, 1, 1).toordinal()


class Times(NamedTuple):
    """float64 arrays with a value for each cell."""

    #: The local date, in days since 1970; 0 for a time alone. NaN if the cell is no date, or an ambiguous one.
    dates: Array
    #: The local time of day.
    seconds: Array
    #: The UTC offset in seconds. NaN if the cell has none.
    offsets: Array

    @property
    def local_days(self) -> Array:
        """Days since 1970, by the clock as it is written."""
        return np.asarray(self.dates + self.seconds / DAY_SECONDS)

    @property
    def local_seconds(self) -> Array:
        return np.asarray(self.dates * DAY_SECONDS + self.seconds)

    @property
    def utc_seconds(self) -> Array:
        """Seconds since 1970. A time without an offset counts as UTC."""
        return np.asarray(self.local_seconds - np.where(np.isnan(self.offsets), 0, self.offsets))


class AmbiguousDateError(ValueError):
    """Such as 01/02/2024."""


# The next five functions use only operators, so that they apply to ints and to arrays alike.


def _count_days(year: Any, month: Any, day: Any) -> Any:
    """Return the days since 1970 of a Gregorian date. Month 13 is the next January."""
    is_early = month < 3  # Years start in March here, so that a leap day is their last.
    year = year - is_early
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * (month + 12 * is_early - 3) + 2) // 5 + day - 719_469


def _convert_date(digits: Mapping[str, Any], traits: Traits, order: str | None) -> tuple[Any, Any]:
    """Return the days since 1970, and whether the date exists and has one meaning."""
    year, month, day = (
        digits["year"] + traits.year,
        digits["month"] + traits.month,
        digits["day"] + traits.day,
    )
    is_valid: Any = True
    if order == "ymd":
        is_valid = (traits.is_swappable == 0) | (traits.year_first_rank > 0)
        difference = traits.is_swappable * (day - year)
        year, day = year + difference, day - difference
    elif order != "dmy" and (isinstance(traits.is_swappable, np.ndarray) or traits.is_swappable):
        if not order:
            is_valid = (traits.is_swappable == 0) | (day > 12) | (month > 12) | (day == month)
            is_valid &= (
                (traits.year_first_rank < 2) | (month > 12) | (year > 31) | (year == 0) | (year == day)
            )
        difference = traits.is_swappable * (day - month) * (True if order else day <= 12)
        month, day = month + difference, day - difference
    year = year + traits.has_short_year * (1900 + 100 * (year < 69))
    month = month + traits.has_quarter * 3 * (digits["quarter"] - 1)
    day = day + traits.has_ordinal * (digits["ordinal"] - 1)
    days = _count_days(year, month, day)
    is_valid &= (year > 0) & (month > 0) & (month <= 12) & (day > 0)
    return days, is_valid & (days < _count_days(year, month + 1 + 11 * traits.has_ordinal, 1))


def _convert_serial(digits: Mapping[str, Any], divisor: Any) -> tuple[Any, Any, Any]:
    """Return the days since 1970, the seconds and the validity of serial dates, or neutral values where `divisor` is 0.

    The time is rounded to milliseconds or, if the fraction has too few digits for those, to seconds.
    """
    serial, is_other = digits["serial"], divisor == 0
    ticks_per_second = 1 + 999 * (divisor >= 10**8)
    day_ticks = DAY_SECONDS * ticks_per_second
    ticks = (digits["day_fraction"] * day_ticks + divisor // 2) // (divisor + is_other)
    days = (serial - SERIAL_EPOCH) * (divisor > 0) + ticks // day_ticks
    return (
        days,
        ticks % day_ticks / ticks_per_second,
        is_other | ((serial >= _MIN_SERIAL) & (serial < _MAX_SERIAL)),
    )


def _split_stamps(
    digits: Mapping[str, Any], traits: Traits, order: str | None
) -> tuple[Mapping[str, Any], Traits]:
    """Replace the Unix fields of each compact stamp from 1900 to 2099 by those of its date and time.

    As a Unix time, one of 12 digits would be in 1976. One of 10 would be in 2030 to 2036, so it needs the order ymd.
    """
    has_minutes = traits.stamp_length == 12
    number = digits["unix"] * (100 + 900 * has_minutes) + digits["fraction"] * has_minutes
    year = number // 10**8
    is_stamp = (
        (has_minutes | ((traits.stamp_length == 10) & (order == "ymd"))) & (year >= 1900) & (year < 2100)
    )
    if not np.count_nonzero(is_stamp):
        return digits, traits
    number, is_other = number * is_stamp, 1 - is_stamp
    changed = {name: digits[name] * is_other for name in ("unix", "fraction")}
    for index, name in enumerate(("minute", "hour", "day", "month")):
        changed[name] = digits[name] + number // 100**index % 100
    changed["year"] = digits["year"] + year * is_stamp
    cleared = {name: getattr(traits, name) * is_other for name in ("year", "month", "day", "zone_sign")}
    return {**digits, **changed}, traits._replace(**cleared)


def _convert_fields(
    digits: Mapping[str, Any], traits: Traits, order: str | None
) -> tuple[Any, Any, Any, Any, Any]:
    """Return the fields of `Times`, without NaN, whether they are valid, and whether there is a UTC offset."""
    if isinstance(traits.stamp_length, np.ndarray) or traits.stamp_length:
        digits, traits = _split_stamps(digits, traits, order)
    days, is_valid = _convert_date(digits, traits, order)
    hour, minute, second = digits["hour"], digits["minute"], digits["second"]
    has_meridiem = traits.meridiem > 0
    is_valid &= (hour <= 24 - 12 * has_meridiem) & (minute < 60) & (second <= 60)
    hour = hour + has_meridiem * 12 * (traits.meridiem - 1 - (hour == 12))
    unix_days, unix_seconds = divmod(digits["unix"], DAY_SECONDS)
    second = (second * traits.fraction_divisor + digits["fraction"]) / traits.fraction_divisor
    offset = traits.zone_sign * (3600 * digits["zone_hour"] + 60 * digits["zone_minute"])
    if isinstance(traits.day_divisor, np.ndarray) or traits.day_divisor:
        serial_days, serial_seconds, is_in_range = _convert_serial(digits, traits.day_divisor)
        days, second, is_valid = days + serial_days, second + serial_seconds, is_valid & is_in_range
    seconds = 3600 * hour + 60 * minute + unix_seconds + second
    return days + unix_days, seconds, offset, is_valid, traits.zone_sign != 0


def _parse_iso(cells: Sequence[str]) -> Array:
    """Return the fields of `Times` for the forms of ISO 8601 that have no layout. Raises ValueError."""
    times = list(map(datetime.fromisoformat, map(str.upper, map(str.strip, cells))))
    hour, minute, second, microsecond = (
        np.fromiter(map(attrgetter(name), times), np.float64)
        for name in ("hour", "minute", "second", "microsecond")
    )
    offsets = list(map(datetime.utcoffset, times))
    offset_seconds = {each: math.nan if each is None else each.total_seconds() for each in set(offsets)}
    return np.array(
        [
            np.fromiter(map(datetime.toordinal, times), np.float64) - _EPOCH_ORDINAL,
            3600 * hour + 60 * minute + (second * 1e6 + microsecond) / 1e6,
            np.fromiter(map(offset_seconds.__getitem__, offsets), np.float64),
        ]
    )


def _may_be_iso(pattern: bytes) -> bool:
    """`fromisoformat` accepts any character between a date and a time, and so some long numbers and codes."""
    return pattern.lstrip().startswith(b"0000") and any(
        letter in pattern.lower() for letter in (b"t", b"w", b" ")
    )


def _parse_cell(cell: str, order: str | None) -> Sequence[float]:
    """Return the fields of `Times`."""
    text = cell.strip().encode(errors="replace")
    pattern = text.translate(_TO_PATTERN)
    if len(text) <= _MAX_CELL_BYTES and (layout := find_layout(pattern)):
        digits = _NO_DIGITS | {name: int(text[start:end]) for name, (start, end) in layout.spans.items()}
        days, seconds, offset, is_valid, has_offset = _convert_fields(digits, layout.traits, order)
        return days if is_valid else math.nan, seconds, offset if has_offset else math.nan
    if _may_be_iso(pattern):
        with suppress(ValueError):
            return list(_parse_iso([cell])[:, 0])
    return math.nan, 0, math.nan


def _find_patterns(matrix: Array) -> tuple[list[bytes], Array, Array]:
    """Return the distinct patterns of the rows of `matrix`, each row's index among them, and the digits' values."""
    digits = matrix - np.uint8(ord("0"))
    digits *= digits < 10
    patterns = matrix - digits
    if (patterns[1:] == patterns[:-1]).all():
        return [patterns[0].tobytes().rstrip(b"\0")], np.zeros(len(matrix), np.intp), digits
    return *factorize_values(patterns.view(f"S{matrix.shape[1]}").ravel().tolist()), digits


def _read_field(digits: Array, spans: Sequence[tuple[int, int]], indices: Array) -> Any:
    """Return the number in each row of `digits` at `spans[indices[row]]`. The last column of `digits` is zeros."""
    value: Any = 0
    for distance in range(max(end - start for start, end in spans), 0, -1):
        columns = [end - distance if end - distance >= start else digits.shape[1] - 1 for start, end in spans]
        if len(set(columns)) == 1:
            digit = digits[:, columns[0]]
        else:
            digit = digits.take(np.take(columns, indices) + np.arange(0, digits.size, digits.shape[1]))
        value = 10 * value + digit.astype(np.int64)
    return value


def _parse_chunk(cells: ByteColumn, order: str | None, out: Array) -> None:
    """Fill `out` [3, cells] with the fields of `Times`."""
    lengths = cells.ends - cells.starts
    matrix = cells.to_matrix(min(int(lengths.max()), _MAX_CELL_BYTES) + 1)
    matrix[:, -1] = 0
    patterns, indices, digits = _find_patterns(matrix)
    layouts = [(find_layout(each) if b"0" in each else None) or _NO_LAYOUT for each in patterns]
    fields = {
        name: _read_field(digits, [layout.spans.get(name, (0, 0)) for layout in layouts], indices)
        for name in DIGIT_FIELDS
    }
    by_trait = zip(*(layout.traits for layout in layouts), strict=True)
    traits = Traits(*(each[0] if len(set(each)) == 1 else np.take(each, indices) for each in by_trait))
    days, out[1], offsets, is_valid, has_offset = _convert_fields(fields, traits, order)
    out[0], out[2] = np.where(is_valid, days, np.nan), np.where(has_offset, offsets, np.nan)
    is_left = lengths > _MAX_CELL_BYTES
    for index, pattern in enumerate(patterns):
        if layouts[index] is _NO_LAYOUT and _may_be_iso(pattern):
            rows = np.flatnonzero(indices == index)
            try:
                out[:, rows] = _parse_iso(list(cells[rows]))
            except ValueError:
                is_left[rows] = True
    for row in np.flatnonzero(is_left).tolist():
        out[:, row] = _parse_cell(cells[row], order)


def parse_times(cells: Sequence[str], order: str | None) -> Times:
    """Parse a column. `order` is one of `DATE_ORDERS`; without it, a date that depends on it is NaN."""
    fields = np.empty((3, len(cells)))
    if len(cells) <= _MAX_SCALAR_CELLS:
        for index in range(len(cells)):
            fields[:, index] = _parse_cell(cells[index], order)
    else:
        step = max(
            _CHUNK_CELLS, len(cells.buffer) // _BYTES_PER_CHUNK_CELL if isinstance(cells, ByteColumn) else 0
        )
        for start in range(0, len(cells), step):
            chunk = slice(start, start + step)
            _parse_chunk(ByteColumn.from_cells(cells[chunk]), order, fields[:, chunk])
    return Times(fields[0], fields[1], fields[2])


def are_hourly_stamps(cells: Sequence[str]) -> bool:
    """Whether all of `cells` are stamps such as 2024033114, which are Unix times too without the order ymd."""
    if not (len(cells[0].strip()) == 10 and cells[0].strip().isdecimal()):
        return False
    stamps = parse_times(cells, "ymd")
    return bool(np.isnan(stamps.offsets).all() and not np.isnan(stamps.dates).any())


def parse_date(cell: str, order: str | None) -> float:
    """Return `Times.local_days` of one cell. Raises ValueError."""
    days, seconds, _ = _parse_cell(cell, order)
    if not math.isnan(days):
        return days + seconds / DAY_SECONDS
    if not order and not all(math.isnan(_parse_cell(cell, each)[0]) for each in DATE_ORDERS):
        raise AmbiguousDateError
    raise ValueError
