"""The writers format chunks of samples by column. Their text must not depend on where a chunk ends."""

import csv
import io
import json

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.jobs import infer, predictions, writers
from tests.support import nntrainer, write_ini

MODEL = """
    [Model]
    batch_size = 16
    loss = {loss}
    save_path = weights.safetensors
    [Optimizer]
    type = sgd
    {data}
    [out]
    type = fully_connected
    input_shape = {shape}
    unit = {unit}
    activation = {activation}
"""
TABLE = "[train_set]|type = csv|path = t.csv|features = a|group = unit|keep = id|".replace("|", "\n    ")
IDS = ["=1+1", "-1.5", "", 'a,"b"', "x;-y", "\u00e9\tz", "-x"]


@pytest.fixture(scope="module", params=["classes", "regression", "positions"])
def arguments(request, tmp_path_factory):
    """The command for three inputs, of which the first table lacks the columns of `group` and `keep`."""
    directory, rng = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    keys = {"loss": "cross", "data": TABLE + "label = y", "shape": 1, "unit": 2, "activation": "softmax"}
    inputs = [directory / name for name in ("bare.csv", "t.csv", "bare.csv")]
    if request.param == "positions":
        inputs = [directory / "x.npy"]
        np.save(inputs[0], rng.normal(size=(150, 1, 3, 4)))
        path = write_ini(directory, MODEL.format(**keys | {"data": "", "shape": "1:3:4"}))
        Model.load(path).initialize().save(directory / "weights.safetensors")
        return "infer", path, *inputs, "--top=2"
    if request.param == "regression":
        data = TABLE + "label = z\n    normalize_labels = true"
        keys |= {"loss": "mse", "data": data, "unit": 1, "activation": "none"}
    inputs[0].write_text("a\n1\n2\n3\n")
    with inputs[1].open("w") as file:
        rows = [(rng.normal(), n % 5, IDS[n % 7], "+@"[n % 2], 2e6 * rng.normal()) for n in range(400)]
        csv.writer(file).writerows([("a", "unit", "id", "y", "z"), *rows])
    nntrainer("train", path := write_ini(directory, MODEL.format(**keys)), "--threads", 1)
    return "infer", path, *inputs


@pytest.mark.parametrize("style", ["csv", "text", "jsonl"])
def test_chunks_give_the_text_of_single_samples(arguments, style, monkeypatch):
    monkeypatch.setattr(infer, "_MAX_BUFFERING_SECONDS", 1e6)
    in_chunks = nntrainer(*arguments, "--format", style).out
    for module in infer, predictions, writers:
        monkeypatch.setattr(module, "MAX_CHUNK_VALUES", 1)
    assert nntrainer(*arguments, "--format", style).out == in_chunks


def test_json_has_the_objects_of_json_lines(arguments):
    lines = nntrainer(*arguments, "--format=jsonl").out.splitlines()
    assert nntrainer(*arguments, "--json").json["predictions"] == list(map(json.loads, lines))


@pytest.mark.parametrize("arguments", ["classes"], indirect=True)
def test_kept_cells_stay_text_in_a_spreadsheet(arguments):
    rows = list(csv.DictReader(io.StringIO(nntrainer(*arguments).out)))
    expected = ["", "", "", "'=1+1", "-1.5", "", 'a,"b"', "x;'-y", "\u00e9\\x09z", "'-x"]
    assert [row["id"] for row in rows[:10]] == expected
    assert {row["class"] for row in rows} <= {"'+", "'@"}
