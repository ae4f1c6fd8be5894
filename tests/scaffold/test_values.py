"""`init` on formatted numbers, on spellings that may be one value, and on `NA`."""

import csv

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.scaffold.test_init import get_rejection, init, trained

ROW_COUNT = 120
RNG = np.random.default_rng(0)
AMOUNTS = RNG.integers(300, 9000, ROW_COUNT).tolist()
CLASS_IDS = RNG.integers(0, 3, ROW_COUNT)
NOISE = RNG.normal(size=ROW_COUNT).round(3)
SIGNAL = (4 * CLASS_IDS + RNG.normal(size=ROW_COUNT)).round(3)


def write_table(directory, delimiter=",", **columns):
    with (directory / "t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return directory / "t.csv"


def swap_marks(text):
    return text.translate(str.maketrans(".,", ",."))


@pytest.mark.parametrize(
    ("format_amount", "thousands", "unit"),
    [
        ("${:,}".format, "comma", "$"),
        ("{:,}".format, "comma", None),
        ("{} kg".format, None, "kg"),
        ("{}%".format, None, "%"),
        (lambda amount: swap_marks(f"{amount:,.1f} €"), "point", "€"),
        (lambda amount: f"{amount:,}".replace(",", "\xa0"), "space", None),
        (lambda amount: f"CHF {amount:,}".replace(",", "'"), "apostrophe", "CHF"),
        (lambda amount: f"{amount / 1000}k" if amount > 999 else amount, None, "1"),
        (lambda amount: f"{amount / 1000} kg" if amount % 4 == 0 else f"{amount} g", None, "g"),
    ],
)
def test_formatted_numbers_are_features_and_labels(tmp_path, format_amount, thousands, unit):
    cells = list(map(format_amount, AMOUNTS))
    report, sections = init(tmp_path, write_table(tmp_path, a=cells[::-1], b=NOISE, y=cells))
    assert report["decided"]["numbers"] == "a, b"
    assert f"from {min(AMOUNTS)} to {max(AMOUNTS)}" in report["decided"]["task"]
    for key, value in (("thousands", thousands), ("units", unit)):
        assert sections["train_set"].get(key) == (value and f"y:{value}, a:{value}")


def test_a_point_that_may_separate_thousands_needs_a_key(tmp_path):
    cells = [swap_marks(f"{amount:,}") for amount in AMOUNTS]
    path = write_table(tmp_path, ";", a=cells, b=[f"{amount} kg" for amount in CLASS_IDS], y=cells)
    assert "--set train_set.thousands=point" in get_rejection(tmp_path, path.read_text())
    assert "from 1.0" in init(tmp_path, path, "--set", "train_set.decimal=point")[0]["decided"]["task"]
    report, _ = init(tmp_path, path, "--set", "train_set.thousands=point")
    assert f"to {max(AMOUNTS)}" in report["decided"]["task"]


def test_a_caller_may_pass_plain_numbers(tmp_path):
    cells = [swap_marks(f"{amount:,.1f} €") for amount in AMOUNTS]
    init(tmp_path, write_table(tmp_path, a=cells, b=NOISE, y=AMOUNTS))
    trained(tmp_path, "--epochs", 1)
    model = Model.load(tmp_path / "out/model.ini")
    outputs = [model.predict([{"a": cell, "b": 0}]) for cell in ("1.225 €", 1225, "1225.0", "1,225", 1.225)]
    assert [np.array_equal(output, outputs[0]) for output in outputs] == [True, True, True, False, False]
    assert np.array_equal(outputs[3], outputs[4])


def test_a_caller_may_pass_a_formatted_label(tmp_path):
    init(tmp_path, write_table(tmp_path, a=NOISE, y=[swap_marks(f"{amount:,.1f}") for amount in AMOUNTS]))
    trained(tmp_path, "--epochs", 1)
    losses = [
        Model.load(tmp_path / "out/model.ini").learn([{"a": 0, "y": y}]) for y in ("1.225", 1225, 1.225)
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_three_decimals_are_no_thousands(tmp_path, delimiter):
    path = write_table(tmp_path, delimiter, a=[f"{1 + amount / 1000:.3f}" for amount in AMOUNTS], y=CLASS_IDS)
    assert not init(tmp_path, path)[1]["train_set"].keys() & {"thousands", "decimal"}


def test_a_separator_after_the_first_rows_is_found(tmp_path):
    path = write_table(tmp_path, a=np.tile(NOISE, 6), y=[*np.tile(AMOUNTS, 6)[1:] // 10, "12,345"])
    assert "to 12345" in init(tmp_path, path)[0]["decided"]["task"]


def test_another_currency_is_an_error_and_codes_are_categories(tmp_path):
    cells = [f"{'$€'[index % 3 == 2]}{amount}" for index, amount in enumerate(AMOUNTS)]
    message = get_rejection(tmp_path, write_table(tmp_path, a=cells, y=CLASS_IDS).read_text())
    assert "row 4, column 'a'" in message and "not in the column's unit" in message
    seats = [f"{amount % 9}{'ABKM'[amount % 4]}" for amount in AMOUNTS]
    path = write_table(tmp_path, a=seats, b=np.array(["3B", "12B", "7B"])[CLASS_IDS], y=NOISE)
    assert init(tmp_path, path)[0]["decided"].keys() & {"numbers", "categories"} == {"categories"}


@pytest.mark.parametrize(
    "names",
    [
        ["1.1", "1.10", "1.2"],
        ["007", "012", "100"],
        ["A", "a", "b"],
        ["APAC", "EU", "NA"],
        ["Mild", "None", "Severe"],
        ["9007199254740992", "9007199254740993", "9007199254740994"],
    ],
)
def test_classes_that_the_data_tells_apart_keep_their_spelling(tmp_path, names):
    _, sections = init(tmp_path, write_table(tmp_path, a=SIGNAL, y=np.array(names)[CLASS_IDS]))
    assert sections["train_set"]["classes"] == ", ".join(names)
    result = trained(tmp_path, "--epochs", 1)
    assert (len(result["classes"]), result["skipped_rows"]) == (3, 0)


def test_spellings_that_the_data_does_not_tell_apart_are_one_value(tmp_path):
    names = np.array(["bad", "fair", "good"])[CLASS_IDS]
    cells = [name.title() if index % 4 == 0 else name for index, name in enumerate(names)]
    report, sections = init(tmp_path, write_table(tmp_path, a=SIGNAL, b=cells[::-1], y=cells))
    assert (sections["train_set"]["classes"], sections["train_set"]["categories"]) == (
        "bad, fair, good",
        "b:3",
    )
    assert "good = Good" in report["decided"]["one class"]


@pytest.mark.parametrize(
    "names", [["mW", "MW", "kW"], ["NA", "", "x"], ["1.1", "1.10", "1.2"], [f"{2**53 + n}" for n in range(3)]]
)
def test_categories_that_the_label_tells_apart_get_their_own_inputs(tmp_path, names):
    _, sections = init(tmp_path, write_table(tmp_path, a=np.array(names)[CLASS_IDS], b=NOISE, y=SIGNAL))
    assert sections["train_set"]["categories"] == "a:3"
    assert trained(tmp_path, "--epochs", 30)["mae"] < 1.3


def test_na_is_a_missing_label_unless_the_features_tell_it_apart(tmp_path):
    names = np.array(["cat", "dog", "NA"])[CLASS_IDS]
    report, sections = init(tmp_path, write_table(tmp_path, a=NOISE, y=names))
    assert sections["train_set"]["classes"] == "cat, dog"
    assert report["left_out"] == {f"{sum(CLASS_IDS == 2)} row(s)": "whose label is missing"}
    (directory := tmp_path / "ambiguous").mkdir()
    path = write_table(directory, a=SIGNAL, y=names)
    assert "exact_spelling=y" in get_rejection(directory, path.read_text())
    for option, classes in (("exact_spelling=y", "NA, cat, dog"), ("missing_values=NA", "cat, dog")):
        assert init(directory, path, "--set", f"train_set.{option}")[1]["train_set"]["classes"] == classes


def test_a_few_integers_with_a_unit_are_classes(tmp_path):
    path = write_table(tmp_path, a=SIGNAL, y=np.array(["10 mg", "20 mg", "40 mg"])[CLASS_IDS])
    assert init(tmp_path, path)[1]["train_set"]["classes"] == "10 mg, 20 mg, 40 mg"


def test_a_trailing_minus_is_a_sign(tmp_path):
    path = write_table(tmp_path, a=SIGNAL, y=[f"{abs(value)}{'-' * (value < 0)}" for value in NOISE.tolist()])
    assert f"from {NOISE.min()} to {NOISE.max()}" in init(tmp_path, path)[0]["decided"]["task"]
