"""Arrays are formatted with the text that `str` gives."""

import numpy as np
import pytest

from nntrainer_cli.formats.float_text import format_floats, format_rows


def create_boundary_values():
    """Return round decimals and powers of two, each with its neighbours."""
    decimals = [digit * 10.0**exponent for digit in range(1, 10) for exponent in range(-45, 38)]
    bits = np.array([*decimals, *(2.0**exponent for exponent in range(-149, 128))], np.float32).view(np.int32)
    return (bits[:, None] + np.arange(-2, 3, dtype=np.int32)).ravel().view(np.float32)


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32),
        np.random.default_rng(1).random(20_000, np.float32),
        np.arange(-4000, 4000, dtype=np.float32) / 8,
        np.arange(2**21, 2**21 + 1000, 0.25, dtype=np.float32),
        np.resize(np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 3.4028235e38]), 600),
        create_boundary_values(),
    ],
    ids=["any bits", "probabilities", "short", "ties", "special", "boundaries"],
)
def test_each_value_is_formatted_as_by_str(values):
    assert format_floats(values) == list(map(str, values))


@pytest.mark.parametrize("separator", [",", ", "])
def test_the_values_of_a_row_are_joined(separator):
    values = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)[:, 1:4]
    assert format_rows(values, separator) == [separator.join(map(str, row)) for row in values]
