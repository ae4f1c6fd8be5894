"""The edges of a column's bins."""

import numpy as np
import pytest

from nntrainer_cli.data.features.column import BinnedFeature

MOSTLY_ZERO = [0] * 900 + list(range(1, 101))


@pytest.mark.parametrize(
    ("values", "is_balanced", "expected"),
    [
        (MOSTLY_ZERO, False, (0, 100)),
        (MOSTLY_ZERO, True, (0, 1, 34, 67, 100)),
        ([1] * 500 + [2, 3, 4, 5, np.nan], True, (1, 2, 3, 4, 5)),
        (range(101), True, (0, 25, 50, 75, 100)),
        ([np.nan], True, ()),
    ],
)
def test_a_frequent_value_takes_one_balanced_bin(values, is_balanced, expected):
    feature = BinnedFeature("amount", 4, None, is_balanced)
    feature.fit(np.array(values, np.float64))
    assert feature.edges == expected
