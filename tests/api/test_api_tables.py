"""`Model.predict` reads one row, a list of rows and columns by separate code. Each must give what the file gives."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nntrainer_cli import InputError, Model, NNTrainerWarning
from nntrainer_cli.data.pipelines.table_stream import TableStream
from tests.support import nntrainer, write_ini

MODEL = """
    [Model]
    batch_size = 16
    loss = cross
    save_path = weights.safetensors
    [Optimizer]
    type = adam
    [train_set]
    type = csv
    path = t.csv
    label = label
    features = size, count, level, town, day
    categories = level:3, town:2
    bins = size:3
    dates = day:trend+week
    fill_missing = true
    normalize = true
    group = unit
    keep = id, count, note
    {keys}
    [out]
    type = fully_connected
    input_shape = 1:1:13
    unit = 2
    activation = softmax
"""
ROWS = [
    {
        "id": index if index else 2**60 + 1,
        "size": None if index % 7 == 3 else index / 8 - 1,
        "count": None if index % 5 == 1 else index % 11,
        "level": index % 3,
        "town": ["Ely", " YORK "][index % 2],
        "day": f"2024-02-{index % 28 + 1:02}",
        "unit": f" u{index % 4}",
        "note": [1.5, None, float("nan")][index % 3],
        "label": "pq"[index % 2],
    }
    for index in range(40)
]


def write_rows(path, rows):
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(ROWS[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture(scope="module", params=["", "missing_values = 2"])
def model_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    write_rows(directory / "t.csv", ROWS)
    nntrainer("train", path := write_ini(directory, MODEL.format(keys=request.param)), "--threads", 1)
    return path


@pytest.fixture
def model(model_path):
    return Model.load(model_path, threads=1)


def drop_locations(predictions):
    return [{key: value for key, value in each.items() if key not in ("file", "row")} for each in predictions]


def test_rows_and_columns_give_what_the_file_gives(model, model_path):
    path = model_path.with_name("t.csv")
    lists = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    arrays = {name: np.array(column) for name, column in lists.items()}
    for data in ROWS, lists, arrays, arrays | {"size": np.array(lists["size"], float)}:
        assert_array_equal(model.preprocess(data), model.preprocess(path))
        assert drop_locations(model.predict(data)) == drop_locations(model.predict(path))


def test_one_row_gives_what_the_command_gives(model, model_path, tmp_path, monkeypatch):
    expected = []
    for row in ROWS[:8]:
        write_rows(tmp_path / "one.csv", [row])
        expected += nntrainer("infer", model_path, tmp_path / "one.csv", "--json").json["predictions"]
    monkeypatch.delattr(TableStream, "add_rows")  # The path of several rows must not be needed.
    as_texts = [{key: "" if value is None else str(value) for key, value in row.items()} for row in ROWS]
    respelled = [{key.upper(): row[key] for key in reversed(row)} for row in ROWS]
    for rows in ROWS, as_texts, respelled:
        assert drop_locations(model.predict(row)[0] for row in rows[:8]) == drop_locations(expected)


def test_one_row_gets_the_messages_of_several(model):
    model.predict(ROWS[0])
    for key, value, message in [
        ("size", "x", "'x' is not"),
        ("size", 1e39, "float32"),
    ]:
        with pytest.raises(InputError, match=f"the rows, row 1, column '{key}': .*{message}"):
            model.predict(ROWS[0] | {key: value})
    ungrouped = ROWS[0] | {"unit": ""}
    assert model.predict(ungrouped)[0]["group"] == model.predict([ungrouped, ungrouped])[0]["group"] == ""
    for town in "Elly", "Yorck":
        with pytest.warns(NNTrainerWarning, match=f"row 1, column 'town': '{town.lower()}' is a category"):
            model.predict(ROWS[0] | {"town": town})
    with pytest.warns(NNTrainerWarning, match="column 'size': the row has no such key"):
        model.predict({key: value for key, value in ROWS[0].items() if key != "size"})


def test_predict_follows_newly_loaded_preprocessing(model, model_path, tmp_path):
    write_rows(tmp_path / "t.csv", [row | {"count": 100 * index} for index, row in enumerate(ROWS)])
    nntrainer("train", other_path := write_ini(tmp_path, MODEL.format(keys="")), "--threads", 1)
    before = model.predict(ROWS[4])
    model.load_weights(tmp_path / "weights.safetensors")
    assert before != model.predict(ROWS[4]) == Model.load(other_path, threads=1).predict(ROWS[4])
