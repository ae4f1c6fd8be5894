"""With `time`, stored and streamed windows follow the clock, whatever the order of the rows and the files."""

import os
import random
import warnings
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nntrainer_cli.data import external_sort
from nntrainer_cli.data.pipelines import time_order, windows
from nntrainer_cli.data.sources import text_reader
from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.data.support import load, load_all, sections, signature, stream

MODEL = signature("4", "1", False)
FORECAST = {"type": "csv", "path": "t.csv", "features": "y", "label": "y", "window": 4, "horizon": 2}
FORECAST |= {"normalize_labels": "false"}
START = datetime(2024, 3, 25, tzinfo=UTC)


@pytest.fixture(autouse=True, params=["small", "default"])
def buffer_sizes(request, monkeypatch):
    if request.param == "small":
        monkeypatch.setattr(text_reader, "TEXT_BLOCK_BYTES", 256)
        monkeypatch.setattr(external_sort, "_BUFFER_BYTES", 512)
        monkeypatch.setattr(external_sort, "_MAX_RUNS", 3)
        monkeypatch.setattr(windows, "_MAX_STATE_BYTES", 1)
        monkeypatch.setattr(time_order, "_MAX_GROUPS", 1)


def write_rows(path, rows, header="t,y"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")


def load_samples(directory, **keys):
    x, y = load(directory, MODEL, **FORECAST | keys)
    return x.reshape(-1, 4).tolist(), y.ravel().tolist()


def stream_samples(directory, path=None, **keys):
    x, locations = stream(sections(directory, MODEL, train=FORECAST | keys), path or directory / "t.csv")
    return x.reshape(-1, 4).tolist(), locations


def stream_pipe(directory, **keys):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as file:
            file.write((directory / "t.csv").read_bytes())
        return stream_samples(directory, Path(f"/dev/fd/{reader}"), **keys)


def get_hour(index):
    return START + timedelta(hours=index)


def get_month_end(index):
    return date(2020 + (index + 1) // 12, (index + 1) % 12 + 1, 1) - timedelta(1)


def format_daylight_saving(index):
    return get_hour(index).astimezone(timezone(timedelta(hours=2 if index < 20 else 1))).isoformat()


#: The step, the cell of each step's index, and the time of the forecast from index 39.
CLOCKS = {
    "iso": ("1 hour", lambda index: f"{get_hour(index):%Y%m%dT%H%M%S}", "2024-03-26T17:00:00"),
    "unix": ("1 hour", lambda index: int(get_hour(index).timestamp()) * 1000, "2024-03-26T17:00:00Z"),
    "compact": ("1 hour", lambda index: f"{get_hour(index):%Y%m%d%H%M}", "2024-03-26T17:00:00"),
    "serial": ("1 hour", lambda index: round(45_376 + index / 24, 5), "2024-03-26T17:00:00"),
    "open hours": (
        "1 hour from 09:00 to 16:00 on Mon Tue Wed Thu Fri",
        lambda index: f"{np.busday_offset('2024-01-01', index // 8)} {9 + index % 8}:00",
        "2024-01-08T10:00:00",
    ),
    "offsets": ("1 hour", format_daylight_saving, "2024-03-26T18:00:00+01:00"),
    "months": ("1 month", get_month_end, "2023-06-30"),
    "business days": ("1 business day", lambda index: np.busday_offset("2024-01-01", index), "2024-02-27"),
    "years": ("1", lambda index: 1980 + index, "2021"),
    "jitter": ("0.5", lambda index: index / 2 - 10 + (index % 3) / 10, "10.5"),
}


@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
@pytest.mark.parametrize("clock", CLOCKS)
def test_windows_follow_the_clock_over_missing_rows(tmp_path, clock, order):
    step, format_time, forecast_time = CLOCKS[clock]
    present = [index for index in range(40) if index not in (5, 11, 12, 20, 30)]
    rows = [(format_time(index), index) for index in present][:: -1 if order == "reversed" else 1]
    if order == "shuffled":
        random.Random(0).shuffle(rows)
    write_rows(tmp_path / "t.csv", rows)
    x, y = load_samples(tmp_path, time="t", time_step=step)
    assert y == [index for index in present if index - 2 in present and index >= 5]
    assert x == [list(range(int(label) - 5, int(label) - 1)) for label in y]
    x, locations = stream_samples(tmp_path, time="t", time_step=step)
    assert x == [list(range(index - 3, index + 1)) for index in present[3:]]
    assert [rows[location.row - 2][1] for location in locations] == present[3:]
    assert locations[-1].forecast_time == forecast_time


def test_a_date_and_a_time_column_make_one_clock(tmp_path):
    rows = [(f"{get_hour(index):%H:%M}", f"{get_hour(index):%d/%m/%Y}", index) for index in range(60)]
    write_rows(tmp_path / "t.csv", sorted(rows), "hour,day,y")
    assert load_samples(tmp_path, time="day, hour", time_step="1 hour")[1] == list(range(5, 60))


def test_shuffled_groups_give_the_sorted_result(tmp_path):
    rows = [
        (index, 100 * unit + index, "abc"[unit] * (1 + 150 * unit))
        for index in range(30)
        for unit in range(3)
    ]
    rows = [row for position, row in enumerate(rows) if position % 7 != 6]
    keys = {"time": "t", "time_step": 1, "group": "unit", "stride": 2}
    write_rows(tmp_path / "t.csv", rows, "t,y,unit")
    stored, streamed = load_samples(tmp_path, **keys), stream_samples(tmp_path, **keys)[0]
    assert stream_pipe(tmp_path, **keys)[0] == streamed
    assert all(window in streamed and np.ptp(window) == 3 for window in stored[0])
    random.Random(0).shuffle(rows)
    write_rows(tmp_path / "t.csv", rows, "t,y,unit")
    assert load_samples(tmp_path, **keys) == stored
    assert sorted(stream_samples(tmp_path, **keys)[0]) == sorted(streamed)


def test_a_long_gap_ends_a_series(tmp_path):
    write_rows(tmp_path / "t.csv", [(index, index) for index in (*range(7), *range(20, 26))])
    with pytest.warns(NNTrainerWarning, match="'t' has 1 gap"):
        assert load_samples(tmp_path, time="t", time_step=1)[1] == [5, 6, 25]
    with pytest.warns(NNTrainerWarning, match="'t' has 1 gap"):
        x, _ = stream_samples(tmp_path, time="t", time_step=1)
    assert [window[-1] for window in x] == [3, 4, 5, 6, 23, 24, 25]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_repeated_time_is_one_step(tmp_path, direction):
    rows = sorted([(index, index) for index in range(7)] + [(3, 3.5)])
    write_rows(tmp_path / "t.csv", rows[::direction])
    with pytest.warns(NNTrainerWarning, match="1 row.* repeat the time"):
        assert load_samples(tmp_path, time="t", time_step=1) == ([[0, 1, 2, 3], [1, 2, 3, 4]], [5, 6])
    with pytest.warns(NNTrainerWarning, match="1 row.* repeat the time"):
        x, _ = stream_samples(tmp_path, time="t", time_step=1)
    assert x[:3] == [[0, 1, 2, 3], [0, 1, 2, 3.5], [1, 2, 3, 4]]


def test_a_clock_that_restarts_begins_a_series(tmp_path):
    write_rows(tmp_path / "t.csv", [(index % 7, index) for index in range(14)])
    assert load_samples(tmp_path, time="t", time_step=1)[1] == [5, 6, 12, 13]
    assert [window[0] for window in stream_samples(tmp_path, time="t")[0]] == [0, 1, 2, 3, 7, 8, 9, 10]


def test_a_category_is_repeated_and_not_interpolated(tmp_path):
    write_rows(tmp_path / "t.csv", [(0, 0, "a"), (2, 2, "b"), (3, 3, "a")], "t,y,c")
    keys = {"features": "y, c", "categories": "c:2", "window": 3, "horizon": 1, "time": "t", "time_step": 1}
    x, _ = load(tmp_path, signature("9", "1", False), **FORECAST | keys)
    assert_array_equal(x.reshape(3, 3), [[0, 1, 0], [1, 1, 0], [2, 0, 1]])


def test_files_that_continue_each_other_validate_on_the_latest_rows(tmp_path):
    for number in range(12):
        write_rows(
            tmp_path / f"log{number}.csv", [(index, index) for index in range(5 * number, 5 * number + 5)]
        )
    keys = FORECAST | {"path": "log*.csv", "time": "t", "time_step": 1, "valid_split": 0.2}
    sets, _ = load_all(tmp_path, MODEL, train=keys)
    assert sets["train"][1].ravel().tolist() == list(range(5, 48))
    assert sets["valid"][1].ravel().tolist() == list(range(49, 60))


def test_files_that_overlap_stay_separate_series(tmp_path):
    for number in range(2):
        write_rows(tmp_path / f"log{number}.csv", [(index, 10 * number + index) for index in range(6)])
    assert load_samples(tmp_path, path="log*.csv", time="t", time_step=1)[1] == [5, 15]


@pytest.mark.parametrize("keys", [{"time": "t"}, {"keep": "t"}])
def test_newest_first_rows_are_reversed_or_rejected_on_a_pipe(tmp_path, keys):
    write_rows(tmp_path / "t.csv", [(get_hour(index), index) for index in reversed(range(30))])
    assert load_samples(tmp_path, **keys)[1] == list(range(5, 30))
    assert stream_samples(tmp_path, **keys)[0][-1] == [26, 27, 28, 29]
    with pytest.raises(InputError, match=r"row 3, column 't'.* a pipe cannot be sorted"):
        stream_pipe(tmp_path, **keys)


def test_without_the_key_shuffled_dates_get_a_warning_and_ids_do_not(tmp_path):
    indices = random.Random(0).sample(range(30), 30)
    write_rows(tmp_path / "t.csv", [(get_hour(index), index) for index in indices])
    with pytest.warns(NNTrainerWarning, match="set 'time = t'"):
        assert load_samples(tmp_path, keep="t")[1] == indices[5:]
    write_rows(tmp_path / "t.csv", [(5000 - index, index) for index in range(30)])
    with warnings.catch_warnings(action="error"):
        assert load_samples(tmp_path, keep="t")[1] == list(range(5, 30))


def test_a_missing_time_follows_the_previous_row_and_a_bad_one_is_an_error(tmp_path):
    write_rows(tmp_path / "t.csv", [("" if index == 4 else get_hour(index), index) for index in range(8)])
    keys = {"time": "t", "time_step": "1 hour"}
    assert load_samples(tmp_path, **keys)[1] == [5, 6, 7]
    write_rows(tmp_path / "t.csv", [("soon" if index == 4 else get_hour(index), index) for index in range(8)])
    for read in load_samples, stream_samples:
        with pytest.raises(InputError, match="row 6, column 't': 'soon' is not a date"):
            read(tmp_path, **keys)


@pytest.mark.parametrize("step", ["0", "1 fortnight", "1.5 months", "nan"])
def test_a_bad_step_is_rejected(tmp_path, step):
    with pytest.raises(InputError, match=r"time_step.*expected a positive number"):
        load_samples(tmp_path, time="t", time_step=step)


def test_records_are_sorted_by_their_keys():
    rng = np.random.default_rng(0)
    names, times = rng.choice([b"a", b"ab", b"b"], 999), rng.normal(size=999).round(1)
    records = external_sort.encode_key(names, times, -np.arange(999))
    records = np.concatenate([records, np.arange(999)[:, None].view(np.uint8)], axis=1)
    blocks = list(external_sort.sort_by_key(np.array_split(records, 50), 18))
    order = np.concatenate(blocks)[:, 18:].view(np.int64).ravel()
    assert_array_equal(order, np.lexsort((-np.arange(999), times, names)))


def test_a_row_of_dashes_under_the_header_is_no_time_step(tmp_path):
    write_rows(tmp_path / "t.csv", [("", "-"), *((index, index) for index in range(8))])
    with pytest.warns(UserWarning, match="row 2 .* as units"):
        x, _ = stream_samples(tmp_path, time="t", time_step=1, fill_missing="true")
    assert x == [list(range(start, start + 4)) for start in range(5)]
