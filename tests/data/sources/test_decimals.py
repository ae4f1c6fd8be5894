"""`parse_decimals` against `float`."""

import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.data.sources.decimals import parse_decimals
from nntrainer_cli.data.sources.delimited import split_rows


def parse_cells(cells, decimal_mark="."):
    text = "".join(f"{cell}\n" for cell in cells)
    return parse_decimals(split_rows(text.encode(), ";", len(cells)).cells, decimal_mark)


def assert_same_bits(cells, values):
    is_parsed = ~np.isnan(values)
    expected = np.array([float(cell) for cell, parsed in zip(cells, is_parsed, strict=True) if parsed])
    assert values[is_parsed].tobytes() == expected.tobytes()


@settings(max_examples=500, deadline=None)
@given(st.lists(st.text("00123456789.-", max_size=28) | st.text("019.-+e/:é", max_size=5), min_size=1))
def test_a_cell_is_exact_or_left_alone(cells):
    values = parse_cells(cells)
    assert_same_bits(cells, values)
    for cell, value in zip(cells, values, strict=True):
        if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", cell) and len(cell) <= 15:
            assert not np.isnan(value)


def test_shortest_representations_give_their_floats_back():
    random = np.random.default_rng(0)
    cells = list(map(repr, (random.normal(size=100_000) * 10.0 ** random.integers(0, 9, 100_000)).tolist()))
    values = parse_cells(cells)
    assert_same_bits(cells, values)
    assert np.isnan(values).mean() < 0.01 or np.dtype(np.longdouble).itemsize == 8


def test_a_value_next_to_a_tie_is_not_rounded_twice():
    lows = np.random.default_rng(0).uniform(1, 9, 20_000).tolist()
    cells = [f"{Decimal(low) + Decimal(np.spacing(low)) / 2:.18f}" for low in lows]
    assert_same_bits(cells, parse_cells(cells))


@settings(max_examples=300, deadline=None)
@given(st.lists(st.from_regex(r"-?[0-9.]{0,21}[eE][-+,][0-4/:][0-9:]", fullmatch=True), min_size=1))
def test_a_cell_with_an_exponent_is_exact_and_within_float32(cells):
    values = parse_cells(cells)
    assert_same_bits(cells, values)
    assert not (np.abs(values) > np.finfo(np.float32).max).any()


@pytest.mark.parametrize("number_format", [".18e", ".6E", ".0e"])
def test_exponents_of_printf_are_parsed(number_format):
    random = np.random.default_rng(0)
    numbers = random.normal(size=20_000) * 10.0 ** random.integers(0, 19, 20_000)
    cells = [format(number, number_format) for number in numbers.tolist()]
    values = parse_cells(cells)
    assert_same_bits(cells, values)
    assert np.isnan(values).mean() < 0.01 or np.dtype(np.longdouble).itemsize == 8


def test_a_decimal_comma_excludes_the_point():
    np.testing.assert_array_equal(parse_cells(["-1,5", "1.5", "7"], ","), [-1.5, np.nan, 7])
