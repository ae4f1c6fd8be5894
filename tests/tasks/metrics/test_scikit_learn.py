"""The metrics of `eval` and their baselines equal scikit-learn's."""

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.oracles import call_peer
from tests.support import write_ini

pytestmark = pytest.mark.peers


def evaluate_identity(directory, loss, inputs, labels):
    """Return the result and the predictions of a model that is only a `loss` layer."""
    text = f"""
        [Model]
        batch_size = 500
        [output]
        type = {loss}
        input_shape = {inputs.shape[1]}
    """
    model = Model.load(write_ini(directory, text))
    return model.evaluate(inputs, labels), model.infer(inputs).reshape(inputs.shape).astype(np.float64)


def create_logits(is_positive, kind):
    logits = np.random.default_rng(1).normal(size=is_positive.shape) + 1.5 * is_positive
    return np.float32({"distinct": logits, "tied": logits.round(), "saturated": 60 * logits}[kind])


def assert_scores_equal(result, expected, baseline):
    assert {name: result.values[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert result.baseline == pytest.approx(baseline, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("kind", ["distinct", "tied", "saturated"])
@pytest.mark.parametrize(("width", "row_count"), [(1, 900), (2, 100_000), (7, 900), (300, 2000)])
def test_classes(tmp_path, width, row_count, kind):
    """The large cases are sorted on disk. Of several classes, the last never occurs."""
    labels = (np.random.default_rng(0).random(row_count) ** 3 * max(2, width - 1)).astype(int)
    logits = create_logits(labels[:, None] == (np.arange(width) if width > 1 else 1), kind)
    result, outputs = evaluate_identity(
        tmp_path, "cross_softmax" if width > 1 else "cross_sigmoid", logits, labels
    )
    probabilities = outputs if width > 1 else np.hstack([1 - outputs, outputs])
    predictions = outputs.argmax(axis=1) if width > 1 else np.int64(outputs[:, 0] >= 0.5)
    assert_scores_equal(result, *call_peer("metrics:score_classes", labels, probabilities, predictions))


@pytest.mark.parametrize("kind", ["distinct", "tied", "saturated"])
def test_several_labels(tmp_path, kind):
    labels = np.float32(np.random.default_rng(0).random((20_000, 3)) < [0.05, 0.4, 0.8])
    result, outputs = evaluate_identity(tmp_path, "cross_sigmoid", create_logits(labels, kind), labels)
    assert_scores_equal(result, *call_peer("metrics:score_labels", np.int64(labels), outputs))


@pytest.mark.parametrize("scales", [[1], [1, 300, 0.5], [2, 0]])
def test_values(tmp_path, scales):
    """The labels' mean is far larger than their spread, and a scale of 0 makes a label constant."""
    random = np.random.default_rng(0)
    labels = np.float32(1e6 + random.exponential(size=(9000, len(scales))) * scales)
    result, outputs = evaluate_identity(
        tmp_path, "mse", np.float32(labels + random.normal(size=labels.shape)), labels
    )
    assert_scores_equal(result, *call_peer("metrics:score_values", np.float64(labels), outputs))
