"""Forecasts, anomalies and live logs."""

import csv
import io
import json
import re

import numpy as np
import pytest

from tests.pages import run_page
from tests.support import at_minimum, nntrainer, nntrainer_process


@pytest.mark.slow
def test_the_manual_page(tmp_path):
    _, _, errors, _, _, _, alarms, _, _, sounds, live, from_json = run_page("guides/time-series.md", tmp_path)
    ours, repeating, ridge = (
        float(re.search(rf"{name} +([\d.]+)", errors)[1]) for name in ("temp_max", "last value", "regression")
    )
    highs = np.loadtxt(tmp_path / "datasets/weather/seattle.csv", delimiter=",", skiprows=1, usecols=2)
    windows = np.lib.stride_tricks.sliding_window_view(highs[-220:], 8)
    assert repeating == pytest.approx(np.abs(windows[:, 1:] - windows[:, :1]).mean(), rel=1e-5)
    assert ours < min(repeating, ridge)
    last_row = (tmp_path / "runs/weather.csv").read_text().splitlines()[-1]
    assert last_row.split(",")[1:5] == ["1462", "2015/12/31", "7", "2016-01-07"]
    assert sounds.count("anomaly") > 6
    assert float(re.search(r"ROC AUC +([\d.]+)", alarms)[1]) > 0.9
    assert live.startswith("file,row,group,seconds,score,anomaly\n") and live.count("\n") > 12
    assert json.loads(from_json)["anomaly"] is True


def write_points(path, rows, seed, faulty=0):
    """On a line, but for the first few."""
    draw = np.random.default_rng(seed)
    values = draw.normal(size=(rows, 1)) * [1, 2, -1] + 0.1 * draw.normal(size=(rows, 3))
    values[:faulty, 2] += draw.normal(size=faulty)
    lines = [
        f"{a:.2f},{b:.2f},{c:.2f}" + f",{int(n < faulty)}" * bool(faulty)
        for n, (a, b, c) in enumerate(values)
    ]
    path.write_text("\n".join(["a,b,c" + ",label" * bool(faulty), *lines]) + "\n")


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anomalies")
    (directory / "data").mkdir()
    write_points(directory / "data/train.csv", 600, 0)
    write_points(directory / "data/valid.csv", 399, 1)
    write_points(directory / "marked.csv", 300, 2, faulty=100)
    settings = ["--set=train_set.false_alarm_rate=0.05", "--set=model.epochs=8"]
    nntrainer("init", directory / "data", "--task", "anomaly", "-o", directory, *settings)
    assert "warning" not in nntrainer("train", directory / "model.ini", "--threads", 1).err
    return directory / "model.ini"


def verdicts(model, path, *options):
    rows = list(csv.DictReader(io.StringIO(nntrainer("infer", model, path, *options).out)))
    return np.array([float(row["score"]) for row in rows]), np.array(
        [row["anomaly"] == "true" for row in rows]
    )


def test_each_weight_file_has_its_own_threshold(detector):
    early = detector.parent / "early.safetensors"
    nntrainer("train", detector, "--steps", 3, "--save", early, "--unset", "model.save_best_path")
    for options in ([], ["--weights", early]):
        assert verdicts(detector, detector.parent / "data/valid.csv", *options)[1].sum() == 19
        assert nntrainer("eval", detector, "--json", *options).json["alarm_rate"] == 19 / 399


def test_resuming_keeps_the_threshold(detector):
    before = (detector.parent / "last.safetensors").read_bytes()
    nntrainer("train", detector, "--resume", "--threads", 1)
    assert (detector.parent / "last.safetensors").read_bytes() == before


def test_roc_auc_is_that_of_the_scores(detector):
    scores, alarms = verdicts(detector, detector.parent / "marked.csv")
    metrics = nntrainer("eval", detector, "--data", detector.parent / "marked.csv", "--json").json
    assert metrics["roc_auc"] == pytest.approx((np.sign(scores[:100, None] - scores[100:]).mean() + 1) / 2)
    assert metrics["roc_auc"] > 0.8
    assert (metrics["detection_rate"], metrics["false_alarm_rate"]) == (
        alarms[:100].mean(),
        alarms[100:].mean(),
    )


def test_anomalies_fit_the_stated_memory(detector, tmp_path):
    elsewhere = ["--save", tmp_path / "w.safetensors", "--unset", "model.save_best_path"]
    at_minimum("train", detector, "--epochs", 1, *elsewhere)
    at_minimum("eval", detector, "--data", detector.parent / "marked.csv")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("output.unit=2", "whose output is like its input"),
        ("train_set.label=a", "see the key 'truth'"),
        ("model.checkpoint_steps=2", "only fitted between epochs"),
    ],
)
def test_what_does_not_go_with_anomalies(detector, option, message):
    assert message in nntrainer("train", detector, "--set", option, status=2).err


GOOD = [[1, 2, -1], [0.5, 1, 3], [0, 0, 0]]
BAD_LINES = {
    "csv": ["1,2", "1,x,3", '1,"2,3', "1,2,3,4", "9" * 40_000, "\udcff,1,1"],
    "jsonl": [
        '{"a": 1, "b"',
        "[1, 2, 3]",
        '{"a": 1, "b": "x", "c": 3}',
        '{"a": [1], "b": 1, "c": 1}',
        "[" * 9000,
    ],
}


@pytest.mark.parametrize("style", BAD_LINES)
def test_bad_rows_are_skipped_only_on_request(detector, tmp_path, style):
    rows = ["a,b,c", *(",".join(map(str, row)) for row in GOOD)]
    (tmp_path / "clean.csv").write_text("\n".join(rows))
    if style == "jsonl":
        rows = [json.dumps({"c": c, "B": b, "a": a, "more": {}}) for a, b, c in GOOD]
    text = "\n".join([*rows[:-2], *BAD_LINES[style], *rows[-2:]])
    path, first = tmp_path / f"log.{style}", len(rows) - 1
    path.write_bytes(text.encode(errors="surrogateescape"))
    assert f"row {first}" in nntrainer("infer", detector, path, status=2).err
    with path.open("rb") as pipe:
        outcome = nntrainer_process("infer", detector, "-", "--skip-bad-rows", "--json", stdin=pipe)
    count = len(BAD_LINES[style])
    assert re.findall(r"skipped: standard input, row (\d+)", outcome.err) == [
        str(first + n) for n in range(count)
    ]
    predictions = outcome.json["predictions"]
    assert outcome.json["skipped_rows"] == count and predictions[-1]["row"] == len(rows) + count
    assert [each["score"] for each in predictions] == verdicts(detector, tmp_path / "clean.csv")[0].tolist()


def test_a_key_that_json_lacks_gets_one_warning(detector, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"a": 1, "b": null, "see": 2}\n' * 3)
    outcome = nntrainer("infer", detector, tmp_path / "log.jsonl")
    assert outcome.err.count("warning") == 1 and "row 1, column 'c'" in outcome.err


def test_a_forecast_sorts_its_rows(tmp_path):
    (tmp_path / "t.csv").write_text(
        "day,y\n" + "".join(f"2024-01-{n:02},{n % 7}.5\n" for n in range(31, 0, -1))
    )
    nntrainer("init", tmp_path / "t.csv", "--horizon", 1, "-o", tmp_path)
    assert "time = day" in (tmp_path / "model.ini").read_text()
