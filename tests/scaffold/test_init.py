"""`init`: what it makes of data, and that the result trains."""

import csv
import re
import sys

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli.config.ini import read_ini
from tests.oracles import import_oracle
from tests.pages import run_page
from tests.support import ROOT, measured, nntrainer

PENGUINS = ROOT / "datasets/penguins/penguins.csv"


def init(directory, data, *options):
    """The report, and the keys by section. No warning is allowed."""
    outcome = nntrainer("init", data, "-o", directory / "out", "--json", "--force", *options)
    assert outcome.err == ""
    sections = read_ini(directory / "out/model.ini")
    return outcome.json, {
        name: {key: each.text(key) for key in each.entries} for name, each in sections.items()
    }


def get_rejection(directory, text, *options):
    (directory / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    message = nntrainer("init", directory / "t.csv", "-o", directory / "out", *options, status=2).err
    assert not (directory / "out").exists()
    return message


def trained(directory, *options):
    outcome = nntrainer("train", directory / "out/model.ini", "--threads", 1, *options)
    assert "warning" not in outcome.err
    return nntrainer("eval", directory / "out/model.ini", "--json").json


@pytest.mark.slow
def test_the_manual_page(tmp_path):
    report, _, scores, _ = run_page("guides/init.md", tmp_path)
    assert "id, an ID" in report and "nntrainer train runs/species/model.ini" in report
    assert float(re.search(r"accuracy +([\d.]+)%", scores)[1]) > 94
    rows = list(csv.DictReader((tmp_path / "runs/species.csv").open()))
    assert len(rows) == 344 and (rows[-1]["id"], rows[-1]["class"]) == ("344", "Chinstrap")


def test_a_regression_with_missing_labels(tmp_path):
    report, _ = init(tmp_path, PENGUINS, "--label", "Body Mass G")
    assert report["left_out"]["2 row(s)"] == "whose label is missing"
    assert (
        trained(tmp_path, "--epochs", 10)["labels"]["body_mass_g"]["mae"] < 300
    )  # The mean is wrong by 680.


def messy(path, rows=120):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["Export of March"])
        table.writerow(
            ["order", "[size, m2]", "town #", "zip", "sold", "notes", "site", "void", "level", "target"]
        )
        for n in range(rows):
            sold, notes = f"{n % 28 + 1}/{n % 12 + 1}/{2020 + n % 3}", f"a note of some length on sale {n}"
            size, level = "" if n % 9 == 0 else n * 1.5, "ERR" if n == 7 else n % 50
            town, kind = ["York", "york", "Ely"][n % 3], ["a, b", "=c"][n % 2]
            table.writerow([f"A{n}", size, town, 10115 + n % 4, sold, notes, "x", "", level, kind])


def test_each_kind_of_column(tmp_path):
    messy(tmp_path / "t.csv")
    report, sections = init(tmp_path, tmp_path / "t.csv")
    keys = sections["train_set"]
    assert keys["features"] == "[size m2], town #, zip, sold, level"
    assert (keys["categories"], keys["keep"], keys["missing_values"]) == ("town #:2, zip:4", "order", "ERR")
    assert (keys["dates"], keys["date_order"]) == ("sold:trend+year+week", "dmy")
    assert [reason.split(";")[0] for reason in report["left_out"].values()] == [
        "an ID or a name",
        "which is free text",
        "which is constant",
        "which is empty",
    ]
    assert [each["name"] for each in trained(tmp_path, "--epochs", 1)["classes"]] == ["=c", "a, b"]
    _, sections = init(
        tmp_path, tmp_path / "t.csv", "--set", "train_set.ignore=zip", "--set", "model.epochs=3"
    )
    assert "zip" not in sections["train_set"]["features"] and sections["model"]["epochs"] == "3"
    (tmp_path / "t.csv").unlink()
    assert nntrainer("inspect-memory", tmp_path / "out/model.ini").err == ""


def test_decimal_commas_and_a_row_of_units(tmp_path):
    (tmp_path / "t.csv").write_text("a;b;y\nkg;m;\n" + "".join(f"{n},5;{n % 3};{n},25\n" for n in range(30)))
    report, sections = init(tmp_path, tmp_path / "t.csv")
    assert (report["decided"]["data"], report["decided"]["numbers"]) == ("30 rows", "a, b")
    assert sections["train_set"]["decimal"] == "comma"


@pytest.mark.parametrize(
    ("text", "options", "hint"),
    [
        ("a,b\n1,2\n3,4\n", [], "--label with one of a, b"),
        ("a,b\n1,2\n3,4\n", ["--label", "c"], "no column 'c'"),
        ("d,y\n01/02/2024,0\n02/03/2024,1\n", [], "--set train_set.date_order=dmy"),
        ("a;y\n1,234;0\n2,345;1\n", [], "--set train_set.decimal=comma"),
        ("a,y\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(40)) + "7 kg,1\n", [], "row 42, column 'a'"),
        ("größe,y\n1,0\n2,1\n".encode("cp1252"), [], "--set train_set.encoding"),
        ("a,y\n1,p\n2,q\n", ["--task", "regress"], "needs a label of numbers"),
        ("a,y\n1,p\n2,p\n", [], "nothing to learn"),
        ("a,y\n1,p\n1,q\n", [], "no column is left"),
        ("a,y\n1,p\n2,q\n", ["--from", "x.onnx"], "--from does not apply"),
        ("1,2\n3,4\n", [], "--label with one of column1, column2"),
    ],
)
def test_where_it_cannot_tell_it_names_the_option(tmp_path, text, options, hint):
    assert hint in get_rejection(tmp_path, text, *options)


def test_json_lines_with_a_label_are_a_table(tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(f'{{"a": {n}.5, "on": {n % 2}}}\n' for n in range(30)))
    report, _ = init(tmp_path, tmp_path / "t.jsonl", "--label", "on")
    assert (report["decided"]["data"], report["decided"]["numbers"]) == ("30 rows", "a")


def test_nothing_is_overwritten(tmp_path):
    for name in ("model.ini", "model.safetensors"):
        (tmp_path / name).write_text("mine")
        assert "--force" in nntrainer("init", PENGUINS, "--label", "sex", "-o", tmp_path, status=2).err
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
        (tmp_path / name).unlink()


def test_a_directory_of_logs_gets_windows(tmp_path):
    report, sections = init(tmp_path, ROOT / "datasets/pumps/logs", "--label", "condition", "--group", "pump")
    assert "clock" in report["left_out"]["seconds"] and sections["input"]["input_shape"] == "3:1:32"
    assert trained(tmp_path, "--epochs", 6)["accuracy"] > 0.75


def test_the_budget_that_a_rejection_names_holds(tmp_path):
    command = ["init", ROOT / "datasets/fashion/valid.npz", "-o", tmp_path, "--memory-budget"]
    minimum = int(re.search(r"--memory-budget (\d+)MiB", measured(*command, "20MiB", status=3)[0].err)[1])
    measured(*command, f"{minimum}MiB")
    assert measured("train", tmp_path / "model.ini", "--steps", 3)[1] <= minimum << 20


@pytest.mark.parametrize(
    ("shape", "label", "expected"),
    [
        ((5,), "number", ("1:1:5", "3", "softmax")),
        ((8, 8, 3), "one-hot", ("3:8:8", "3", "softmax")),
        ((40, 3), "several", ("3:1:40", "2", "sigmoid")),
        ((5,), "value", ("1:1:5", "1", None)),
    ],
)
def test_arrays(tmp_path, shape, label, expected):
    classes = np.arange(150) % 3
    x = (
        1000
        + np.random.default_rng(0).normal(size=(150, *shape))
        + 4 * classes.reshape(-1, *[1] * len(shape))
    )
    y = {"number": classes, "one-hot": np.eye(3)[classes], "several": classes[:, None] > [0, 1]}
    np.savez(tmp_path / "d.npz", x=x, y=y.get(label, 5e5 + 1e4 * classes))
    _, sections = init(tmp_path, tmp_path / "d.npz")
    output = sections["output"]
    assert (sections["input"]["input_shape"], output["unit"], output.get("activation")) == expected
    metrics = trained(tmp_path, "--epochs", 25)
    assert 100 < metrics["mae"] < 2000 if label == "value" else metrics["accuracy"] > 0.9


def test_photos_from_scratch_and_from_a_model(tmp_path):
    noise = np.random.default_rng(0)
    for root, colours in (("first", {"red": 0, "green": 1, "blue": 2}), ("second", {"cold": 2, "warm": 0})):
        for name, channel in colours.items():
            (tmp_path / root / name).mkdir(parents=True)
            for index in range(14):
                pixels = noise.integers(0, 99, (16, 20, 3)) + 150 * np.eye(3)[channel]
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / root / name / f"{index}.png")
    _, sections = init(tmp_path, tmp_path / "first")
    assert (sections["input"]["input_shape"], sections["train_set"]["classes"]) == (
        "3:16:20",
        "blue, green, red",
    )
    assert trained(tmp_path, "--epochs", 12)["accuracy"] == 1
    nntrainer("export", tmp_path / "out/model.ini", "-o", tmp_path / "first.onnx")
    for source in ("out", "first.onnx"):
        if source.endswith(".onnx"):
            import_oracle("onnxruntime")  # without it, init warns that the import is not verified
        directory = tmp_path / f"from {source}"
        _, sections = init(directory, tmp_path / "second", "--from", tmp_path / source)
        assert "mean" not in sections["train_set"]
        assert trained(directory, "--epochs", 3)["accuracy"] == 1


def test_a_text_column_is_not_dropped_for_a_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    rows = "".join(f"{'some more words ' * 5}w{index},{index % 7},{'ab'[index % 2]}\n" for index in range(60))
    assert 'pip install ".[text]"' in get_rejection(
        tmp_path, f"review,stars,label\n{rows}", "--label", "label"
    )


def test_a_key_that_an_error_suggests_is_given_as_an_option(tmp_path):
    content = ("x,label\n" + "1,a\n2,b\n" * 30).encode("utf-16-le")
    assert "With init, that is --set train_set.encoding=VALUE" in get_rejection(
        tmp_path, content, "--label", "label"
    )


def test_an_error_does_not_name_the_temporary_model_file(tmp_path):
    rows = "".join(f"{index % 7},{'ab'[index % 2]}\n" for index in range(60))
    message = get_rejection(tmp_path, f"x,label\n{rows}", "--label", "label", "--set", "model.epochs=many")
    assert message.startswith("error: the new model file:")


def test_a_row_of_units_gets_one_warning_that_names_the_file(tmp_path, monkeypatch):
    rows = "".join(f"{'ab'[n % 2]},{n}.5,{3.5 * n}\n" for n in range(60))
    (tmp_path / "t.csv").write_text(f"town,size,price\n,-,$\n{rows}")
    monkeypatch.chdir(tmp_path)
    (warning,) = nntrainer("init", "t.csv", "--label", "price", "-o", "out").err.splitlines()
    assert warning.startswith("warning: t.csv: row 2 (-, $)")


def write_unspaced_texts(path, first_letter):
    """Each text has over 100 letters, and two words that name its class."""
    rng, letters = np.random.default_rng(0), [chr(ord(first_letter) + offset) for offset in range(20)]
    words = ["".join(rng.choice(letters, 5)) for _ in range(100)]
    texts = (
        "".join(rng.permutation([*rng.choice(words[4:], 20), words[n % 2], words[2 + n % 2]]))
        for n in range(300)
    )
    path.write_text("review,label\n" + "".join(f"{text},{'pq'[n % 2]}\n" for n, text in enumerate(texts)))
    return path


@pytest.mark.parametrize(
    "first_letter", "\u4e00\u3042\u0e81\u1780", ids=["Chinese", "Japanese", "Lao", "Khmer"]
)
def test_free_text_without_spaces_is_text(tmp_path, first_letter):
    import_oracle("tokenizers")
    assert (
        init(tmp_path, write_unspaced_texts(tmp_path / "t.csv", first_letter))[1]["train_set"]["text"]
        == "review"
    )


def test_thai_text_is_split_into_tokens_that_predict_its_class(tmp_path):
    import_oracle("tokenizers")
    init(tmp_path, write_unspaced_texts(tmp_path / "t.csv", "\u0e01"))
    assert trained(tmp_path)["accuracy"] > 0.9
