"""`eval` counts what it leaves out."""

import re

from PIL import Image

from tests.support import nntrainer


def train_model(directory, data):
    nntrainer("init", data, "-o", directory / "out")
    nntrainer("train", directory / "out/model.ini", "--epochs", 1, "--threads", 1)
    return directory / "out/model.ini"


def test_rows_without_a_label(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("a,label\n" + "".join(f"{n / 7},{['x', 'y', ''][n % 3]}\n" for n in range(60)))
    arguments = "eval", train_model(tmp_path, table), "--data", table
    result = nntrainer(*arguments, "--json").json
    assert (result["samples"], result["skipped_rows"]) == (40, 20)
    assert re.search(r"skipped rows +20\n", nntrainer(*arguments).out)


def test_files_that_are_no_images(tmp_path):
    for shade in range(8):
        directory = tmp_path / "images" / "ab"[shade % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 30 * shade).save(directory / f"{shade}.png")
    arguments = "eval", train_model(tmp_path, tmp_path / "images"), "--data", tmp_path / "images", "--json"
    assert nntrainer(*arguments).json["skipped_rows"] == 0
    (directory / "notes.txt").write_text("text")
    assert nntrainer(*arguments).json["skipped_rows"] == 1
