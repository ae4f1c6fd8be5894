"""Formulas of single elements, and dropout."""

import math
from typing import Any

from nntrainer_cli.engines.gpu.routines import divide_up, for_each, implements, two_floats
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.activation import Activation, ActivationGradient
from nntrainer_cli.ops.arithmetic import Power, Unary, UnaryGradient
from nntrainer_cli.ops.attention_position import AddSinusoids
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.elementwise import Add, Affine
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.random import Noise
from nntrainer_cli.ops.selection import Clip
from nntrainer_cli.ops.tensor import Tensor

_DERIVATIVES = {
    "sqrt": "0.5f / sqrt(b)",
    "sin": "cos(b)",
    "cos": "-sin(b)",
    "tan": "1 / (cos(b) * cos(b))",
    "exp": "exp(b)",
}


def mapped(
    device: Device, formula: str, x: Tensor, other: Tensor | None, y: Tensor, p: float = 0, q: float = 0
) -> Launch:
    """y = `formula`, an expression in C of a and b, the elements of x and `other`, and of p and q."""
    arguments = {
        "FORMULA": formula,
        "count": y.size,
        "x": x,
        "other": other,
        "y": y,
        "p": float(p),
        "q": float(q),
    }
    return for_each(device, divide_up(y.size, 4), "elementwise.map", **arguments)


def get_noise_arguments(
    noise: Noise, size: int, step: Tensor | None, rate: float = 0, scale: float = 1
) -> dict[str, Any]:
    """What GIVEN_DROPOUT reads, for `size` values in all."""
    numbers = {"stream": noise.stream, "sample_size": size // noise.samples}
    return {"step": step, **numbers, "rate": float(rate), "kept_scale": float(scale)}


def dropout_arguments(dropout: Dropout | None, size: int, step: Tensor | None) -> dict[str, Any]:
    if dropout is None:
        return get_noise_arguments(Noise(0, 1), 0, None)
    return get_noise_arguments(dropout.noise, size, step, dropout.rate, dropout.scale)


@implements(Add)
def _add(device: Device, kernel: Add, a: Tensor, b: Tensor, y: Tensor) -> Launch:
    return mapped(device, "a + b", a, b, y)


@implements(Affine)
def _affine(device: Device, kernel: Affine, x: Tensor, y: Tensor) -> Launch:
    return mapped(device, "q != 0 ? p * a + q : p * a", x, None, y, kernel.scale, kernel.shift)


@implements(Activation)
def _activation(device: Device, kernel: Activation, x: Tensor, y: Tensor) -> Launch:
    return mapped(device, f"{kernel.function}_value(a)", x, None, y)


@implements(ActivationGradient)
def _activation_gradient(
    device: Device, kernel: ActivationGradient, dy: Tensor, saved: Tensor, dx: Tensor
) -> Launch:
    return mapped(device, f"a * {kernel.function}_derivative(b)", dy, saved, dx)


@implements(Unary)
def _unary(device: Device, kernel: Unary, x: Tensor, y: Tensor) -> Launch:
    return mapped(device, f"{kernel.function}(a)", x, None, y)


@implements(UnaryGradient)
def _unary_gradient(device: Device, kernel: UnaryGradient, dy: Tensor, x: Tensor, dx: Tensor) -> Launch:
    return mapped(device, f"a * ({_DERIVATIVES[kernel.function]})", dy, x, dx)


@implements(Power)
def _power(device: Device, kernel: Power, x: Tensor, y: Tensor) -> Launch:
    return mapped(device, "pow(a, p)", x, None, y, kernel.exponent)


@implements(Clip)
def _clip(device: Device, kernel: Clip, x: Tensor, y: Tensor, within: Tensor) -> Launch:
    bounds = {"low": float(kernel.low), "high": float(kernel.high)}
    return for_each(device, x.size, "elementwise.clip", count=x.size, x=x, y=y, within=within, **bounds)


@implements(Dropout)
def _dropout(device: Device, kernel: Dropout, x: Tensor, step: Tensor, y: Tensor) -> Launch:
    arguments = dropout_arguments(kernel, x.size, step)
    return for_each(device, divide_up(x.size, 4), "elementwise.dropout", count=x.size, x=x, y=y, **arguments)


@implements(AddSinusoids)
def _add_sinusoids(device: Device, kernel: AddSinusoids, x: Tensor, y: Tensor) -> Launch:
    steps, width = x.shape[-2:]
    numbers = two_floats("turn", 1 / math.tau) | two_floats("ratio", 10000.0 ** (-2 / width))
    return for_each(
        device,
        steps * width,
        "elementwise.add_sinusoids",
        count=x.size,
        steps=steps,
        width=width,
        x=x,
        y=y,
        **numbers,
    )
