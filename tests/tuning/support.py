"""Small projects to tune."""

import csv

import numpy as np

from tests.support import nntrainer, write_ini

MODEL = """\
[Model]
epochs = 4
batch_size = 32
loss = cross
save_best_path = model.safetensors
save_path = last.safetensors

[Optimizer]
type = adamw
learning_rate = 0.02
weight_decay = 0.1

[train_set]
type = csv
path = train.csv
normalize = true
valid_split = 0.2

[input]
type = input
input_shape = 1:1:4

[hidden]
type = fully_connected
unit = 16
activation = relu

[drop]
type = dropout
dropout_rate = 0.1

[output]
type = fully_connected
unit = 3
activation = softmax
"""

FORECAST = """\
[Model]
epochs = 4
batch_size = 32
loss = mse

[Optimizer]
learning_rate = 0.02

[train_set]
type = csv
path = series.csv
features = level
label = level
window = 4
horizon = 2
valid_split = 0.2

[input]
type = input
input_shape = 1:1:4

[output]
type = fully_connected
unit = 1
"""


def write_table(path, row_count, seed=0):
    inputs = np.random.default_rng(seed).normal(size=(row_count, 4))
    rows = (",".join([*(f"{value:.5f}" for value in row), "abc"[row[:3].argmax()]]) for row in inputs)
    path.write_text("\n".join(["w,x,y,z,label", *rows]))
    return path


def write_project(directory, text=MODEL):
    write_table(directory / "train.csv", 150)
    levels = np.sin(np.arange(300) / 3) + np.random.default_rng(0).normal(0, 0.3, 300)
    (directory / "series.csv").write_text("\n".join(["level", *map(str, levels)]))
    return write_ini(directory, text)


def run_tune(model, *options, output="tuned", threads=1, status=0):
    arguments = "tune", model, "-o", model.parent / output, "--threads", threads, "--json"
    return nntrainer(*arguments, *options, status=status)


def read_trials(directory):
    with open(directory / "trials.csv", newline="") as file:
        return list(csv.DictReader(file))


def read_result(directory):
    return [(directory / name).read_bytes() for name in ("model.ini", "model.safetensors", "trials.csv")]
