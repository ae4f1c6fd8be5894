"""Each format of table gives the result of the clean CSV file, in every command."""

import datetime
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from safetensors.numpy import load_file

from nntrainer_cli import Model
from tests.data.sources.formats import WRITERS, get_rows, to_csv
from tests.support import at_minimum, nntrainer

_RANDOM, _ROW_COUNT = np.random.default_rng(0), 120
TABLE = {
    "x": _RANDOM.normal(size=_ROW_COUNT).round(9).tolist(),
    "count": [None if index % 9 == 8 else index * 7 % 31 for index in range(_ROW_COUNT)],
    "town": _RANDOM.choice(["Köln", "Rome, IT", "Oslo"], _ROW_COUNT).tolist(),
    "sold": [
        datetime.date(2024, 1, 1) + datetime.timedelta(int(day)) for day in _RANDOM.permutation(_ROW_COUNT)
    ],
    "is_new": (_RANDOM.random(_ROW_COUNT) < 0.5).tolist(),
    "label": _RANDOM.integers(3, size=_ROW_COUNT).tolist(),
}


def train_model(data_path, output_directory, *options):
    """Return the path of the model file, and the weights."""
    nntrainer("init", data_path, "-o", output_directory, *options)
    nntrainer("train", output_directory / "model.ini", "--epochs", 1, "--threads", 1)
    return output_directory / "model.ini", load_file(output_directory / "model.safetensors")


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name])


def run_inference(model_path, data_path):
    output = nntrainer("infer", model_path, data_path, "--format", "jsonl").out
    return [json.loads(line) for line in output.splitlines()]


def remove_locations(records):
    return [
        {key: value for key, value in each.items() if key not in ("file", "row", "input")} for each in records
    ]


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    (directory / "t.csv").write_bytes(to_csv(TABLE))
    return directory / "t.csv", *train_model(directory / "t.csv", directory / "run")


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet", ".xlsx", ".csv.gz", ".zip"])
def test_format_gives_the_clean_result(tmp_path, clean_run, suffix):
    clean_path, clean_model, expected_weights = clean_run
    (path := tmp_path / f"t{suffix}").write_bytes(WRITERS[suffix](TABLE))
    model_path, weights = train_model(path, tmp_path / "run")
    assert_same_weights(weights, expected_weights)
    expected = remove_locations(run_inference(clean_model, clean_path))
    assert remove_locations(run_inference(clean_model, path)) == expected
    assert remove_locations(run_inference(model_path, clean_path)) == expected
    assert remove_locations(Model.load(clean_model).predict(path)) == remove_locations(
        Model.load(clean_model).predict(clean_path)
    )
    losses = [
        nntrainer("eval", clean_model, "--data", each, "--json").json["loss"] for each in (path, clean_path)
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("has_row_names", [False, True])
def test_incomplete_header_gives_the_clean_weights(tmp_path, clean_run, has_row_names):
    header, *lines = to_csv(TABLE).decode().splitlines()
    if has_row_names:
        lines = [header, *(f'"{index}",{line}' for index, line in enumerate(lines, 1))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    label = "label" if has_row_names else f"column{len(get_rows(TABLE)[0])}"
    assert_same_weights(train_model(tmp_path / "t.csv", tmp_path / "run", "--label", label)[1], clean_run[2])


def write_recordings(directory, count, length):
    """Write `count` recordings for each of two classes. Return the one table that has them all."""
    table = {"ax": [], "ay": [], "label": [], "recording": []}
    for label in ("idle", "wave"):
        (directory / label).mkdir(parents=True)
        for index in range(count):
            ax, ay = np.random.default_rng([len(table["ax"])]).normal(size=(2, length)).round(3).tolist()
            (directory / label / f"{index:02}.csv").write_bytes(to_csv({"ax": ax, "ay": ay}))
            for name, cells in zip(
                table, (ax, ay, [label] * length, [f"{label}/{index:02}"] * length), strict=True
            ):
                table[name] += cells
    return table


def test_recordings_give_the_result_of_one_table_with_groups(tmp_path):
    (tmp_path / "t.csv").write_bytes(to_csv(write_recordings(tmp_path / "gestures", 5, 80)))
    model_path, weights = train_model(tmp_path / "gestures", tmp_path / "run")
    assert_same_weights(
        weights, train_model(tmp_path / "t.csv", tmp_path / "clean", "--group", "recording")[1]
    )
    results = [
        nntrainer("eval", model_path, "--data", tmp_path / name, "--json").json
        for name in ("gestures", "t.csv")
    ]
    assert results[0]["loss"] == results[1]["loss"]


def test_clip_gets_one_prediction(tmp_path):
    write_recordings(tmp_path / "gestures", 20, 40)
    model_path, _ = train_model(tmp_path / "gestures", tmp_path / "run")
    assert len(run_inference(model_path, tmp_path / "gestures/wave/00.csv")) == 1
    assert len(run_inference(model_path, tmp_path / "gestures")) == 40


def test_metadata_beside_logs_is_no_table(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.csv").write_bytes(to_csv(TABLE))
    (tmp_path / "logs/about.json").write_text("{}")
    nntrainer("init", tmp_path / "logs", "-o", tmp_path / "run")
    assert "logs/*.csv" in (tmp_path / "run/model.ini").read_text()


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".csv.gz"])
def test_table_that_names_images(tmp_path, suffix):
    for index in range(8):
        Image.new("L", (8, 8), index).save(tmp_path / f"{index}.png")
    table = {"photo": [f"{index}.png" for index in range(8)], "label": ["a", "b"] * 4}
    (tmp_path / f"t{suffix}").write_bytes(WRITERS[suffix](table))
    nntrainer("init", tmp_path / f"t{suffix}", "-o", tmp_path / "run")
    assert "pictures = photo" in (tmp_path / "run/model.ini").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".jsonl.xz"])
def test_format_stays_within_the_minimum_budget(tmp_path, clean_run, suffix):
    (path := tmp_path / f"t{suffix}").write_bytes(
        WRITERS[suffix]({name: cells * 200 for name, cells in TABLE.items()})
    )
    at_minimum("infer", clean_run[1], path, "--output", tmp_path / "p.csv")
    at_minimum("eval", clean_run[1], "--data", path)


def test_recordings_without_a_header(tmp_path):
    write_recordings(tmp_path / "gestures", 5, 80)
    weights = train_model(tmp_path / "gestures", tmp_path / "clean")[1]
    for path in tmp_path.glob("gestures/*/*.csv"):
        path.write_text(path.read_text().partition("\n")[2])
    model_path, headerless_weights = train_model(tmp_path / "gestures", tmp_path / "run")
    assert_same_weights(headerless_weights, weights)
    assert len(run_inference(model_path, tmp_path / "gestures/wave/00.csv"))
