"""Activations, and other functions of one operand."""

import math

import numpy as np

from nntrainer_cli.interchange.ir import idioms
from nntrainer_cli.interchange.ir.activations import (
    clip,
    exponential,
    extreme,
    leaky,
    softmax,
    two_sided,
)
from nntrainer_cli.interchange.ir.arithmetic import ONE, combine
from nntrainer_cli.interchange.ir.idioms import nearly
from nntrainer_cli.interchange.ir.node import Value, require
from nntrainer_cli.interchange.onnx.reading.batch import DIFFERS
from nntrainer_cli.interchange.onnx.reading.node import Node, converts
from nntrainer_cli.ops.activation import SELU_ALPHA, SELU_SCALE

_ACTIVATIONS = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Softplus": "softplus",
    "HardSwish": "hard_swish",
    "Mish": "mish",
    "Erf": idioms.ERF,
}
_GELUS = {b"none": "gelu", b"tanh": "tanh_gelu"}


@converts(*_ACTIVATIONS)
def _activation(node: Node) -> Value:
    return node.value().activated(node.name, _ACTIVATIONS[node.operator])


@converts("Neg")
def _negative(node: Node) -> Value:
    return node.value().then(node.name, "negative")


@converts("Abs")
def _magnitude(node: Node) -> Value:
    return extreme(node.name, True, node.value(), node.value().then(f"{node.name}_negative", "negative"))


@converts("Sqrt", "Sin", "Cos", "Tan")
def _function(node: Node) -> Value:
    return node.value().then(node.name, node.operator.lower())


@converts("Exp")
def _exp(node: Node) -> Value:
    return exponential(node.name, node.value())


@converts("Reciprocal")
def _reciprocal(node: Node) -> Value:
    return combine(node.name, "divide", ONE, node.value())


@converts("Pow")
def _power(node: Node) -> Value:
    x = node.value()
    require(node.array(1).ndim <= len(x.shape), DIFFERS)
    node.accept("broadcast", "axis")  # of a single number
    return x.then(node.name, "pow", exponent=node.number(1, "", 1.0))


@converts("Gelu")
def _gelu(node: Node) -> Value:
    kind = node.get("approximate")
    require(kind in _GELUS, f"approximate = {kind.decode(errors='replace')}")
    return node.value().activated(node.name, _GELUS[kind])


@converts("Elu", "Selu")
def _exponential(node: Node) -> Value:
    x, alpha, gamma = node.value(), node.get("alpha"), node.get("gamma", 1.0)
    if alpha == gamma == 1:
        return x.activated(node.name, "elu")
    if nearly(alpha, SELU_ALPHA) and nearly(gamma, SELU_SCALE):
        return x.activated(node.name, "selu")
    below = x.then(f"{node.name}_below", "clip", max=0.0).activated(node.name, "elu")
    y = two_sided(node.name, x, below, np.asarray(alpha))
    return y if gamma == 1 else combine(f"{node.name}_scaled", "multiply", y, np.asarray(gamma))


@converts("LeakyRelu", "PRelu")
def _leaky(node: Node) -> Value:
    x = node.value()
    slope = node.array(1) if node.operator == "PRelu" else np.asarray(node.get("alpha"))
    if node.opset < 7 and slope.size > 1 and slope.ndim < len(x.shape):  # then it had one for each channel
        require(slope.size == len(slope) == x.shape[1], "before opset 7, a slope that is not by channel")
        slope = slope.reshape(-1, *[1] * len(x.shape[2:]))
    return leaky(node.name, x, np.asarray(node.aligned({0: x, 1: slope})[1]))


@converts("Clip")
def _clip_node(node: Node) -> Value:
    return clip(node.name, node.value(), node.number(1, "min", -math.inf), node.number(2, "max", math.inf))


@converts("HardSigmoid")
def _hard_sigmoid(node: Node) -> Value:
    x, alpha, beta = node.value(), node.get("alpha"), node.get("beta")
    if nearly(alpha, 1 / 6) and beta == 0.5:
        return x.activated(node.name, "hard_sigmoid")
    scaled = combine(f"{node.name}_alpha", "multiply", x, np.asarray(alpha))
    return clip(node.name, combine(f"{node.name}_beta", "addition", scaled, np.asarray(beta)), 0.0, 1.0)


@converts("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Value:
    """Before opset 13, these work on all axes from `axis` on as one."""
    x = node.value()
    first = node.axis(node.get("axis"))
    last = first if node.opset >= 13 else max(map(node.axis, range(first, len(x.shape))))
    return softmax(node.name, x, first, last, logarithm=node.operator == "LogSoftmax")
