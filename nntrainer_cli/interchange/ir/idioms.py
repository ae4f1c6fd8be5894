"""Recognising what exporters spell out in several nodes, so that it becomes one layer again.

Arithmetic is otherwise done as written and in that order, since joining two steps can cost a value its digits.
Each function looks back through the layers that made its operands, and gives None if they are not its idiom.
"""

import math
from dataclasses import replace

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, Value, constant, grouped, number_of
from nntrainer_cli.ops.tensor import Array

#: What Erf and (Erf(x / sqrt(2)) + 1) / 2 become. They are no activations of ours, and must vanish into a `gelu`.
ERF, NORMAL_CDF = "erf", "normal_cdf"
#: x * gate(x), by the gate.
_GATED = {"sigmoid": "swish", "hard_sigmoid": "hard_swish", NORMAL_CDF: "gelu"}
#: The activations that are x * sigmoid(a polynomial in x), with its coefficients.
_SIGMOID_ARGUMENTS = {
    "sigmoid_gelu": (0, 1.702),
    "tanh_gelu": (0, math.sqrt(8 / math.pi), 0, 0.044715 * math.sqrt(8 / math.pi)),
}
#: From here on, softplus(x) is x in float32.
_SOFTPLUS_IS_LINEAR = 15


def nearly(a: float, b: float) -> bool:
    """The file's constants are float32, so 6 * (1 / 6) is only nearly 1."""
    return math.isclose(a, b, rel_tol=2e-7)


def _number(layer: IrNode) -> float:
    """The constant that is a layer's second input, if that is a single number; else NaN."""
    return number_of(layer.inputs[1]) if len(layer.inputs) == 2 else math.nan


def _factored(layer: IrNode) -> tuple[IrNode, float]:
    """As another layer times a number. Only a modest one is taken out, which cannot have overflowed."""
    number = _number(layer)
    if layer.type in ("multiply", "divide") and 1e-3 < abs(number) < 1e3:
        return layer.inputs[0], number if layer.type == "multiply" else 1 / number
    return layer, 1.0


def _function(layer: IrNode) -> str:
    return str(layer.keys.get("activation"))


def _scaled(layer: IrNode, factor: float) -> IrNode:
    source, own = _factored(layer)
    if nearly(own * factor, 1):
        return source
    name = f"{layer.name}_scaled"
    return IrNode(name, "multiply", (layer, constant(name, np.full((1, 1, 1), factor))), layer.dims)


def rescaled(x: Value, factor: float) -> Value | None:
    """x * factor, where that undoes a factor which an idiom has left on its activation."""
    source, own = _factored(x.layer)
    is_leftover = _function(source) in ("hard_sigmoid", "hard_swish", "gelu", "tanh_gelu", NORMAL_CDF)
    return Value.of(source, x.shape) if is_leftover and nearly(own * factor, 1) else None


def hard_sigmoid(name: str, x: Value) -> Value | None:
    """clip(x, 0, 6), where x is u + 3: that is 6 * hard_sigmoid(u)."""
    if x.layer.type != "addition" or _number(x.layer) != 3:
        return None
    gate = Value.of(x.layer.inputs[0], x.shape).activated(name, "hard_sigmoid")
    return Value.of(_scaled(gate.layer, 6), x.shape)


def normal_cdf(x: Value, residual: float) -> Value | None:
    """x + c, where x is c * erf(u): that is 2 * c * normal_cdf(u * sqrt(2))."""
    erf, factor = _factored(x.layer)
    if _function(erf) != ERF or factor != residual:
        return None
    gate = replace(erf, inputs=(_scaled(erf.inputs[0], math.sqrt(2)),), keys={"activation": NORMAL_CDF})
    return Value.of(_scaled(gate, 2 * factor), x.shape)


def _polynomial(layer: IrNode, u: IrNode, depth: int = 6) -> Array | None:
    """The coefficients, lowest first, if the layer is a polynomial in u of a few steps."""
    if layer is u:
        return np.array([0.0, 1.0])
    if not math.isnan(number := number_of(layer)):
        return np.array([number])
    if not depth or layer.type not in ("addition", "multiply", "pow") or layer.dims != u.dims:
        return None
    terms = [term for each in layer.inputs if (term := _polynomial(each, u, depth - 1)) is not None]
    if len(terms) < len(layer.inputs):
        return None
    if layer.type == "pow":
        return np.convolve(np.convolve(terms[0], terms[0]), terms[0]) if layer.keys["exponent"] == 3 else None
    if layer.type == "multiply":
        return np.convolve(terms[0], terms[1])
    size = max(map(len, terms))
    return np.asarray(sum(np.pad(term, (0, size - len(term))) for term in terms))


def _gated_function(gate: IrNode, u: IrNode) -> tuple[IrNode, str, float] | None:
    """If u * gate is a number times an activation of u: the layer to name it after, the activation, the number."""
    if _function(gate) in _GATED and gate.inputs == (u,):
        return gate, _GATED[_function(gate)], 1.0
    factor = 1.0
    if gate.type == "addition" and _number(gate) == 1 and _function(gate.inputs[0]) == "tanh":
        gate, factor = gate.inputs[0], 2.0  # tanh(v) + 1 is 2 * sigmoid(2 * v)
    elif _function(gate) != "sigmoid":
        return None
    if (found := _polynomial(gate.inputs[0], u)) is None:
        return None
    for function, expected in _SIGMOID_ARGUMENTS.items():
        if len(found) == len(expected) and all(map(nearly, found * factor, expected, strict=True)):
            return gate, function, factor
    return None


def gated(x: Value, y: Value) -> Value | None:
    """x * y, where x is u and y is a gate of u, either perhaps times a number."""
    gate, factor = _factored(y.layer)
    for source, own in ((x.layer, 1.0), _factored(x.layer)):
        if x.shape == y.shape and (found := _gated_function(gate, source)):
            layer = replace(found[0], inputs=(source,), keys={"activation": found[1]})
            return Value.of(_scaled(layer, own * factor * found[2]), x.shape)
    return None


def softplus(condition: Value, x: Value, y: Value) -> Value | None:
    """where(beta * x > threshold, x, y), with y = softplus(beta * x) / beta: PyTorch's guard against overflow."""
    test, (curve, factor) = condition.layer, _factored(y.layer)
    if test.keys.get("relation") != "greater" or not _number(test) >= _SOFTPLUS_IS_LINEAR:
        return None
    has_same_shapes = condition.shape == x.shape == y.shape
    if _function(curve) != "softplus" or curve.inputs != test.inputs[:1] or not has_same_shapes:
        return None
    arguments = (test.inputs[0], 1.0), _factored(test.inputs[0])
    return y if any(source is x.layer and nearly(beta * factor, 1) for source, beta in arguments) else None


def biased(x: Value, residual: Array) -> Value | None:
    """x + residual, where x comes from a layer that can take the residual as its bias."""
    layer = x.layer
    if layer.type not in ("fully_connected", "conv2d", "conv2dtranspose", "multi_head_attention"):
        return None
    role = "fc_bias" if layer.type == "multi_head_attention" else "bias"
    is_free = layer.keys.get("disable_bias") or (role == "fc_bias" and not layer.weight(role).any())
    if not is_free or residual.ndim > len(x.shape) or np.isinf(residual).any():
        return None
    own = (1,) * (len(x.shape) - residual.ndim) + residual.shape
    expected = Dims(layer.dims.channel, 1, 1) if "filter" in layer.weights else Dims(1, 1, layer.dims.width)
    if np.broadcast_shapes(own, x.shape) != x.shape or grouped(own, x.shape, layer.dims) != expected:
        return None
    keys = {key: value for key, value in layer.keys.items() if key != "disable_bias"}
    return Value.of(replace(layer, keys=keys, weights=layer.weights | {role: residual.reshape(-1)}), x.shape)
