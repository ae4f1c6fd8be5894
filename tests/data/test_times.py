"""The parser of dates and times, on single cells and on columns."""

import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from nntrainer_cli.data.times import AmbiguousDateError, parse_date, parse_times
from nntrainer_cli.scaffold.profiling.date_orders import find_date_orders

SPELLINGS = {
    "2024-03-31T14:05:00": [
        *("2024-03-31 14:05", "20240331T140500", "20240331t1405", "2024-W13-7T14:05", "2024W137T1405"),
        *("2024-091T14:05", "20240331140500", "2024/3/31 2:05\u202fPM", "Sun, 31 Mar 2024 14:05:00"),
        *("March 31st, 2024, 14:05", "31/03/2024 14:05", "3/31/24 2:05pm"),
    ],
    "2024-03-31T14:05:00Z": ["1711893900", "1711893900.0", "1711893900000", "1711893900000000000"],
    "2024-03-31T14:05:00.25-05:30": ["2024-03-31 14:05:00,250 -0530", "20240331T140500.25-0530"],
    "2024-03-31T14:05:00+02:00": ["31/Mar/2024:14:05:00 +0200", "2024-03-31 14:05 UTC+02"],
    "2024-03-31": ["20240331", "2024-W13-7", " 31-Mar-24 "],
    "2024-04-01": ["2024-04", "202404", "2024M04", "Apr 2024", "04/2024", "2024 Q2", "Q2 2024", "2024-W14"],
    "2024-01-01": ["2024"],
    "1970-01-01T00:30": ["12:30 am"],
}


@pytest.mark.parametrize("repeat_count", [1, 20])
@pytest.mark.parametrize("iso", SPELLINGS)
def test_every_spelling_gives_the_same_time(iso, repeat_count):
    expected = datetime.fromisoformat(iso)
    times = parse_times(SPELLINGS[iso] * repeat_count, None)
    assert set(times.local_seconds) == {expected.replace(tzinfo=UTC).timestamp()}
    assert set(times.utc_seconds) == {expected.replace(tzinfo=expected.tzinfo or UTC).timestamp()}
    assert set(np.isnan(times.offsets)) == {expected.tzinfo is None}


@pytest.mark.parametrize(
    ("spelling", "order"),
    [
        ("%Y-%m-%d %H:%M", None),
        ("%-m/%-d/%Y %-I:%M %p", "mdy"),
        ("%d.%m.%y %H:%M", "dmy"),
        ("%y-%m-%d %H:%M", "ymd"),
    ],
)
def test_a_column_agrees_with_the_standard_library(spelling, order):
    minutes = random.Random(0).sample(range(50_000_000), 5000)
    cells = [(datetime(1970, 1, 1) + timedelta(minutes=each)).strftime(spelling) for each in minutes]
    assert parse_times(cells, order).local_seconds.tolist() == [60 * each for each in minutes]


def test_invalid_and_ambiguous_cells_are_nan():
    invalid = [
        "",
        "12",
        "2023-02-29",
        "2023-366",
        "2024 Q5",
        "2024-W54-1",
        "13:00 pm",
        "2024-03-31" + " x" * 40,
    ]
    ambiguous = ["01/02/2024", "23-01-05"]
    assert np.isnan(parse_times((invalid + ambiguous) * 3, None).dates).all()
    for cell in invalid + ambiguous:
        with pytest.raises(ValueError) as caught:
            parse_date(cell, None)
        assert (caught.type is AmbiguousDateError) == (cell in ambiguous)


@pytest.mark.parametrize(
    ("spelling", "day_count", "is_shuffled", "expected"),
    [
        ("%Y-%m-%d", 700, False, []),
        ("%y-%m-%d", 700, False, ["ymd"]),
        ("%y/%m/%d", 300, False, ["ymd"]),
        ("%y-%m-%d", 300, True, ["dmy", "ymd"]),
        ("%d-%m-%y", 700, False, ["dmy"]),
        ("%d/%m/%y", 700, True, ["dmy"]),
        ("%m/%d/%y", 700, True, ["mdy"]),
        ("%d/%m/%Y", 12, False, ["dmy", "mdy"]),
    ],
)
def test_the_order_of_a_column_is_found(spelling, day_count, is_shuffled, expected):
    cells = [(datetime(2023, 1, 1) + timedelta(day)).strftime(spelling) for day in range(day_count)]
    if is_shuffled:
        random.Random(0).shuffle(cells)
    assert find_date_orders(cells) == expected


@pytest.mark.parametrize("repeat_count", [1, 20])
@pytest.mark.parametrize(
    ("cell", "order", "expected"),
    [
        ("202403311405", None, "2024-03-31 14:05"),
        ("2024033114", "ymd", "2024-03-31 14:00"),
        ("2024033114", None, "2034-02-20 07:25:14"),
        ("1711893900", "ymd", "2024-03-31 14:05"),
        ("45382", None, "2024-03-31"),
        ("45382.58681", None, "2024-03-31 14:05"),
        ("45382.999999999999", None, "2024-04-01"),
        ("202413311405", None, "NaT"),
        ("99999", None, "NaT"),
    ],
)
def test_compact_stamps_and_serial_dates_are_told_from_unix_times(cell, order, expected, repeat_count):
    seconds = parse_times([cell, "2024-01-01"] * repeat_count, order).local_seconds
    assert str(seconds.astype("datetime64[s]")[0]) == str(np.datetime64(expected, "s"))
    assert seconds[1] == 1_704_067_200
