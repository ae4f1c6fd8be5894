"""Each member of an ensemble trains on its own loss, and inference averages the members."""

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from tests.support import needs_native

MEMBER_COUNT, RATE = 3, 0.5
MODEL = f"""
[Model]
batch_size = 5
[Optimizer]
type = sgd
learning_rate = {RATE}
[input]
type = input
input_shape = 1:1:4
[members]
type = member_scale
members = {MEMBER_COUNT}
[drop]
type = dropout
[mean]
type = member_mean
[both]
type = concat
input_layers = input, mean
axis = 3
[output]
type = fully_connected
unit = 2
[loss]
type = cross_softmax
"""
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
CLASS_IDS = np.array([0, 1, 1, 0, 1])


def load_model(tmp_path, overrides=None, text=MODEL, **options):
    (tmp_path / "model.ini").write_text(text)
    return Model.load(tmp_path / "model.ini", overrides, threads=1, **options).initialize()


def compute_member_logits(weights):
    """Return [samples, members, classes]."""
    scaled = X[:, None] * weights["members:scale"]
    features = np.concatenate([np.broadcast_to(X[:, None], scaled.shape), scaled], axis=2)
    return features @ weights["output:weight"] + weights["output:bias"]


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("engine", ["numpy", pytest.param("native", marks=needs_native)])
@pytest.mark.parametrize("class_weights", [(1, 1), (1, 3)])
def test_training_descends_the_mean_of_the_member_losses(tmp_path, engine, class_weights):
    model = load_model(tmp_path, {"loss.class_weights": "{}, {}".format(*class_weights)}, engine=engine)
    before = model.get_weights()
    result = model.train(X, CLASS_IDS, epochs=1)
    probabilities, labels = compute_softmax(compute_member_logits(before)), np.eye(2)[CLASS_IDS][:, None]
    factors = np.take(class_weights, CLASS_IDS)[:, None, None] / (len(X) * MEMBER_COUNT)
    assert result.train.loss == pytest.approx(-(factors * labels * np.log(probabilities)).sum(), rel=1e-5)
    derivative = (factors * (probabilities - labels)) @ before["output:weight"][4:].T
    expected = before["members:scale"] - RATE * (derivative * X[:, None]).sum(axis=0)
    np.testing.assert_allclose(model.get_weights()["members:scale"], expected, atol=1e-6)


def test_inference_and_evaluation_average_the_logits(tmp_path):
    model = load_model(tmp_path)
    expected = compute_softmax(compute_member_logits(model.get_weights()).mean(axis=1))
    np.testing.assert_allclose(model.infer(X).reshape(-1, 2), expected, atol=1e-6)
    expected_loss = -np.log(expected[np.arange(len(X)), CLASS_IDS]).mean()
    assert model.evaluate(X, CLASS_IDS).loss == pytest.approx(expected_loss, rel=1e-5)


def test_micro_batches_repeat_a_dropout_after_the_mean(tmp_path):
    text = MODEL.replace("[output]", "[late_drop]\ntype = dropout\ndropout_rate = 0.5\n[output]")
    whole, split = (load_model(tmp_path, keys, text) for keys in ({}, {"model.micro_batch": "2"}))
    for model in (whole, split):
        model.train(X, CLASS_IDS, epochs=2)
    for name, values in whole.get_weights().items():
        np.testing.assert_allclose(split.get_weights()[name], values, atol=1e-6)


def test_a_layer_that_joins_ensembles_of_different_sizes_reads_their_means(tmp_path):
    other = (
        "[others]\ntype = member_scale\nmembers = 2\ninput_layers = input\n[other_mean]\ntype = member_mean\n"
    )
    text = MODEL.replace("[both]", other + "[both]")
    model = load_model(tmp_path, {"both.input_layers": "other_mean, mean"}, text)
    expected = model.evaluate(X, CLASS_IDS).loss
    assert model.train(X, CLASS_IDS, epochs=1).train.loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "message"), [("1:2:4", "expected a height of 1 or 3"), ("2:1:4", "expected 1:H:W")]
)
def test_an_input_of_another_shape_is_rejected(tmp_path, shape, message):
    with pytest.raises(InputError, match=message):
        load_model(tmp_path, {"input.input_shape": shape})
