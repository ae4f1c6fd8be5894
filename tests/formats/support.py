"""Small models, and their weights as bytes put together without the product's writers."""

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.support import write_ini

STORAGES = pytest.mark.parametrize("storage", ["FP16", "QINT8", "Q4_0"])
HEAD = """\
[Model]
batch_size = 4
loss = mse
[Optimizer]
type = adam
learning_rate = 0.01
[in]
type = input
input_shape = 1:1:3
"""
#: Weights of 3x5 + 5, 4 x 5 and 5x2 + 2 values.
DENSE = (
    HEAD
    + """\
[hidden]
type = fully_connected
unit = 5
[norm]
type = batch_normalization
[out]
type = fully_connected
unit = 2
"""
)


def model_of(directory, text=DENSE, training=None, **keys):
    """`keys` are of [Model], or `section__key`."""
    overrides = {(key if "__" in key else f"model__{key}").replace("__", "."): v for key, v in keys.items()}
    return Model.load(write_ini(directory, text), overrides).compile(training)


def randomised(model, seed=0):
    """Positive values, so that they can be variances too."""
    random = np.random.default_rng(seed)
    return model.set_weights(
        {name: random.uniform(0.1, 1, w.shape) for name, w in model.get_weights().items()}
    )


def data_for(model, count=8):
    random = np.random.default_rng(1)
    shapes = (*model.input_shapes.values(), *model.label_shapes.values())
    return [random.normal(size=(count, *shape)).astype(np.float32) for shape in shapes]


def joined(weights, names=None, dtype="<f4"):
    return b"".join(weights[name].astype(dtype).tobytes() for name in names or weights)


def assert_same(weights, expected):
    assert weights.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(weights[name], values, name)
