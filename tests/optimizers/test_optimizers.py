"""Updates and rates against their formulas, worked out here in float64."""

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.graph.weight import Weight, default_fans
from tests.support import compiled, write_ini

LINEAR = """
[Model]
batch_size = 5
loss = mse
[Optimizer]
learning_rate = 0.05
[fc]
type = fully_connected
input_shape = 4
unit = 3
"""


def adam(w, g, state, t, epsilon=1e-7, torch=False, decoupled=0.0):
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    if torch:
        return w - 0.05 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + epsilon)
    return w * (1 - 0.05 * decoupled) - 0.05 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (
        np.sqrt(v) + epsilon
    )


def momentum(w, g, state, t):
    state["velocity"] = 0.8 * state.get("velocity", 0) + g
    return w - 0.05 * state["velocity"]


RULES = {
    "sgd": ({"type": "sgd"}, lambda w, g, state, t: w - 0.05 * g),
    "momentum": ({"type": "sgd", "momentum": 0.8}, momentum),
    "adam": ({"epsilon": 0.01}, lambda *a: adam(*a, epsilon=0.01)),
    "torch": ({"epsilon": 0.01, "torch_ref": True}, lambda *a: adam(*a, epsilon=0.01, torch=True)),
    "adamw": ({"type": "adamw", "weight_decay": 0.3}, lambda *a: adam(*a, epsilon=1e-8, decoupled=0.3)),
}


@pytest.mark.filterwarnings("ignore:.*adamw skips")
@pytest.mark.parametrize("clip", [0, 0.2])
@pytest.mark.parametrize("rule", RULES)
def test_four_updates_with_regulariser_decay_and_clipping(tmp_path, engine, rule, clip):
    keys, update = RULES[rule]
    overrides = {f"optimizer.{key}": value for key, value in keys.items()} | {"model.clip_grad_by_norm": clip}
    overrides |= {"fc.weight_regularizer": "l2norm", "fc.weight_regularizer_constant": 0.2}
    overrides |= {"fc.weight_decay": 0.1, "fc.bias_decay": 0.4}
    model = Model.load(write_ini(tmp_path, LINEAR), overrides, engine=engine)
    x, y = np.random.default_rng(0).normal(size=(5, 4)), np.random.default_rng(1).normal(size=(5, 3))
    w, b = (values.astype(np.float64) for values in model.get_weights().values())
    decays, states, losses = (0, 0) if rule == "adamw" else (0.1, 0.4), ({}, {}), []
    for t in range(1, 5):
        error = x @ w + b - y
        losses.append(np.mean(error**2) + 0.1 * np.sum(w**2))
        dw, db = x.T @ error * 2 / error.size, error.sum(axis=0) * 2 / error.size
        factor = min(1, clip / (np.sqrt(np.sum(dw**2) + np.sum(db**2)) + 1e-6)) if clip else 1
        w = update(w, factor * dw + (0.2 + decays[0]) * w, states[0], t)
        b = update(b, factor * db + decays[1] * b, states[1], t)
    result = model.train(x, y, epochs=4)
    np.testing.assert_allclose([record.train.loss for record in result.history], losses, rtol=1e-5)
    for got, want in zip(model.get_weights().values(), (w, b), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


FALLING = "max_learning_rate = 1\nmin_learning_rate = 0.2\ndecay_steps = 4"


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ("type = constant\nlearning_rate = 4e-7", [4e-7] * 6),
        (
            "type = exponential\nlearning_rate = 1\ndecay_rate = 0.25\ndecay_steps = 2",
            [0.5**i for i in range(6)],
        ),
        ("type = step\nlearning_rate = 3, 2, 1\niteration = 1, 3", [3, 3, 2, 2, 1, 1]),
        (f"type = cosine\n{FALLING}", [1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5, 1]),
        (f"type = linear\n{FALLING}", [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("type = constant\nlearning_rate = 1\nwarmup_steps = 4", [0.25, 0.5, 0.75, 1, 1]),
    ],
)
def test_rate_schedules(section, expected):
    rate = compiled(
        LINEAR.replace("learning_rate = 0.05", f"[LearningRateScheduler]\n{section}")
    ).rate_schedule
    assert [rate(iteration) for iteration in range(len(expected))] == pytest.approx(expected, rel=1e-12)


def test_the_optimizers_own_decay_keys_select_the_exponential_schedule():
    rate = compiled(
        LINEAR, overrides={"optimizer.decay_rate": "0.5", "optimizer.decay_steps": "10"}
    ).rate_schedule
    assert rate(20) == pytest.approx(0.0125)


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("lecun_normal", 1 / 100),
        ("lecun_uniform", 1 / 300),
        ("xavier_normal", 2 / 600),
        ("xavier_uniform", 2 / 600),
        ("he_normal", 2 / 100),
        ("he_uniform", 2 / 100),
    ],
)
def test_initializers(name, variance):
    weight = Weight("fc:weight", (100, 500), name, default_fans((100, 500)), trainable=True, learnable=True)
    values = weight.initial_values(0, 0, weight.size)
    assert values.var() == pytest.approx(variance, rel=0.03)
    assert abs(values.mean()) < 0.02 * variance**0.5
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    assert (np.abs(values).max() > 3 * variance**0.5) == name.endswith("normal")
    np.testing.assert_array_equal(weight.initial_values(0, 777, 50), values[777:827])
    assert not np.array_equal(weight.initial_values(1, 0, 50), values[:50])


def test_fans():
    assert [default_fans(shape) for shape in [(7,), (3, 7), (8, 3, 5, 5)]] == [(7, 7), (3, 7), (75, 200)]
