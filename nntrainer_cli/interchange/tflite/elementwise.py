"""Arithmetic and activations."""

import math

import numpy as np

from nntrainer_cli.interchange.ir.activations import clip, exponential, extreme, leaky, softmax
from nntrainer_cli.interchange.ir.arithmetic import combine
from nntrainer_cli.interchange.ir.node import Value, require
from nntrainer_cli.interchange.ir.shapes import reduce
from nntrainer_cli.interchange.tflite.node import CLAMPS, Node, converts

#: The layer, and the options.
_ARITHMETIC = {
    "ADD": ("addition", "AddOptions"),
    "SUB": ("subtract", "SubOptions"),
    "MUL": ("multiply", "MulOptions"),
    "DIV": ("divide", "DivOptions"),
}
_ACTIVATIONS = {"LOGISTIC": "sigmoid", "TANH": "tanh", "HARD_SWISH": "hard_swish", "ELU": "elu"}
_BOUNDS = {"LOGISTIC": (0, 1), "TANH": (-1, 1), "SOFTMAX": (0, 1), "L2_NORMALIZATION": (-1, 1)}
_POWERS = {"SQUARE": 2.0, "SQRT": 0.5, "RSQRT": -0.5}
#: LiteRT divides by no less.
_MIN_NORM = 1e-6


@converts(*_ARITHMETIC)
def _arithmetic(node: Node) -> Value:
    kind, options = _ARITHMETIC[node.kind]
    if node.has_options:
        node.fuse(node.options(options))
    return combine(node.name, kind, *node.get_rounded_operands())


@converts("SQUARED_DIFFERENCE")
def _squared_difference(node: Node) -> Value:
    return combine(node.name, "subtract", *node.operands()).then(f"{node.name}_square", "pow", exponent=2.0)


@converts("MAXIMUM", "MINIMUM")
def _extreme(node: Node) -> Value:
    return extreme(node.name, node.kind == "MAXIMUM", *node.operands())


@converts("QUANTIZE", "DEQUANTIZE", "CAST", *CLAMPS.keys() - {"NONE"})
def _clamp(node: Node) -> Value:
    """A layer always has the number that a code stands for."""
    source, result = node.operator.inputs[0], node.operator.outputs[0]
    assert source is not None
    require(node.kind != "CAST" or not (source.is_quantised or result.is_quantised), "of a quantised tensor")
    node.clamp, node.stays_within = CLAMPS.get(node.kind, node.clamp), True
    return node.value()


@converts(*_ACTIVATIONS)
def _activation(node: Node) -> Value:
    node.bounds = _BOUNDS.get(node.kind, node.bounds)
    return node.value().activated(node.name, _ACTIVATIONS[node.kind])


@converts("GELU")
def _gelu(node: Node) -> Value:
    is_approximate = node.has_options and node.options("GeluOptions").Approximate()
    return node.value().activated(node.name, "tanh_gelu" if is_approximate else "gelu")


@converts("LEAKY_RELU")
def _leaky(node: Node) -> Value:
    slope = node.options("LeakyReluOptions").Alpha()
    if node.is_int8:
        require(math.isfinite(slope), "a slope that is not finite")
        return node.value().then(node.name, "activation", activation="leaky_relu", negative_slope=slope)
    return leaky(node.name, node.value(), np.asarray(slope))


@converts("PRELU")
def _parametric(node: Node) -> Value:
    x, slope = node.operands()
    require(isinstance(x, Value) and isinstance(slope, np.ndarray), "a slope that is not a constant")
    assert isinstance(x, Value)
    return leaky(node.name, x, np.asarray(slope))


@converts(*_POWERS)
def _power(node: Node) -> Value:
    return node.value().then(node.name, "pow", exponent=_POWERS[node.kind])


@converts("SIN", "COS")
def _trigonometric(node: Node) -> Value:
    return node.value().then(node.name, node.kind.lower())


@converts("EXP")
def _exponential(node: Node) -> Value:
    return exponential(node.name, node.value())


@converts("ABS")
def _magnitude(node: Node) -> Value:
    return extreme(node.name, True, node.value(), node.value().then(f"{node.name}_negative", "negative"))


@converts("NEG")
def _negative(node: Node) -> Value:
    return node.value().then(node.name, "negative")


@converts("SOFTMAX", "LOG_SOFTMAX")
def _softmax(node: Node) -> Value:
    x, axis = node.value(), node.axis(-1)
    node.bounds = _BOUNDS.get(node.kind, node.bounds)
    if node.kind == "SOFTMAX" and (beta := node.options("SoftmaxOptions").Beta()) != 1:
        x = combine(f"{node.name}_beta", "multiply", x, np.asarray(beta))
    return softmax(node.name, x, axis, axis, logarithm=node.kind != "SOFTMAX")


@converts("L2_NORMALIZATION")
def _unit_length(node: Node) -> Value:
    x, name = node.value(), node.name
    if node.has_options:
        node.fuse(node.options("L2NormOptions"))
    node.bounds = _BOUNDS[node.kind]
    total = reduce(f"{name}_sum", "sum", x.then(f"{name}_square", "pow", exponent=2.0), [node.axis(-1)])
    return combine(
        name, "divide", x, clip(f"{name}_least", total, _MIN_NORM**2, np.inf).then(f"{name}_norm", "sqrt")
    )
