"""Resizing along one axis. The importer says where in the input each output lies, in pixels from the first."""

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import MAX_MADE_ELEMENTS, IrNode, Value, require
from nntrainer_cli.interchange.ir.shapes import resized, take
from nntrainer_cli.interchange.ir.weighted import build_matmul
from nntrainer_cli.ops.tensor import Array


def require_resizable(pixels: int, outputs: int) -> None:
    """Before anything of that size is made."""
    if outputs < 1:
        raise ValueError(f"it resizes to {outputs} pixels")
    require(pixels * outputs <= MAX_MADE_ELEMENTS, f"from {pixels} to {outputs} pixels, which is too many")


def linear_shares(places: Array, pixels: int) -> Array:
    """[outputs, pixels]: the share of each pixel in each output."""
    distances = np.abs(places.clip(0, pixels - 1)[:, None] - np.arange(pixels))
    return np.asarray(np.maximum(1 - distances, 0))


def cubic_shares(places: Array, pixels: int, a: float, excludes_outside: bool) -> Array:
    """By Keys' kernel with the parameter `a`. Beyond the ends, the outermost pixels are repeated or left out."""
    neighbours = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    d = np.abs(places[:, None] - neighbours)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if excludes_outside:
        weights *= (neighbours >= 0) & (neighbours < pixels)
        weights /= weights.sum(1, keepdims=True)
    shares = np.zeros((len(places), pixels))
    np.add.at(shares, (np.arange(len(places))[:, None], neighbours.clip(0, pixels - 1)), weights)
    return shares


def nearest_shares(positions: Array, pixels: int) -> Array:
    return np.asarray(positions.clip(0, pixels - 1)[:, None] == np.arange(pixels), np.float32)


def upsample_axis(name: str, x: Value, axis: int, factor: int, kind: str) -> Value:
    """It joins the layer that has just done the other axis."""
    dims, number = x.place(axis)
    if number == 1:
        dims, number = x.around(axis, axis), 2
    source, factors = x.layer_as(dims), (factor, 1) if number == 2 else (1, factor)
    result = Dims(*resized(dims, number - 1, dims[number - 1] * factor))
    if source.keys.get("upsample") == kind and source.inputs[0].dims[number - 1] == dims[number - 1]:
        source = source.inputs[0]
        factors = result.height // source.dims.height, result.width // source.dims.width
    layer = IrNode(name, "upsample2d", (source,), result, {"upsample": kind, "kernel_size": factors})
    return Value.of(layer, resized(x.shape, axis, x.shape[axis] * factor))


def resample(name: str, x: Value, axis: int, shares: Array) -> Value:
    """As `upsample2d` where that has these shares; else by picking pixels, or by a product with the shares."""
    outputs, pixels = shares.shape
    factor, rest = divmod(outputs, pixels)
    if not rest:
        steps = np.arange(outputs)
        if np.allclose(shares, nearest_shares(steps // factor, pixels), rtol=0, atol=1e-7):
            return x if factor == 1 else upsample_axis(name, x, axis, factor, "nearest")
        if np.allclose(shares, linear_shares((steps + 0.5) / factor - 0.5, pixels), rtol=0, atol=1e-7):
            return upsample_axis(name, x, axis, factor, "bilinear")
    if np.isin(shares, (0, 1)).all():
        return take(name, x, axis, shares.argmax(1))
    shares, shape = shares.astype(np.float32), resized(x.shape, axis, outputs)
    if axis == len(x.shape) - 1:
        return build_matmul(name, x, shares.T).view(shape)
    return build_matmul(name, shares, x.view(x.around(axis, axis))).view(shape)
