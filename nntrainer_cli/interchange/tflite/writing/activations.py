"""The float32 activation functions, and powers. What TFLite Micro lacks is spelled out in operators that it has."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from nntrainer_cli.interchange.tflite.writing.node import Node, clip, combine
from nntrainer_cli.ops.activation import SELU_ALPHA, SELU_SCALE

#: Beyond this, the normal distribution function is within 3e-7 of 0 or 1.
_GELU_LIMIT = 5.0
_GELU_TERM_COUNT = 6


@cache
def _fit_gelu_coefficients() -> list[float]:
    """Return P, highest power first, for which sigmoid(x P(x^2)) is the normal distribution function."""
    x = np.linspace(0, _GELU_LIMIT, 201)[1:]
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in x])
    # An error in the logit counts by the sigmoid's derivative; the constant keeps the tail under control.
    weights = tail * (1 - tail) + 1e-6
    powers = x[:, None] * np.vander(x * x, _GELU_TERM_COUNT)
    return [*np.linalg.lstsq(powers * weights[:, None], np.log(1 / tail - 1) * weights)[0]]


def _gate(x: Node, logit: Node) -> Node:
    return x * logit.apply("LOGISTIC")


def _write_gelu(x: Node) -> Node:
    first, *middle, last = _fit_gelu_coefficients()
    square = (x * x).apply("MINIMUM", _GELU_LIMIT**2)
    polynomial = square * first
    for coefficient in middle:
        polynomial = (polynomial + coefficient) * square
    return _gate(x, x * (polynomial + last))


def _write_tanh_gelu(x: Node) -> Node:
    factor = 2 * math.sqrt(2 / math.pi)
    return _gate(x, x * (x * x * (0.044715 * factor) + factor))


def _write_softplus(x: Node) -> Node:
    return x.apply("RELU") - x.apply("ABS").apply("LOGISTIC").apply("LOG")


def _write_selu(x: Node) -> Node:
    return x.apply("ELU") * (SELU_SCALE * SELU_ALPHA) + x.apply("RELU") * (SELU_SCALE * (1 - SELU_ALPHA))


#: The activations that take several operators.
FORMULAS: dict[str, Callable[[Node], Node]] = {
    "hard_sigmoid": lambda x: clip(x + 3, 0, 6) * (1 / 6),
    "swish": lambda x: _gate(x, x),
    "gelu": _write_gelu,
    "tanh_gelu": _write_tanh_gelu,
    "sigmoid_gelu": lambda x: _gate(x, x * 1.702),
    "softplus": _write_softplus,
    "selu": _write_selu,
    "mish": lambda x: x * _write_softplus(x).apply("TANH"),
}
OPERATORS = {"sigmoid": "LOGISTIC", "tanh": "TANH", "hard_swish": "HARD_SWISH", "elu": "ELU"}
CLIP_RANGES = {"none": (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def activate(function: str, x: Node, may_fuse: bool = False) -> Node:
    """Apply the activation named `function`; `softmax` works along the last axis. For `may_fuse`, see `clip`."""
    if function in CLIP_RANGES:
        return clip(x, *CLIP_RANGES[function], may_fuse)
    if function in FORMULAS:
        return replace(FORMULAS[function](x), description=function)
    if function == "leaky_relu":
        return x.apply("LEAKY_RELU", Alpha=0.01)
    return x.apply("SOFTMAX", Beta=1.0) if function == "softmax" else x.apply(OPERATORS[function])


def write_power(x: Node, exponent: float) -> Node:
    if exponent in (0.5, -0.5, 2):
        return x.apply({0.5: "SQRT", -0.5: "RSQRT", 2: "SQUARE"}[exponent])
    if exponent % 1:
        return replace((x.apply("LOG") * exponent).apply("EXP"), description=f"pow {exponent!r}")
    if exponent <= 0:
        return combine("DIV", 1.0, write_power(x, -exponent)) if exponent else x * 0 + 1
    y = x
    for bit in f"{int(exponent):b}"[1:]:
        y = y * y * x if bit == "1" else y * y
    return y
