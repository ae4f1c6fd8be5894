"""`init` finds the clock of a log, and no other column is taken for one."""

import json
import random
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.forecasts import choose_window
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.table_job import examine
from tests.support import at_minimum, nntrainer

START = datetime(2023, 1, 2, tzinfo=UTC)


def get_time(index, **step):
    return START + index * timedelta(**step)


def write_log(path, header, format_cells, order="sorted", missing_fraction=0.0):
    rng = random.Random(0)
    indices = [index for index in range(300) if rng.random() >= missing_fraction]
    lines = [f"{format_cells(index)},{index % 24 + rng.random():.3f}" for index in indices]
    if order == "shuffled":
        rng.shuffle(lines)
    path.write_text("\n".join([f"{header},y", *lines[:: -1 if order == "reversed" else 1]]))
    return path


def find_keys(path, **options):
    job = examine(
        Request(path, path.parent / "model", label="y", task="forecast", **options), {"train": path}
    )
    choose_window(job, 24)
    keys = job.features.keys()
    return tuple(keys[name] and keys[name].value for name in ("time", "time_step"))


CLOCKS = [
    ("when", lambda index: f"{get_time(index, minutes=15):%Y%m%dT%H%M%S}", "15 minutes"),
    ("ts", lambda index: 1_700_000_000_000 + 20 * index, "0.02 seconds"),
    ("recorded", lambda index: 1_700_000_000 + 3600 * index, "1 hour"),
    ("date", lambda index: f"{get_time(index, days=1):%Y%m%d}", "1 day"),
    ("date", lambda index: np.busday_offset("2023-01-02", index), "1 business day"),
    ("date", lambda index: get_time(index, weeks=4).date(), "4 weeks"),
    ("period", lambda index: f"{1950 + index // 4} Q{index % 4 + 1}", "3 months"),
    ("year, month", lambda index: f"{1990 + index // 12},{index % 12 + 1}", "1 month"),
    ("date, hr", lambda index: f"{get_time(index, hours=1):%Y-%m-%d,%H}", "1 hour"),
    ("stamp", lambda index: f"{get_time(index, minutes=5):%Y%m%d%H%M}", "5 minutes"),
    ("stamp", lambda index: f"{get_time(index, hours=1):%Y%m%d%H}", "1 hour"),
    ("stamp", lambda index: 2_024_033_114 + 3600 * index, "1 hour"),
    ("date", lambda index: round(45_382 + index / 24, 5), "1 hour"),
    (
        "time",
        lambda index: f"{np.busday_offset('2023-01-02', index // 7)} {9 + index % 7}:30",
        "1 hour from 09:30 to 15:30 on Mon Tue Wed Thu Fri",
    ),
    ("Year", lambda index: 1700 + index, "1"),
    ("time_s", lambda index: round(index / 2 + random.Random(index).uniform(-0.08, 0.08), 3), "0.5"),
]


@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
@pytest.mark.parametrize(("header", "format_cells", "step"), CLOCKS)
def test_the_clock_and_its_step_are_found(tmp_path, header, format_cells, step, order):
    path = write_log(tmp_path / "t.csv", header, format_cells, order, missing_fraction=0.3)
    assert find_keys(path) == (header, step)


@pytest.mark.parametrize(
    "format_cells",
    [
        lambda index: 1_700_000_000 + 60 * index + random.Random(index).randrange(60),
        lambda index: 1_700_000_000 + index // 10,
    ],
    ids=["irregular", "coarse"],
)
def test_some_clocks_only_order_the_rows(tmp_path, format_cells):
    assert find_keys(write_log(tmp_path / "t.csv", "time", format_cells, "reversed")) == ("time", None)


@pytest.mark.parametrize(
    ("header", "format_cells"),
    [
        ("time_to_failure", lambda index: 300 - index),
        ("time", lambda index: f"{get_time(index + 300, minutes=4):%H%M}".lstrip("0") or 0),
        ("hour", lambda index: index % 24),
        ("t", lambda index: index % 50),
        ("time", lambda index: round(random.Random(index).uniform(1, 9), 4)),
        ("revenue", lambda index: random.Random(index).randrange(10**9, 2 * 10**9)),
    ],
)
def test_quantities_and_cycles_are_no_clock(tmp_path, header, format_cells):
    assert find_keys(write_log(tmp_path / "t.csv", header, format_cells)) == (None, None)


def test_interleaved_series_need_their_group(tmp_path):
    path = write_log(
        tmp_path / "t.csv", "date,store", lambda index: f"{get_time(index // 3, days=1)},{'abc'[index % 3]}"
    )
    with pytest.raises(InputError, match="use --group 'store'"):
        find_keys(path)
    assert find_keys(path, group="store") == ("date", "1 day")


def test_every_command_gives_the_result_of_the_sorted_file(tmp_path):
    paths = {
        order: write_log(
            tmp_path / f"{order}.csv", "time", lambda index: f"{get_time(index, hours=1):%F %R}", order, 0.3
        )
        for order in ("sorted", "reversed", "shuffled")
    }
    model_path, results = tmp_path / "model" / "model.ini", []
    nntrainer("init", paths["shuffled"], "--label", "y", "--horizon", 6, "-o", model_path.parent)
    nntrainer("train", model_path, "--epochs", 1, "--threads", 1)
    model = Model.load(model_path)
    for path in paths.values():
        header, *rows = (line.split(",") for line in path.read_text().splitlines())
        records = model.predict([dict(zip(header, row, strict=True)) for row in rows])
        lines = nntrainer("infer", model_path, path, "--format", "jsonl").out.splitlines()
        forecasts = [(each["forecast_time"], each["outputs"]) for each in records]
        assert [each["forecast_time"] for each in map(json.loads, lines)] == [time for time, _ in forecasts]
        results.append(
            (forecasts, json.loads(nntrainer("eval", model_path, "--data", path, "--json").out)["mae"])
        )
    assert results[0] == results[1] == results[2]
    header, *rows = paths["sorted"].read_text().splitlines()
    parts = [tmp_path / f"part{index}.csv" for index in range(3)]
    for path, own in zip(parts, (rows[100:], rows[:5], rows[5:100]), strict=True):
        path.write_text("\n".join([header, *own]))
    lines = nntrainer("infer", model_path, *parts, "--format", "jsonl").out.splitlines()
    assert [each["forecast_time"] for each in map(json.loads, lines)] == [time for time, _ in results[0][0]]
    last_time = paths["sorted"].read_text().splitlines()[-1].split(",")[0]
    assert results[0][0][-1][0] == (datetime.fromisoformat(last_time) + timedelta(hours=6)).isoformat()


@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_a_log_of_single_rows_is_split_by_its_clock(tmp_path, order):
    def format_cells(index):
        return f"{get_time(index, minutes=1)},{'pq'[index // 20 % 2]}"

    path = write_log(tmp_path / "t.csv", "time,state", format_cells, order)
    nntrainer("init", path, "--label", "state", "-o", tmp_path / "model")
    keys = [
        line.split("#")[0].strip() for line in (tmp_path / "model" / "model.ini").read_text().splitlines()
    ]
    assert {"time = time", "split = latest"} <= set(keys)


@pytest.mark.slow
@pytest.mark.parametrize("group_count", [1, 20_000])
def test_a_shuffled_log_fits_the_stated_memory(tmp_path, group_count):
    indices = random.Random(0).sample(range(400_000), 300_000)
    lines = (f"{1_700_000_000 + 60 * (n // group_count)},{n % group_count},{n % 97}.5" for n in indices)
    (tmp_path / "t.csv").write_text("\n".join(["time,unit,y", *lines]))
    options = [
        "--label",
        "y",
        "--horizon",
        1,
        "--window",
        4,
        *(["--group", "unit"] if group_count > 1 else []),
    ]
    nntrainer("init", tmp_path / "t.csv", *options, "-o", tmp_path)
    assert "time_step = 1 minute" in (tmp_path / "model.ini").read_text()
    at_minimum("train", tmp_path / "model.ini", "--steps", 1, "--threads", 1)
    at_minimum(
        "infer", tmp_path / "model.ini", tmp_path / "t.csv", "-o", tmp_path / "out.csv", "--threads", 1
    )
