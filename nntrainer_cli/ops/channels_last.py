"""Convolution and pooling in the layouts that compiled engines use. They stand in for the plain kernels, which
are their reference, so they have no NumPy body.

Filters are (rows, columns, channels / groups, filters). Images are (batch, height, width, channels), or
(batch, channels, height, width) where `planar`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.ops.bf16 import convolution_gains
from nntrainer_cli.ops.convolution import ChannelSum
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Shape, Spec, Tensor
from nntrainer_cli.ops.window import Pair, Window

#: The order of a filter's declared axes in memory.
FILTER_AXES = (2, 3, 1, 0)
#: Of a window whose maximum is taken: a byte holds the number of the winner.
MAX_CELLS = 255
#: Positions among the inputs of `Convolve`. `FusedNormalize` has its residual there too.
RESIDUAL, GATE = 4, 5


@dataclass(frozen=True)
class Geometry:
    """A window sliding over x, of size `image`, to give y."""

    window: Window
    batch: int
    image: Pair
    channels: int
    filters: int
    groups: int = 1
    planar: bool = False

    @property
    def positions(self) -> Pair:
        return self.window.output_size(*self.image)

    def shape(self, *, of_x: bool) -> Shape:
        channels, size = (self.channels, self.image) if of_x else (self.filters, self.positions)
        return (self.batch, channels, *size) if self.planar else (self.batch, *size, channels)

    @property
    def filter_shape(self) -> Shape:
        return (*self.window.size, self.channels // self.groups, self.filters)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.positions) * math.prod(self.filter_shape)

    def gains_from_bf16(self, transposed: bool = False) -> bool:
        return convolution_gains(self.window, self.channels, self.filters, self.groups, transposed)

    def arguments(self) -> dict[str, int]:
        """The sizes under the names that launches give them."""
        pairs = {
            ("height", "width"): self.image,
            ("out_height", "out_width"): self.positions,
            ("rows", "columns"): self.window.size,
            ("stride_y", "stride_x"): self.window.stride,
            ("dilation_y", "dilation_x"): self.window.dilation,
            ("top", "left"): self.window.padding[::2],
            ("batch", "groups"): (self.batch, self.groups),
            ("channels", "filters"): (self.channels, self.filters),
        }
        return {name: value for names, pair in pairs.items() for name, value in zip(names, pair, strict=True)}


@dataclass(frozen=True)
class Convolve(Kernel):
    """relu(convolution * scale + shift + residual) where gate > 0, of (source, w, scale, shift, residual, gate).

    It takes x to y, or y to x if `transposed`. The last four inputs are optional. Gradients are derived while
    there is only a shift; the rest is fused in afterwards.
    """

    geometry: Geometry
    transposed: bool = False
    relu: bool = False
    #: Makes the relu a relu6, and closes the gate from 6 on.
    capped: bool = False
    bf16: bool = False
    #: If not 0, the filter is stored in panels of so many columns.
    panel: int = 0
    in_place = ((0, 4),)
    ignores_zero_rows = True

    def gains_from_bf16(self, *inputs: Tensor | None) -> bool:
        return self.geometry.gains_from_bf16(self.transposed)

    def in_bf16(self) -> Kernel:
        return replace(self, bf16=True)

    @property
    def panel_axis(self) -> int | None:
        return None if self.geometry.groups > 1 or self.geometry.planar or self.transposed else 3

    @property
    def name(self) -> str:
        return "ConvolveTransposed" if self.transposed else "Convolve"

    @property
    def activation(self) -> str:
        return "none" if not self.relu else "relu6" if self.capped else "relu"

    def outputs(self, source: Tensor, *others: Tensor | None) -> list[Spec]:
        return [source.like(*self.geometry.shape(of_x=self.transposed))]

    def flops(self, *inputs: Tensor | None) -> int:
        return self.geometry.flops

    def plain(self, source: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return self(source, w, None, bias, None, None)

    def gradient(self, call: Call, derivative: Tensor) -> Gradients:
        source, w, _, bias, *_ = call.inputs
        # The bias comes first, while the derivative is in the cache.
        by_channel = derivative if self.geometry.planar else derivative.reshape(-1, derivative.shape[3], 1, 1)
        of_bias = bias and ChannelSum()(by_channel).reshape(*bias.shape)
        of_source = replace(self, transposed=not self.transposed).plain(derivative, w)
        x, dy = (derivative, source) if self.transposed else (source, derivative)
        return of_source, ConvolveFilterGradient(self.geometry)(x, dy), None, of_bias


@dataclass(frozen=True)
class ConvolveFilterGradient(Kernel):
    """Takes (x, dy) to dw."""

    geometry: Geometry
    bf16: bool = False
    ignores_zero_rows = True

    def gains_from_bf16(self, *inputs: Tensor | None) -> bool:
        return self.geometry.gains_from_bf16()

    def in_bf16(self) -> Kernel:
        return replace(self, bf16=True)

    def outputs(self, x: Tensor, dy: Tensor) -> list[Spec]:
        return [x.like(*self.geometry.filter_shape)]

    def flops(self, x: Tensor, dy: Tensor) -> int:
        return self.geometry.flops


@dataclass(frozen=True)
class Pool(Kernel):
    """Gives the mean of each window, or its maximum and the winning cell (in a form of the engine's own).

    With `relu` it is the maximum of relu(x), and the winners alone carry the gradient of both.
    """

    geometry: Geometry
    average: bool
    relu: bool = False

    def outputs(self, x: Tensor) -> list[Spec | None]:
        *lines, length = shape = self.geometry.shape(of_x=False)
        return [x.like(*shape), None if self.average else Spec((*lines, -(-length // 16) * 16), np.uint8)]

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        return [PoolGradient(self.geometry)(dy, call.outputs[1])]


@dataclass(frozen=True)
class PoolGradient(Kernel):
    """Takes (dy, winners) to dx. Without winners the pooling was an average."""

    geometry: Geometry

    def outputs(self, dy: Tensor, max_indices: Tensor | None) -> list[Spec]:
        return [dy.like(*self.geometry.shape(of_x=True))]
