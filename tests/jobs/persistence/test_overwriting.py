"""No result lands on an input, and whatever is written can be read."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli import InputError, Model
from nntrainer_cli.formats import safetensors
from nntrainer_cli.formats.weights import save_weights, stored_preprocessing
from tests.data.support import idx_bytes
from tests.support import compiled, nntrainer, write_ini

BASE = """
    [Model]
    loss = cross
    [Optimizer]
    type = sgd
    [train_set]
    type = csv
    path = logs/**/*.csv
    [valid_set]
    type = images
    path = photos
    [test_set]
    type = idx
    path = images-idx3
    [body]
    backbone = body.ini
"""
BODY = (
    "[x]\ntype = flatten\ninput_shape = 1:2:1\n[y]\ntype = fully_connected\nunit = 2\nactivation = softmax\n"
)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("logs/deep", "photos/0", "photos/1"):
        os.makedirs(name)
    Path("logs/deep/b.csv").write_text("a,b,label\n1,2,0\n3,4,1\n")
    for name in ("photos/0/a.png", "photos/1/a.png"):
        Image.new("L", (1, 2)).save(name)
    Path("images-idx3").write_bytes(idx_bytes(np.zeros((1, 2), np.uint8)))
    Path("labels-idx1").write_bytes(idx_bytes(np.zeros(1, np.uint8)))
    Path("extra.py").write_text("")
    Path("link.csv").symlink_to("logs/deep/b.csv")
    write_ini(".", BASE, "base.ini")
    write_ini(".", BODY, "body.ini")
    write_ini(".", "[Model]\nextends = base.ini\n", "middle.ini")
    write_ini(".", "[Model]\nextends = middle.ini\n")
    nntrainer("train", "model.ini", "--save", "w.bin")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize(
    "command",
    [
        "train --log logs/deep/b.csv",
        "train --log logs/new.csv",
        "train --log link.csv",
        "train --log labels-idx1",
        "train --log middle.ini",
        "train --save body.ini",
        "train --plot photos/0/a.png",
        "train --plot photos/1/new.png",
        "train --plugin extra.py --log extra.py",
        "train --weights w.bin --log w.bin",
        "train --weights w.bin --save w.bin.json",
        "infer images-idx3 --weights w.bin -o logs/deep/b.csv",
        "export -o middle.ini --force",
    ],
)
def test_no_result_lands_on_an_input(command):
    before, (name, *options) = contents(), command.split()
    assert "is an input" in nntrainer(name, "model.ini", *options, status=2).err
    assert contents() == before


def test_nor_does_one_of_the_api():
    with pytest.raises(InputError, match=r"is an input of \[train_set\]"):
        Model.load("model.ini").save("link.csv")


def test_results_may_lie_beside_the_data_and_weights_may_replace_their_start():
    nntrainer("train", "model.ini", "--weights", "w.bin", "--save", "w.bin", "--log", "logs/run.jsonl")
    assert Path("logs/run.jsonl").read_text().startswith('{"epoch": 1')


@pytest.mark.parametrize("name", ["many.bin", "many.safetensors"])
def test_many_long_class_names_are_read_back(name):
    record = {"classes": [f"{index:0250}" for index in range(70_000)]}
    save_weights(Path(name), compiled("[Model]\n[x]\ntype = input\ninput_shape = 1\n").graph, list, record)
    assert stored_preprocessing(Path(name)) == record


def test_names_that_no_file_can_hold_are_rejected_before_training(monkeypatch):
    monkeypatch.setattr(safetensors, "MAX_HEADER_BYTES", 50)
    outcome = nntrainer("train", "model.ini", "--save", "new.safetensors", status=2)
    assert "shorten them" in outcome.err and "epoch" not in outcome.err
