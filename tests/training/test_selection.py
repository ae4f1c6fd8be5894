"""Which epoch's weights are kept as the best, and how the learning rate follows the length of a run."""

import numpy as np
import pytest

from tests.support import nntrainer, write_ini
from tests.training.runs import settings, weights_in, write_run

LINEAR = settings(
    LearningRateScheduler__type="linear",
    LearningRateScheduler__max_learning_rate=0.02,
    LearningRateScheduler__min_learning_rate=0.001,
)
IMBALANCED = """
    [Model]
    epochs = 12
    batch_size = 32
    loss = cross
    class_weights = balanced
    save_path = last.safetensors
    save_best_path = best.safetensors
    [Optimizer]
    learning_rate = 0.01
    [train_set]
    type = numpy
    path = train.npz
    [valid_set]
    type = numpy
    path = valid.npz
    [hidden]
    type = fully_connected
    input_shape = 1:1:30
    unit = 64
    activation = relu
    [classes]
    type = fully_connected
"""


def train_weights(model, *options, name="weights.safetensors"):
    nntrainer("train", model, "--save", path := model.with_name(name), *options)
    return np.concatenate(list(weights_in(path).values()))


@pytest.mark.parametrize(
    ("options", "update_count"),
    [([], 18), (["--epochs", 5], 30), (["--batch-size", 16], 9), (settings(train_set__drop_last=True), 15)],
)
def test_a_schedule_without_decay_steps_spans_the_run(tmp_path, options, update_count):
    model = write_run(tmp_path)
    expected = train_weights(
        model, *LINEAR, *options, *settings(LearningRateScheduler__decay_steps=update_count)
    )
    np.testing.assert_array_equal(train_weights(model, *LINEAR, *options), expected)
    train_weights(model, *LINEAR, *options, "--steps", 4, name="resumed.safetensors")
    resumed = train_weights(model, *LINEAR, *options, "--resume", name="resumed.safetensors")
    np.testing.assert_array_equal(resumed, expected)


def test_decay_steps_far_shorter_than_the_run_is_reported(tmp_path):
    outcome = nntrainer(
        "train", write_run(tmp_path), *LINEAR, *settings(LearningRateScheduler__decay_steps=6)
    )
    assert "the last 12 of 18 updates use min_learning_rate" in outcome.err


@pytest.mark.parametrize("head", ["unit = 2\n    activation = softmax", "unit = 1\n    activation = sigmoid"])
def test_class_weights_select_the_best_epoch(tmp_path, head, engine):
    random = np.random.default_rng(0)
    for split in ("train", "valid"):
        labels = (np.arange(600) % 10 == 0).astype(int)
        inputs = random.normal(size=(600, 30)) + 0.5 * labels[:, None] * (np.arange(30) < 4)
        np.savez(tmp_path / f"{split}.npz", x=inputs.astype(np.float32), y=labels)
    model, mean_recalls = write_ini(tmp_path, f"{IMBALANCED}    {head}\n"), []
    for epoch in range(1, 13):
        result = nntrainer("train", model, "--resume", "--epochs", epoch, "--json", "--engine", engine).json
        metrics = nntrainer("eval", model, "--weights", tmp_path / "last.safetensors", "--json").json
        matrix = np.array(metrics["confusion_matrix"])
        mean_recalls.append(np.mean(matrix.diagonal() / matrix.sum(axis=1)))
    assert result["best_epoch"] == np.argmax(mean_recalls) + 1
    assert result["best_valid"]["accuracy"] < max(record["valid"]["accuracy"] for record in result["history"])
    assert nntrainer("eval", model, "--json").json["accuracy"] == result["best_valid"]["accuracy"]
