"""Convolution, and the choice among its algorithms."""

import math
from typing import Any

from nntrainer_cli.engines.native.lowerings.activation import ACTIVATION_CODES
from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.channels_last import Convolve, ConvolveFilterGradient, Geometry
from nntrainer_cli.ops.fused import Separable
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.window import Window

_WINOGRAD_CHANNELS = 16
_LARGE_FILTER = 1 << 16
#: Up to so many pixels one matmul is fastest: where Winograd's transforms do not apply, and where they do.
_FEW_PIXELS, _FEW_WINOGRAD_PIXELS = 64, 49


def winograd_side(geometry: Geometry) -> int:
    """The side of the Winograd tile that is fastest, or 0 where the plain matmul is.

    Costs are in multiplications for one pair of channels. Those of the transforms were measured.
    """
    window = geometry.window
    if (window.size, window.stride, window.dilation, geometry.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return 0
    if min(geometry.channels, geometry.filters) < _WINOGRAD_CHANNELS:
        return 0
    per_channel = 1 / geometry.channels + 1 / geometry.filters

    def cost(side: int, products: int, image_transform: int, filter_transform: int) -> float:
        tiles = geometry.batch * math.prod(-(-size // max(side, 1)) for size in geometry.positions)
        return tiles * (products + image_transform * per_channel) + filter_transform

    return min((cost(0, 9, 20, 40), 0), (cost(2, 16, 140, 90), 2), (cost(4, 36, 400, 220), 4))[1]


def is_single_gemm(geometry: Geometry) -> bool:
    """Whether the forward convolution is best done as one matmul over the whole batch.

    A filter of one cell needs no unfolding. With few pixels it is reading the filter that takes the time, and the
    plain matmul does that in order.
    """
    if geometry.planar or geometry.groups > 1:
        return False
    if geometry.window == Window((1, 1)):
        return True
    pixels, (*cells, filters) = geometry.batch * math.prod(geometry.positions), geometry.filter_shape
    few = _FEW_WINOGRAD_PIXELS if winograd_side(geometry) else _FEW_PIXELS
    return pixels <= min(few, filters // 2) and math.prod(cells) * filters >= _LARGE_FILTER


def _launch(task: str, geometry: Geometry, **arguments: Tensor | float | None) -> Launch:
    arguments |= geometry.arguments()
    if geometry.planar:
        return Launch(f"planar_{task}", **arguments)
    if 1 < geometry.groups == geometry.channels == geometry.filters:
        return Launch(f"depthwise_{task}", **arguments)
    if side := winograd_side(geometry):
        return Launch(f"winograd_{task}", side=side, **arguments)
    return Launch(f"unfolded_{task}", **arguments)


@implements(Convolve)
def _convolve(kernel: Convolve, *tensors: Tensor | None) -> Launch:
    arrays = named("source w scale shift residual gate result", tensors)
    settings = {name: getattr(kernel, name) for name in ("transposed", "relu", "capped", "panel")}
    if kernel.bf16:
        return Launch("bf16_convolution", **kernel.geometry.arguments(), **settings, **arrays)
    if not kernel.transposed and arrays["gate"] is None and is_single_gemm(kernel.geometry):
        return Launch("gemm_convolution", **kernel.geometry.arguments(), **settings, **arrays)
    return _launch("convolution", kernel.geometry, **settings, **arrays)


@implements(Separable)
def _separable(kernel: Separable, source: Tensor, *tensors: Any) -> Launch:
    *weights, residual, result = tensors
    arguments: dict[str, Any] = kernel.depthwise.geometry.arguments()
    for index, stage in enumerate(("expand", "depthwise", "project")):
        part = getattr(kernel, stage)
        activation = part.activation if part else "none"
        arrays = named(f"{stage}_w {stage}_scale {stage}_shift", weights[3 * index : 3 * index + 3])
        arguments |= arrays | {f"{stage}_activation": ACTIVATION_CODES[activation]}
        arguments[f"{stage}_panel"] = part.panel if part else 0
    ends = {"inputs": source.shape[3], "outputs": result.shape[3]}
    return Launch(
        "separable_convolution", **arguments, **ends, source=source, residual=residual, result=result
    )


@implements(ConvolveFilterGradient)
def _filter_gradient(kernel: ConvolveFilterGradient, x: Tensor, dy: Tensor, dw: Tensor) -> Launch:
    if kernel.bf16:
        return Launch("bf16_filter_gradient", **kernel.geometry.arguments(), x=x, dy=dy, dw=dw)
    return _launch("filter_gradient", kernel.geometry, x=x, dy=dy, dw=dw)
