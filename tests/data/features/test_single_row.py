import math
from typing import get_args

import numpy as np
import pytest

from nntrainer_cli.data.features.column_transforms import (
    ColumnTransform,
    Cyclic,
    EncodeColumns,
    Identity,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
)
from nntrainer_cli.data.features.single_row import SingleRowEncoder

TRANSFORMS = (
    *(Identity(0), PiecewiseLinear(0, 5, (-2.0, -0.1, 0.3, 7.0)), OneHot(1, 4)),
    *(Identity(2), Cyclic(2, 365.2425), Cyclic(2, 7.0), MissingIndicator(0)),
)


def test_every_column_transform_is_covered():
    assert set(map(type, TRANSFORMS)) == set(get_args(ColumnTransform.__value__))


@pytest.mark.parametrize("is_standardized", [False, True])
def test_a_row_has_the_bits_that_it_has_in_a_batch(is_standardized):
    random = np.random.default_rng(0)
    rows = np.column_stack(
        [random.normal(0, 3, 500), random.integers(-1, 6, 500), random.normal(0, 2e4, 500)]
    )
    rows[random.random(rows.shape) < 0.1] = np.nan
    encoding = EncodeColumns(("number", "category", "date"), TRANSFORMS, 1, (0.25, 1.0, 19000.5))
    mean, std = np.zeros(encoding.width), np.ones(encoding.width)
    mean[[0, 10]], std[[0, 10]] = (0.1, 19000.0), (3.1, 400.0)
    statistics = (mean.tolist(), std.tolist()) if is_standardized else ((), ())
    actual = np.array(list(map(SingleRowEncoder(encoding, *statistics).encode, rows.tolist())))
    assert actual.tobytes() == encoding.fuse_standardizing(*statistics)(rows).tobytes()


def test_a_value_that_is_not_finite_is_left_to_the_batch_encoder():
    encoder = SingleRowEncoder(EncodeColumns(("a", "b", "c"), TRANSFORMS), (), ())
    assert encoder.encode([math.nan, 0, 0]) is None and encoder.encode([0, 0, math.inf]) is None
