"""For `benchmarks.commands`: prints the model's own time for a sample, and the latency of `Model.predict` on one.

python -m benchmarks.command_probe MODEL.ini DATA
"""

import csv
import json
import sys
import timeit
from contextlib import suppress
from pathlib import Path

import numpy as np

from nntrainer_cli import Model


def time_call(function) -> float:
    timer = timeit.Timer(function)
    count, _ = timer.autorange()
    return min(timer.repeat(3, count)) / count


def read_sample(path: Path) -> object:
    """Return the first sample as a caller would hold it: a row's dict, an array or a file name."""
    if path.is_dir():
        return min(path.glob("*/*"))
    if path.suffix == ".npz":
        return np.load(path)["x"][0]
    if path.suffix != ".csv":
        return None
    with path.open(newline="") as file:
        cells = next(csv.DictReader(file))
    for name, cell in cells.items():
        with suppress(ValueError):
            cells[name] = float(cell)
    return cells


def main(model_path: str, data_path: str) -> None:
    model, sample = Model.load(model_path), read_sample(Path(data_path))
    result = {}
    if sample is not None and model.preprocessing.get("window", 1) == 1:
        result["predict_seconds"] = time_call(lambda: model.predict(sample))
    batch = [np.ones((model.batch_size, *dims), np.float32) for dims in model.input_shapes.values()]
    inputs = batch[0] if len(batch) == 1 else batch
    result["sample_seconds"] = time_call(lambda: model.infer(inputs)) / model.batch_size
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
