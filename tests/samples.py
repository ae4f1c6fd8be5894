"""A small model and data for it."""

import numpy as np

from tests.support import write_ini

MODEL = """\
[Model]
batch_size = 4
loss = cross
epochs = 2

[Optimizer]
type = adam
learning_rate = 0.01

[in]
type = input
input_shape = 1:1:6

[hidden]
type = fully_connected
unit = 8
activation = relu

[out]
type = fully_connected
unit = 3
activation = softmax
"""


def samples(count, seed=0):
    """Inputs whose first three values tell the class, and the classes."""
    inputs = np.random.default_rng(seed).normal(size=(count, 6)).astype(np.float32)
    return inputs, inputs[:, :3].argmax(axis=1)


def model_with_data(directory, **counts):
    """MODEL with a raw file for each of `train=`, `valid=`, `test=`."""
    text = MODEL
    for seed, (split_name, count) in enumerate(counts.items()):
        inputs, classes = samples(count, seed)
        np.hstack([inputs, np.eye(3)[classes]]).astype("<f4").tofile(directory / f"{split_name}.dat")
        text += f"\n[{split_name}_set]\ntype = file\npath = {split_name}.dat\n"
    return write_ini(directory, text)
