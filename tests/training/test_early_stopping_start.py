"""`early_stopping_start` keeps early epochs from being the best, and from stopping the run."""

import json

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.training.log import Log

MODEL = """
[Model]
batch_size = 4
epochs = 10
loss = mse
early_stopping_patience = 2
save_best_path = best.safetensors
save_path = last.safetensors
[Optimizer]
type = sgd
learning_rate = 0.05
[output]
type = fully_connected
input_shape = 1:1:1
unit = 1
weight_initializer = zeros
"""


@pytest.mark.parametrize(("start", "best_epoch", "last_epoch"), [(0, 1, 3), (4, 4, 6), (20, 10, 10)])
def test_the_best_epoch_is_selected_from_the_start_on(tmp_path, start, best_epoch, last_epoch):
    """Validation has the opposite labels, so each epoch is worse than the one before."""
    (path := tmp_path / "model.ini").write_text(MODEL)
    x = np.ones((4, 1), np.float32)
    model = Model.load(path, {"model.early_stopping_start": str(start)}, threads=1)
    result = model.train(x, x, valid=(x, -x))
    assert (result.best_epoch, len(result.history)) == (best_epoch, last_epoch)
    assert Model.load(path, threads=1).evaluate(x, -x).loss == pytest.approx(result.best_valid.loss)
    log = tmp_path / "log.jsonl"
    Log(log, {"early_stopping_start": start}).catch_up(result.history)
    assert json.loads(log.read_text().splitlines()[-1])["best_epoch"] == best_epoch
