"""Convolutions, pooling and matmuls. An image is [1, channels, height, width]; a signal lacks the height."""

from dataclasses import replace
from operator import add

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir import attention
from nntrainer_cli.interchange.ir.arithmetic import combine, expand
from nntrainer_cli.interchange.ir.node import IrNode, Operand, Unread, Value, layer_of, natural_dims, require
from nntrainer_cli.interchange.ir.shapes import cut, join, pad
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.ops.window import Window

#: A transposed convolution becomes a layer for each group.
_MAX_TRANSPOSED_GROUPS = 2048


def image_of(x: Value) -> Dims:
    """A signal is an image of one row."""
    channels, *sizes = x.sample(3, 4)
    return Dims(channels, *[1, *sizes][-2:])


def _like(x: Value, dims: Dims) -> Shape:
    return (1, *dims) if len(x.shape) == 4 else (1, dims.channel, dims.width)


def same_padding(window: Window, image: Dims) -> tuple[int, int]:
    """What the height and the width lack for ceil(size / stride) outputs. It is negative if pixels are left over."""
    outputs = ((pixels - 1) // stride + 1 for pixels, stride in zip(image[1:], window.stride, strict=True))
    height, width = replace(window, padding=(0, 0, 0, 0)).image_size(*outputs)
    return height - image.height, width - image.width


def _window_keys(window: Window) -> dict[str, object]:
    """Those that differ from the defaults."""
    top, bottom, left, right = window.padding
    padding = (top, left) if (top, left) == (bottom, right) else window.padding
    keys = {"stride": (window.stride, 1), "padding": (padding, 0), "dilation": (window.dilation, 1)}
    return {key: value for key, (value, default) in keys.items() if set(value) != {default}}


def _filtered(
    name: str, kind: str, x: Value, filters: Array | Unread, window: Window, size: Shape, **more: object
) -> Value:
    count = filters.shape[0]
    keys = {"filters": count, "kernel_size": window.size, **_window_keys(window), **more}
    dims = Dims(count, *size)
    layer = IrNode(
        name, kind, (x.layer_as(image_of(x)),), dims, keys | {"disable_bias": True}, {"filter": filters}
    )
    return Value.of(layer, _like(x, dims))


def _with_bias(name: str, y: Value, bias: Array | None) -> Value:
    if bias is None:
        return y
    return combine(f"{name}_bias", "addition", y, bias.reshape(y.shape[1], *[1] * len(y.shape[2:])))


def convolution(
    name: str, x: Value, filters: Array | Unread, bias: Array | None, window: Window, groups: int
) -> Value:
    """`filters` is [filters, channels / groups, height, width]."""
    if x.unpadded:
        x, sides = x.unpadded
        window = replace(window, padding=tuple(map(add, window.padding, sides, strict=True)))
    size = window.output_size(*image_of(x)[1:])
    more = {"groups": groups} if groups != 1 else {}
    return _with_bias(name, _filtered(name, "conv2d", x, filters, window, size, **more), bias)


def transposed_convolution(
    name: str, x: Value, filters: Array, bias: Array | None, window: Window, groups: int = 1
) -> Value:
    """`filters` is [channels, filters / groups, height, width]. Negative padding adds zeros to the result."""
    channels, rank = image_of(x).channel, len(x.shape) - 2
    if groups < 1 or channels % groups or len(filters) != channels:
        raise ValueError(f"filters of shape {filters.shape} for {channels} channels in {groups} group(s)")
    require(groups <= _MAX_TRANSPOSED_GROUPS, f"over {_MAX_TRANSPOSED_GROUPS} groups")
    top, bottom, left, right = (max(0, amount) for amount in window.padding)
    inner = replace(window, padding=(top, bottom, left, right))
    size, share = inner.image_size(*image_of(x)[1:]), channels // groups
    parts = []
    for start in range(0, channels, share):
        group = cut(f"{name}_group", x, 1, start, start + share)
        group_filters = filters[start : start + share].swapaxes(0, 1)
        parts.append(_filtered(name, "conv2dtranspose", group, group_filters, inner, size))
    y, added = join(name, parts, 1), [max(0, -amount) for amount in window.padding]
    if any(added):
        y = pad(f"{name}_pad", y, [0, 0, *added[::2][-rank:]], [0, 0, *added[1::2][-rank:]])
    return _with_bias(name, y, bias)


def pooling(name: str, kind: str, x: Value, window: Window) -> Value:
    """`kind` is max or average. The padding takes no part."""
    image = image_of(x)
    dims = Dims(image.channel, *window.output_size(*image[1:]))
    keys: dict[str, object] = {"pooling": kind, "pool_size": window.size, **_window_keys(window)}
    return Value.of(IrNode(name, "pooling2d", (x.layer_as(image),), dims, keys), _like(x, dims))


def dense(name: str, x: Value, weight: Array | Unread) -> Value:
    """`weight` is [inputs, outputs]."""
    require(len(weight.shape) == 2 and len(x.shape) >= 2, "a product other than of rows with one matrix")
    width, unit = weight.shape
    if x.shape[-1] != width:
        raise ValueError(f"rows of {x.shape[-1]} values meet a matrix of {width} rows")
    if joined := attention.projected(x, weight):
        return joined
    dims = x.layer.dims if x.layer.dims.width == width else natural_dims(x.shape)
    keys: dict[str, object] = {"unit": unit, "disable_bias": True}
    layer = IrNode(
        name, "fully_connected", (x.layer_as(dims),), dims._replace(width=unit), keys, {"weight": weight}
    )
    return Value.of(layer, (*x.shape[:-1], unit))


def build_matmul(name: str, a: Operand, b: Operand) -> Value:
    """Of matrices, whose leading axes broadcast. A constant one is never trained."""
    require(min(len(a.shape), len(b.shape)) >= 2, "a product with a vector")
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"rows of {a.shape[-1]} values meet a matrix of {b.shape[-2]} rows")
    leading, inputs = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), []
    dims = natural_dims((*leading, a.shape[-2], b.shape[-1]))
    for each in (a, b):
        if natural_dims(each.shape).channel not in (1, dims.channel):
            require(isinstance(each, Value), "a constant that is repeated along only some leading axes")
            assert isinstance(each, Value)
            each = expand(name, each, (*leading, *each.shape[-2:]))
        inputs.append(layer_of(name, each, natural_dims(each.shape)))
    layer = IrNode(name, "matmul", tuple(inputs), dims)
    return Value.of(attention.recognised(layer) or layer, (*leading, *dims[1:]))
