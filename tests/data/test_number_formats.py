"""Numbers with a currency, a unit, a percent sign or thousands separators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nntrainer_cli.data.number_format import NumberFormat
from nntrainer_cli.data.sources.formatted_numbers import parse_formatted_numbers
from nntrainer_cli.errors import InputError
from tests.data.support import load, signature
from tests.support import at_minimum, nntrainer

READABLE = [
    (NumberFormat(False, True, "$"), {"$100,000": 1e5, "-$5": -5, "$-5": -5, "($1,200.50)": -1200.5}),
    (NumberFormat(False, True, "$"), {"$(7)": -7, "USD 5": 5, "$5k": 5e3, "$1.5M": 1.5e6, "1200.5": 1200.5}),
    (NumberFormat(False, True, ""), {"(1,200)": -1200, "1,167": 1167, "12,34,567": 1234567, "\u22123": -3}),
    (NumberFormat(False, True, ""), {"1 234": 1234, "1\u202f234.5": 1234.5, "1'234": 1234, ".5": 0.5}),
    (NumberFormat(True, True, "€"), {"1.234,5 €": 1234.5, "1.225": 1225, "0,125": 0.125, "1225.5": 1225.5}),
    (NumberFormat(False, False, "kg"), {"50 kg": 50, "50KG": 50, "500 g": 0.5, " 50 ": 50}),
    (NumberFormat(False, False, "%"), {"12%": 12, "-0.5 %": -0.5, "(3%)": -3, "(3)%": -3}),
    (NumberFormat(False, False, "m²"), {"75 m2": 75, "75.25m²": 75.25}),
    (NumberFormat(False, False, "1"), {"5k": 5e3, "3M": 3e6, "800": 800}),
    (NumberFormat(True, True, ""), {"1.200,5-": -1200.5}),
    (NumberFormat(False, False, "K"), {"300 K": 300}),
    (NumberFormat(False, True, "Rs"), {"Rs. 1,00,000.25": 100000.25}),
]


@pytest.mark.parametrize(("number_format", "expected"), READABLE)
def test_a_column_and_a_single_cell_give_the_same_number(number_format, expected):
    assert list(map(number_format.parse, expected)) == list(expected.values())
    assert parse_formatted_numbers(list(expected), number_format).tolist() == list(expected.values())


@pytest.mark.parametrize(
    "cell",
    ["1,5", "0,125", "12,34", "1,234 567", "5 m3", "5k", "$5", "(5", "-(5)", "5 m2 6", "<5", "3-5", ""],
)
def test_a_malformed_number_or_another_unit_is_not_read(cell):
    number_format = NumberFormat(False, True, "m2")
    assert number_format.parse(cell) is None
    assert np.isnan(parse_formatted_numbers(["1 m2", cell], number_format)[1])


def test_an_accounting_dash_is_zero():
    assert NumberFormat(False, True, "$").parse(" $ -  ") == 0


def test_drawn_amounts_have_the_bits_of_float():
    rng = np.random.default_rng(0)
    values = rng.normal(size=5000) * 10.0 ** rng.integers(-2, 10, 5000)
    cells = [
        f"{value:,.{digits}f} kg" for value, digits in zip(values, rng.integers(0, 5, 5000), strict=True)
    ]
    expected = [float(cell[:-3].replace(",", "")) for cell in cells]
    assert_array_equal(parse_formatted_numbers(cells, NumberFormat(False, True, "kg")), expected)


def load_table(directory, text, **keys):
    (directory / "t.csv").write_text(text)
    x, y = load(directory, signature("2", "1", False), type="csv", path="t.csv", label="y", **keys)
    return np.column_stack([x.reshape(len(x), -1), y.ravel()]).tolist()


def test_each_column_has_its_own_format(tmp_path):
    text = "a;b;y\n1.225;1.225;2 kg\n0.5;NA;500 g\n0.5;1e1;1\n0.5;-999;1\n"
    keys = {"thousands": "B:point", "units": "y:kg", "fill_missing": "true", "missing_values": "-999"}
    expected = [[1.225, 1225, 2], [0.5, 617.5, 0.5], [0.5, 10, 1], [0.5, 617.5, 1]]
    assert_array_equal(load_table(tmp_path, text, **keys), np.float32(expected))


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        ("$5", {}, r"row 3, column 'b'.*set 'units = b:\$'"),
        ("1,234.5", {}, "set 'thousands = b:comma'"),
        ("1,234", {}, "'decimal = comma'.*'thousands = b:comma'"),
        ("€5", {"units": "b:$"}, r"row 3, column 'b': '€5' is not a number in the column's unit, \$"),
        ("5", {"units": "c:$"}, "no column 'c'"),
    ],
)
def test_an_error_names_the_row_and_the_key(tmp_path, cell, keys, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, f"a;b;y\n1;2;3\n1;{cell};3\n", **keys)


@pytest.mark.slow
def test_formatted_numbers_fit_the_stated_memory(tmp_path):
    amounts = np.random.default_rng(0).lognormal(8, 3, 100_000).tolist()
    rows = (f'"${amount:,.2f}",{amount:.1f} kg,{index % 2}\n' for index, amount in enumerate(amounts))
    (tmp_path / "t.csv").write_text("a,b,y\n" + "".join(rows))
    nntrainer("init", tmp_path / "t.csv", "-o", tmp_path / "out")
    at_minimum("train", tmp_path / "out/model.ini", "--steps", 2, "--threads", 1)
