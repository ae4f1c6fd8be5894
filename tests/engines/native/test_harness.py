"""The comparison that all tests of kernels rest on."""

import numpy as np
import pytest

from tests.engines.native.harness import assert_close

WANTED = np.array([1e6, 0.5, -0.25, 0, 1, np.inf, np.nan], np.float32)


def test_rounding_passes():
    assert_close([WANTED * np.float32(1 + 1e-6) + np.float32(1e-6)], [WANTED])


@pytest.mark.parametrize(("position", "value"), [(0, 1.0001e6), (1, 0.501), (3, 1e-3), (5, 1e38), (6, 0)])
def test_a_large_value_hides_no_error(position, value):
    got = WANTED.copy()
    got[position] = value
    with pytest.raises(AssertionError):
        assert_close([got], [WANTED])
