"""Recognising a layer or RMS normalisation that is spelt out in means and roots, and its scale and shift."""

import math
from dataclasses import replace

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, Value, grouped, number_of
from nntrainer_cli.ops.tensor import Array

_TYPES = ("layer_normalization", "rms_normalization")


def normalization(name: str, x: Value, around: Dims, epsilon: float, weights: dict[str, Array]) -> Value:
    """Over the middle one of the sizes `around`. Without a `beta` among the weights, x is not centred."""
    before, size, after = around
    dims = around if after > 1 else x.layer.dims if x.layer.dims.width == size else Dims(1, before, size)
    keys: dict[str, object] = {"axis": 2 if after > 1 else 3, "epsilon": epsilon}
    kind = _TYPES["beta" not in weights]
    return Value.of(IrNode(name, kind, (x.layer_as(dims),), dims, keys, dict(weights)), x.shape)


def _mean(layer: IrNode) -> tuple[IrNode, Dims] | None:
    """What the layer is a mean of, and the sizes before, of and after the axis that it runs along."""
    layer = layer.source
    if layer.type == "reduce_mean":
        dims, axis = layer.inputs[0].dims, int(str(layer.keys["axis"])) - 1
        return layer.inputs[0].source, Value.of(layer.inputs[0], dims).around(axis, axis)
    if layer.keys.get("pooling") == "global_average":
        channels, height, width = layer.inputs[0].dims
        return layer.inputs[0].source, Dims(channels, height * width, 1)
    return None


def _spreads(own: Dims, dims: Dims, around: Dims) -> bool:
    """Whether a statistic of shape `own`, repeated to fill `dims`, meets the values that it was taken over."""
    return own.size * around.height == dims.size and grouped(own, dims, around) == around._replace(height=1)


def _is_square(layer: IrNode, of: IrNode) -> bool:
    sources = [each.source for each in layer.inputs]
    if layer.type == "pow":
        return layer.keys["exponent"] == 2 and sources == [of]
    return layer.type == "multiply" and sources == [of, of] and layer.dims.size == of.dims.size


def normalized(layer: IrNode) -> IrNode | None:
    """For d / r or d * (1 / r), where r = sqrt(mean(d^2) + epsilon) and d is x or x - mean(x)."""
    d, root = (each.source for each in layer.inputs)
    if layer.type == "multiply":
        if root.type != "divide" or number_of(root.inputs[0]) != 1:
            return None
        root = root.inputs[1].source
    if root.type != "sqrt" or (total := root.inputs[0].source).type != "addition":
        return None
    variance, epsilon = _mean(total.inputs[0]), number_of(total.inputs[1])
    if not variance or not 0 < epsilon < math.inf or not _is_square(variance[0], d):
        return None
    around = variance[1]
    if d.dims.size != layer.dims.size or not _spreads(layer.inputs[1].dims, layer.dims, around):
        return None
    weights = {"gamma": np.ones(around.height, np.float32)}
    is_centred = d.type == "subtract" and _mean(d.inputs[1]) == (d.inputs[0].source, around)
    if is_centred and _spreads(d.inputs[1].dims, d.dims, around):
        d, weights["beta"] = d.inputs[0].source, np.zeros(around.height, np.float32)
    name = layer.name.removesuffix(".div").removesuffix(".mul")
    return normalization(name, Value.of(d, d.dims), around, epsilon, weights).layer


def affine(x: Value, role: str, values: Array) -> Value | None:
    """x times a `gamma`, or plus a `beta`, where x is a normalisation that has none yet."""
    layer = x.layer
    if layer.type not in _TYPES or role not in layer.weights or values.ndim > len(x.shape):
        return None
    shifts = "beta" in layer.weights and layer.weight("beta").any()
    if shifts or (role == "gamma" and (layer.weight(role) != 1).any()) or not np.isfinite(values).all():
        return None
    own = (1,) * (len(x.shape) - values.ndim) + values.shape
    expected = Dims(*(size if axis == layer.keys["axis"] else 1 for axis, size in enumerate(layer.dims, 1)))
    if np.broadcast_shapes(own, x.shape) != x.shape or grouped(own, x.shape, layer.dims) != expected:
        return None
    return Value.of(replace(layer, weights=layer.weights | {role: values.reshape(-1)}), x.shape)
