"""Recurrent operators, `ConvTranspose` and `Resize`, held to ONNX Runtime."""

import numpy as np
import pytest

from tests.interchange.onnx.test_onnx_import import get_rejection, imported
from tests.interchange.support import Graph, assert_same, infer, runtime_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, FEATURES, UNIT = 4, 3, 2


def agrees(g, outputs, directory):
    path = g.save(directory / "m.onnx", *outputs)
    shapes = ([dim.dim_value or 3 for dim in info.type.tensor_type.shape.dim] for info in g.inputs)
    inputs = [g.random(*shape, low=-2, high=2) for shape in shapes]
    assert_same(infer(*imported(path, "--no-verify"), *inputs), runtime_of(path)(*inputs), 1e-5)


def recurrence(g, operator, more=(), outputs=2, has_bias=True, **attributes):
    """Its outputs, with the batch first again."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * UNIT
    weights = g.random(count, rows, FEATURES), g.random(count, rows, UNIT)
    x, bias = g.Transpose("x0", perm=[1, 0, 2]), g.random(count, 2 * rows) if has_bias else ""
    y, *states = getattr(g, operator)(
        x, *weights, bias, *more, hidden_size=UNIT, outputs=outputs, **attributes
    )
    return [g.Transpose(y, perm=[2, 0, 1, 3]), *(g.Transpose(each, perm=[1, 0, 2]) for each in states)]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("operator", GATES)
def test_recurrent_operators(operator, direction, tmp_path):
    g = Graph((STEPS, FEATURES))
    agrees(g, recurrence(g, operator, direction=direction), tmp_path)


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("LSTM", {"activations": ["Tanh", "Relu", "Relu"]}),
        ("LSTM", {"outputs": 3, "direction": "bidirectional"}),
    ],
)
def test_their_attributes(operator, options, tmp_path):
    g = Graph((STEPS, FEATURES))
    agrees(g, recurrence(g, operator, **options), tmp_path)


@pytest.mark.parametrize("operator", GATES)
def test_a_state_that_is_an_input(operator, tmp_path):
    g = Graph((STEPS, FEATURES), (1, UNIT))
    state = g.Transpose("x1", perm=[1, 0, 2])
    agrees(g, recurrence(g, operator, ("", state, *[g.Neg(state)] * (operator == "LSTM"))), tmp_path)


def test_a_sum_is_not_taken_for_the_bias_that_it_lacks(tmp_path):
    g = Graph((STEPS, FEATURES))
    agrees(g, [g.Add(recurrence(g, "RNN", has_bias=False)[0], g.random(UNIT))], tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 1.0}, "the attribute clip"),
        ({"input_forget": 1}, "the attribute input_forget"),
        ({"more": ("", "", "", np.ones((1, 3 * UNIT)))}, "peepholes"),
        ({"more": ([4, 2],)}, "sequences of different lengths"),
    ],
)
def test_what_no_recurrent_layer_does(options, message, tmp_path):
    g = Graph((STEPS, FEATURES), batch=2)
    assert message in get_rejection(g.save(tmp_path / "m.onnx", *recurrence(g, "LSTM", **options)))


def test_transposed_convolutions(tmp_path):
    g = Graph((4, 3, 5))
    ways = [
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "output_padding": [1, 2]},
        {"dilations": [2, 1], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "output_shape": [6, 10]},
    ]
    outputs = [
        g.ConvTranspose("x0", g.random(4, 2, 3, 3), g.random(2 * way.get("group", 1)), **way) for way in ways
    ]
    signal = g.ConvTranspose(g.Reshape("x0", [0, 4, 15]), g.random(4, 2, 3), strides=[2], pads=[1, 0])
    agrees(g, [*outputs, signal], tmp_path)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode, tmp_path):
    g, outputs = Graph((2, 4, 6)), []
    for places in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        for scales in ([1.0, 1, 2, 3], [1, 1, 0.75, 1.5]):
            outputs.append(g.Resize("x0", "", scales, mode=mode, coordinate_transformation_mode=places))
    agrees(g, outputs, tmp_path)


def test_a_resize_beyond_reason_is_rejected_before_anything_is_made(tmp_path):
    g = Graph((2, 4, 6))
    assert "too many" in get_rejection(g.save(tmp_path / "m.onnx", g.Resize("x0", "", [1, 1, 1e8, 1.0])))


def test_exp_keeps_its_digits(tmp_path):
    g, x = Graph((7,)), np.array([[-80, -20, -1, 0, 1, 20, 80]], "f")
    (y,) = infer(*imported(g.save(tmp_path / "m.onnx", g.Exp("x0"))), x)
    np.testing.assert_allclose(y.reshape(x.shape), np.exp(x), rtol=1e-5)
