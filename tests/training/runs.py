"""A small run with everything that a checkpoint or a split batch must get right."""

import numpy as np

from nntrainer_cli.formats.safetensors import open_safetensors
from tests.support import write_ini

#: 42 samples in batches of 8: six updates an epoch, the last of two samples.
MODEL = """
    [Model]
    epochs = 3
    batch_size = 8
    loss = cross
    [Optimizer]
    type = adam
    learning_rate = 0.02
    [train_set]
    type = numpy
    path = train.npz
    [valid_set]
    type = numpy
    path = valid.npz
    [image]
    type = input
    input_shape = 2:5:5
    [conv]
    type = conv2d
    filters = 4
    kernel_size = 3,3
    disable_bias = true
    [norm]
    type = batch_normalization
    momentum = 0.5
    activation = relu
    flatten = true
    [drop]
    type = dropout
    dropout_rate = 0.25
    [classes]
    type = fully_connected
    unit = 3
    activation = softmax
"""
UNCOUPLED = MODEL.replace("type = batch_normalization\n    momentum = 0.5", "type = activation").replace(
    "activation = relu\n    flatten = true", "activation = relu\n    [flat]\n    type = flatten"
)
SAVES = MODEL.replace("[Model]", "[Model]\n    save_path = out/last.bin\n    save_best_path = out/best.bin")


def write_set(path, samples, first=0):
    """Small whole numbers, so that the bytes are the same on any machine."""
    numbers = np.arange(first, first + samples)
    labels = numbers * 7 % 5 % 3
    inputs = (
        (numbers[:, None] + 3) * (np.arange(50) + 5) ** 2 % 23
        - 11
        + 6 * (np.arange(50) % 3 == labels[:, None])
    )
    np.savez(path, x=(inputs / 8).astype(np.float32).reshape(-1, 2, 5, 5), y=labels)


def write_run(directory, text=MODEL):
    directory.mkdir(exist_ok=True)
    write_set(directory / "train.npz", 42)
    write_set(directory / "valid.npz", 11, first=100)
    return write_ini(directory, text)


def settings(**keys):
    """`--set` options for [Model] or, with a double underscore, for another section."""
    targets = {
        key.replace("__", ".") if "__" in key else f"model.{key}": value for key, value in keys.items()
    }
    return [f"--set={target}={value}" for target, value in targets.items()]


def files_in(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def weights_in(path):
    file = open_safetensors(path)[0]
    return {name: file.read(name, 0, int(np.prod(stored.shape))) for name, stored in file.tensors.items()}


def assert_close(path, reference):
    found, expected = weights_in(path), weights_in(reference)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-5, err_msg=name)
