import numpy as np
from numpy.testing import assert_array_equal

from nntrainer_cli.data.sources.float32 import widen_decimals


def test_result_equals_that_of_the_shortest_text():
    random = np.random.default_rng(0)
    values = np.concatenate(
        [
            random.normal(size=20_000) * 10.0 ** random.integers(-20, 12, 20_000),
            random.normal(size=2000).round(3),
            2.0 ** np.arange(-149, 128),
            10.0 ** np.arange(-20, 20),
            [0, np.nan, np.inf, -np.inf],
        ]
    ).astype(np.float32)
    assert_array_equal(widen_decimals(values.astype(np.float64)), [float(str(value)) for value in values])
