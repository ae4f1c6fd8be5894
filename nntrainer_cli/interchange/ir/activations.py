"""Functions of one operand that take more than an `activation` key."""

import math

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir import idioms
from nntrainer_cli.interchange.ir.arithmetic import combine, compare, where
from nntrainer_cli.interchange.ir.node import IrNode, Operand, Value, require, require_fit
from nntrainer_cli.interchange.ir.shapes import transpose
from nntrainer_cli.ops.tensor import Array


def two_sided(name: str, x: Value, below: Value, slope: Array) -> Value:
    """x where that is positive, else slope * below. `below` is 0 where x is positive, so nothing is rounded."""
    require(np.isfinite(slope).all(), "a slope that is not finite")
    sloped = combine(f"{name}_slope", "multiply", below, slope)
    return combine(name, "addition", x.activated(f"{name}_above", "relu"), sloped)


def leaky(name: str, x: Value, slope: Array) -> Value:
    if not slope.ndim and idioms.nearly(float(slope), 0.01):
        return x.activated(name, "leaky_relu")
    return two_sided(name, x, x.then(f"{name}_below", "clip", max=0.0), slope)


def clip(name: str, x: Value, low: float, high: float) -> Value:
    """Where the bounds cross, it gives `high`."""
    if (low, high) == (0, math.inf):
        return x.activated(name, "relu")
    if (low, high) == (0, 6):
        return idioms.hard_sigmoid(name, x) or x.activated(name, "relu6")
    low = min(low, high)
    require(low < math.inf and high > -math.inf, "a range that holds only an infinity")
    bounds = {key: bound for key, bound in (("min", low), ("max", high)) if math.isfinite(bound)}
    return x.then(name, "clip", **bounds) if bounds else x


def extreme(name: str, is_max: bool, a: Operand, b: Operand) -> Value:
    """The greater or the lesser of each pair of elements."""
    a, b = (a, b) if isinstance(a, Value) else (b, a)
    if isinstance(a, Value) and isinstance(b, np.ndarray) and b.size == 1 and b.ndim <= len(a.shape):
        require(not np.isnan(b).any(), "a NaN")
        require_fit(b)
        return clip(name, a, *((float(b.item()), math.inf) if is_max else (-math.inf, float(b.item()))))
    return where(name, compare(f"{name}_test", "less" if is_max else "greater", a, b), b, a)


def exponential(name: str, x: Value) -> Value:
    """As sigmoid(x) / sigmoid(-x). Each keeps its digits where it is small."""
    opposite = x.then(f"{name}_negative", "negative").activated(f"{name}_divisor", "sigmoid")
    return combine(name, "divide", x.activated(f"{name}_numerator", "sigmoid"), opposite)


def softmax(name: str, x: Value, first: int, last: int, logarithm: bool = False) -> Value:
    """Over a run of axes, both ends included."""
    before, size, after = around = x.around(first, last)
    if after > 1:
        rows = transpose(f"{name}_rows", x.view((1, *around)), (0, 1, 3, 2))
        return transpose(f"{name}_back", softmax(name, rows, 3, 3, logarithm), (0, 1, 3, 2)).view(x.shape)
    dims = x.layer.dims if x.layer.dims.width == size else Dims(1, before, size)
    if logarithm:
        return Value.of(IrNode(name, "log_softmax", (x.layer_as(dims),), dims), x.shape)
    return Value.of(x.layer_as(dims), x.shape).activated(name, "softmax")
