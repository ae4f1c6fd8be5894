"""Activation functions and softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import blocks, row_blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Tensor

SELU_SCALE, SELU_ALPHA = 1.05070098, 1.67326324
_TANH_GELU = math.sqrt(2 / math.pi)
_ERFC_RANGE = 6.0  # erfc(6) is 2e-17


def sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def softmax(x: Array) -> Any:
    """Along the last axis."""
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


@cache
def _scaled_erfc() -> Any:
    """erfc(z) * exp(z^2) as a series in t = 2 / (2 + z), in which it is smooth. NumPy has no erf."""
    from numpy.polynomial import Chebyshev

    def exact(points: Any) -> Any:
        return np.array([math.erfc(z) * math.exp(z * z) for z in 2 / points - 2])

    return Chebyshev.interpolate(exact, 14, domain=[2 / (2 + _ERFC_RANGE), 1])


def _normal_cdf(x: Array) -> Any:
    z = np.abs(x) / math.sqrt(2)
    tail = 0.5 * np.exp(-z * z) * _scaled_erfc()(2 / (2 + np.minimum(z, _ERFC_RANGE)))
    return np.where(x < 0, tail, 1 - tail)


def _tanh_gelu_gate(x: Array) -> Any:
    return sigmoid(2 * _TANH_GELU * (x + 0.044715 * x * x * x))


def _gated_derivative(x: Array, gate: Array, inner_derivative: Any) -> Any:
    """The derivative of x * sigmoid(u), given the sigmoid and du/dx."""
    return gate + x * gate * (1 - gate) * inner_derivative


def _mish_derivative(x: Array) -> Any:
    t = np.tanh(softplus(x))
    return t + x * (1 - t * t) * sigmoid(x)


def _elu(x: Array, alpha: float = 1.0) -> Any:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


@dataclass(frozen=True)
class Function:
    """An element-wise function and its derivative, in terms of the output where that is exact."""

    value: Callable[[Array], Any]
    derivative: Callable[[Array], Any]
    derivative_takes_output: bool = False


FUNCTIONS = {
    "none": Function(lambda x: x, np.ones_like, True),
    "relu": Function(lambda x: np.maximum(x, 0), lambda y: y > 0, True),
    "relu6": Function(lambda x: np.clip(x, 0, 6), lambda y: (y > 0) & (y < 6), True),
    "leaky_relu": Function(lambda x: np.maximum(x, 0.01 * x), lambda y: np.where(y >= 0, 1, 0.01), True),
    "sigmoid": Function(sigmoid, lambda y: y * (1 - y), True),
    "hard_sigmoid": Function(lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda y: ((y > 0) & (y < 1)) / 6, True),
    "tanh": Function(np.tanh, lambda y: 1 - y * y, True),
    "swish": Function(lambda x: x * sigmoid(x), lambda x: _gated_derivative(x, sigmoid(x), 1)),
    "hard_swish": Function(
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        lambda x: np.where(x <= -3, 0, np.where(x < 3, x / 3 + 0.5, 1)),
    ),
    "gelu": Function(
        lambda x: x * _normal_cdf(x),
        lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "tanh_gelu": Function(
        lambda x: x * _tanh_gelu_gate(x),
        lambda x: _gated_derivative(x, _tanh_gelu_gate(x), 2 * _TANH_GELU * (1 + 3 * 0.044715 * x * x)),
    ),
    "sigmoid_gelu": Function(
        lambda x: x * sigmoid(1.702 * x), lambda x: _gated_derivative(x, sigmoid(1.702 * x), 1.702)
    ),
    "softplus": Function(softplus, sigmoid),
    "elu": Function(_elu, lambda x: np.exp(np.minimum(x, 0))),
    "selu": Function(
        lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
        lambda x: SELU_SCALE * np.where(x > 0, 1, SELU_ALPHA * np.exp(np.minimum(x, 0))),
    ),
    "mish": Function(lambda x: x * np.tanh(softplus(x)), _mish_derivative),
}
ACTIVATIONS = (*FUNCTIONS, "softmax")


@dataclass(frozen=True)
class Activation(Kernel):
    """y = function(x), for a name in FUNCTIONS."""

    function: str
    in_place = ((0, 0),)
    element_wise = True

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            ys[...] = FUNCTIONS[self.function].value(xs)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        saved = call.outputs[0] if FUNCTIONS[self.function].derivative_takes_output else call.inputs[0]
        return [ActivationGradient(self.function)(dy, saved)]


@dataclass(frozen=True)
class ActivationGradient(Kernel):
    """dx = dy * derivative(saved), where `saved` is the output or the input, as the function asks."""

    function: str
    in_place = ((0, 0), (0, 1))

    def run(self, dy: Array, saved: Array, dx: Array) -> None:
        for dys, saveds, dxs in blocks(dy, saved, dx):
            np.multiply(dys, FUNCTIONS[self.function].derivative(saveds), out=dxs)


@dataclass(frozen=True)
class Softmax(Kernel):
    """Along the last axis."""

    in_place = ((0, 0),)
    row_wise = True

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in row_blocks(x, y):
            ys[...] = softmax(xs)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [SoftmaxGradient()(dy, call.outputs[0])]


@dataclass(frozen=True)
class SoftmaxGradient(Kernel):
    """dx = y * (dy - sum(dy * y)) along the last axis."""

    in_place = ((0, 0), (0, 1))

    def run(self, dy: Array, y: Array, dx: Array) -> None:
        for dys, ys, dxs in row_blocks(dy, y, dx):
            dxs[...] = ys * (dys - (dys * ys).sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class LogSoftmax(Kernel):
    """y = x - log(sum(exp(x))) along the last axis. It stays finite where the softmax underflows."""

    in_place = ((0, 0),)
    row_wise = True

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in row_blocks(x, y):
            np.subtract(xs, xs.max(axis=1, keepdims=True), out=ys)
            # The largest term is 1. It is left out of the sum, in which it would swallow the small ones.
            terms = np.exp(ys)
            terms[np.arange(len(ys)), ys.argmax(axis=1)] = 0
            ys -= np.log1p(terms.sum(axis=1, keepdims=True))

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [LogSoftmaxGradient()(dy, call.outputs[0])]


@dataclass(frozen=True)
class LogSoftmaxGradient(Kernel):
    """dx = dy - exp(y) * sum(dy) along the last axis."""

    in_place = ((0, 0), (0, 1))

    def run(self, dy: Array, y: Array, dx: Array) -> None:
        for dys, ys, dxs in row_blocks(dy, y, dx):
            dxs[...] = dys - np.exp(ys) * dys.sum(axis=1, keepdims=True)


def activate(x: Tensor, name: str) -> Tensor:
    """Apply any of ACTIVATIONS."""
    if name == "none":
        return x
    return Softmax()(x) if name == "softmax" else Activation(name)(x)
