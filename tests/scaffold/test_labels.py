"""`init`'s labels: several columns, and integers as classes or as counts."""

import csv
import io

import numpy as np
import pytest

from nntrainer_cli.scaffold.profiling.integer_labels import are_class_ids
from tests.scaffold.test_init import get_rejection, init, trained
from tests.support import nntrainer


def write_table(directory, columns):
    with (directory / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return directory / "t.csv"


@pytest.fixture
def table(tmp_path):
    x, z = np.random.default_rng(0).uniform(-1, 1, (2, 400)).round(3)
    columns = {"x": x, "z": z, "price, net": (1000 * x).round(1), "weight": (z + 5).round(2)}
    columns |= {"red": (x > 0) * 1, "round": (z > 0) * 1, "side": np.where(x + z > 0, "left", "right")}
    return write_table(tmp_path, columns)


def get_prediction_columns(directory, table):
    nntrainer("infer", directory / "out/model.ini", table, "-o", directory / "predictions.csv")
    return next(csv.reader(io.StringIO((directory / "predictions.csv").read_text())))


def test_several_quantities_share_a_head(tmp_path, table):
    _, sections = init(tmp_path, table, "--label", "price, net,weight")
    assert sections["train_set"]["label"] == "price net, weight"
    assert sections["train_set"]["features"] == "x, z, red, round, side"
    errors = trained(tmp_path, "--epochs", 10)["labels"]
    assert errors["price net"]["mae"] < 100 and errors["weight"]["mae"] < 0.1


def test_a_name_with_a_comma_is_one_label(tmp_path, table):
    assert init(tmp_path, table, "--label", "price, net")[1]["train_set"]["label"] == "price net"


def test_a_name_with_an_underscore_is_not_two_labels_joined(tmp_path):
    table = write_table(tmp_path, {name: np.arange(40) ** 0.5 for name in ("a", "b", "a_b")})
    assert init(tmp_path, table, "--label", "a,b")[1]["train_set"]["label"] == "a, b"


def test_columns_of_0_and_1_are_a_multilabel_head(tmp_path, table):
    _, sections = init(tmp_path, table, "--label", "red,round")
    assert (sections["output"]["unit"], sections["output"]["activation"]) == ("2", "sigmoid")
    assert trained(tmp_path, "--epochs", 10)["accuracy"] > 0.85


def test_labels_of_different_kinds_get_a_head_each(tmp_path, table):
    _, sections = init(tmp_path, table, "--label", "side,red,round,price, net")
    assert sections["train_set"]["head_labels"] == "labels:red, labels:round, side:side"
    heads = trained(tmp_path, "--epochs", 10)["heads"]
    assert heads["price_net"]["mae"] < 100
    assert heads["side"]["accuracy"] > 0.85 and heads["labels"]["accuracy"] > 0.85
    assert get_prediction_columns(tmp_path, table)[2:] == [
        *("labels:classes", "side:class", "side:score", "price net"),
        *("output_labels:red", "output_labels:round", "output_side:left", "output_side:right"),
    ]
    predictions, rows = (
        list(csv.DictReader(path.read_text().splitlines())) for path in (tmp_path / "predictions.csv", table)
    )
    pairs = list(zip(predictions, rows, strict=True))
    assert np.mean([each["side:class"] == row["side"] for each, row in pairs]) > 0.85
    assert np.mean([("red" in each["labels:classes"]) == (row["red"] == "1") for each, row in pairs]) > 0.85


def test_a_forecast_of_several_columns(tmp_path):
    phases = np.arange(400) / 3
    table = write_table(tmp_path, {"a": np.sin(phases).round(3), "b": (50 * np.cos(phases)).round(3)})
    init(tmp_path, table, "--label", "b,a", "--horizon", 2)
    errors = trained(tmp_path, "--epochs", 5)["labels"]
    assert errors["a"]["mae"] < 0.1 and errors["b"]["mae"] < 5


@pytest.mark.parametrize(
    ("label", "cause"),
    [("a,a", "different columns"), ("a,", "different columns"), ("a,b", "'b' is missing in 1")],
)
def test_invalid_lists_of_labels_are_rejected(tmp_path, label, cause):
    rows = "".join(f"{n % 7},{n}.5,{'pq'[n % 2]}\n" for n in range(30))
    assert cause in get_rejection(tmp_path, f"x,a,b\n{rows}1,2,\n", "--label", label)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("class", RNG.integers(0, 12, 1200), True),
        ("ActivityID", RNG.choice([1, 2, 3, 4, 5, 6, 7, 12, 13, 16, 17, 24], 1200), True),
        ("label", RNG.choice(np.delete(np.arange(25), 9), 1200), True),
        ("target", RNG.integers(0, 20, 1200), True),
        ("quality", RNG.binomial(5, 0.5, 1200) + 3, True),
        ("answer", RNG.choice([1, 1, 1, 2, 3, 4, 5, 99], 1200), True),
        ("target", RNG.binomial(20, 0.5, 1200), False),
        ("y", RNG.poisson(5, 1200), False),
        ("class size", RNG.integers(10, 35, 1200), False),
        ("visits", RNG.integers(0, 4, 200), False),
        ("NumRooms", RNG.integers(1, 6, 200), False),
        ("mdvis", RNG.choice([0, 0, 0, 1, 2, 3, 12], 200), False),
        ("y", RNG.poisson(1.2, 1200), False),
    ],
)
def test_integers_are_classes_or_counts(name, values, expected):
    assert are_class_ids(name, dict(zip(*np.unique(values, return_counts=True), strict=True))) == expected


def test_the_task_overrules_the_name_of_the_label(tmp_path):
    table = write_table(tmp_path, {"x": np.arange(240) / 7, "class": np.arange(240) % 12})
    assert init(tmp_path, table)[1]["output"]["unit"] == "12"
    assert init(tmp_path, table, "--task", "regress")[1]["output"]["unit"] == "1"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("".join(f"{n / 7:.2f},{'ab'[n % 2]}\n" for n in range(3, 40)), "no header"),
        ("x\tlabel\n0.5\ta\n0.7\tb\n".encode("utf-16"), "utf-16"),
    ],
    ids=["no header", "utf-16"],
)
def test_the_cause_of_a_missing_label_column_is_named(tmp_path, content, cause):
    assert cause in get_rejection(tmp_path, content).replace(str(tmp_path), "")
