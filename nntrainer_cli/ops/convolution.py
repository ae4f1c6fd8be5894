"""Two-dimensional convolution, its transpose and its filter gradient: each is a gradient of the others.

Images are (batch, channels, height, width). The NumPy bodies unfold one sample at a time into columns of
shape (channels, kernel height, kernel width, output height, output width) and multiply those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.bf16 import OfRounded, convolution_gains
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor
from nntrainer_cli.ops.window import Padding, Pair, Window


@dataclass(frozen=True)
class Convolution(Kernel):
    """The settings of all three kernels. The filter is (filters, channels / groups, rows, columns)."""

    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def settings(self) -> tuple[Pair, Padding, Pair, int]:
        return self.stride, self.padding, self.dilation, self.groups

    def _gains(self, filter_shape: Shape, transposed: bool = False) -> bool:
        filters, channels = filter_shape[:2]
        return convolution_gains(self.window(filter_shape), channels, filters, self.groups, transposed)

    def in_bf16(self) -> Kernel:
        return OfRounded(self)

    def window(self, filter_shape: Shape) -> Window:
        return Window((filter_shape[2], filter_shape[3]), self.stride, self.padding, self.dilation)

    def _columns(self, w: Shape, y: Shape) -> Shape:
        return (w[1] * self.groups, *w[2:], *y[2:])

    def _unfold(self, image: Array, w: Shape, columns: Array) -> Array:
        """Fill the columns, whose padded cells already hold zero, and view them as a matrix per group."""
        for tap in self.window(w).taps(*image.shape[1:]):
            columns[:, tap.row, tap.column][tap.outputs] = image[tap.pixels]
        return columns.reshape(self.groups, math.prod(w[1:]), -1)

    def _by_group(self, array: Array) -> Array:
        """A filter or one sample of the output, as (groups, filters of a group, the rest)."""
        return array.reshape(self.groups, len(array) // self.groups, -1)


class Conv2d(Convolution):
    """y[n, f, i, j] = bias[f] + sum of w[f, c, r, s] x[n, c, i stride + r dilation - top, likewise j].

    Takes (x, w, bias or None). The bias may have any shape with one value per filter.
    """

    def outputs(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Sequence[Spec]:
        return [x.like(x.shape[0], w.shape[0], *self.window(w.shape).output_size(*x.shape[2:]))]

    def scratch(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Sequence[Spec]:
        return [x.like(*self._columns(w.shape, self.outputs(x, w, bias)[0].shape))]

    def flops(self, x: Tensor, w: Tensor, bias: Tensor | None) -> int:
        return 2 * math.prod(self.outputs(x, w, bias)[0].shape) * math.prod(w.shape[1:])

    def gains_from_bf16(self, x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
        return self._gains(w.shape)

    def run(self, x: Array, w: Array, bias: Array | None, y: Array, columns: Array) -> None:
        columns.fill(0)
        for image, result in zip(x, y, strict=True):
            np.matmul(self._by_group(w), self._unfold(image, w.shape, columns), out=self._by_group(result))
        if bias is not None:
            y += bias.reshape(-1, 1, 1)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, w, bias = call.inputs
        dx = Conv2dInputGradient(*self.settings, size=x.shape[2:])(dy, w, None)
        dw = Conv2dFilterGradient(*self.settings, size=w.shape[2:])(x, dy)
        return dx, dw, _bias_gradient(dy, bias)


@dataclass(frozen=True, kw_only=True)
class Conv2dInputGradient(Convolution):
    """The transpose of `Conv2d`: takes (dy, w, bias or None) to an image of height and width `size`."""

    size: Pair

    def outputs(self, dy: Tensor, w: Tensor, bias: Tensor | None) -> Sequence[Spec]:
        return [dy.like(dy.shape[0], w.shape[1] * self.groups, *self.size)]

    def scratch(self, dy: Tensor, w: Tensor, bias: Tensor | None) -> Sequence[Spec]:
        return [dy.like(*self._columns(w.shape, dy.shape))]

    def flops(self, dy: Tensor, w: Tensor, bias: Tensor | None) -> int:
        return 2 * dy.size * math.prod(w.shape[1:])

    def gains_from_bf16(self, dy: Tensor, w: Tensor, bias: Tensor | None) -> bool:
        return self._gains(w.shape, transposed=True)

    def run(self, dy: Array, w: Array, bias: Array | None, dx: Array, columns: Array) -> None:
        dx[...] = 0 if bias is None else bias.reshape(-1, 1, 1)
        transposed = self._by_group(w).transpose(0, 2, 1)
        for derivative, image in zip(dy, dx, strict=True):
            np.matmul(transposed, self._by_group(derivative), out=columns.reshape(*transposed.shape[:2], -1))
            for tap in self.window(w.shape).taps(*self.size):
                under = image[tap.pixels]
                under += columns[:, tap.row, tap.column][tap.outputs]

    def gradient(self, call: Call, image: Tensor) -> Gradients:
        source, w, bias = call.inputs
        derivative = Conv2d(*self.settings)(image, w, None)
        dw = Conv2dFilterGradient(*self.settings, size=w.shape[2:])(image, source)
        return derivative, dw, _bias_gradient(image, bias)


@dataclass(frozen=True, kw_only=True)
class Conv2dFilterGradient(Convolution):
    """Takes (x, dy) to the gradient of a filter with `size` rows and columns."""

    size: Pair

    def outputs(self, x: Tensor, dy: Tensor) -> Sequence[Spec]:
        return [x.like(dy.shape[1], x.shape[1] // self.groups, *self.size)]

    def scratch(self, x: Tensor, dy: Tensor) -> Sequence[Spec]:
        (dw,) = self.outputs(x, dy)
        return [x.like(*self._columns(dw.shape, dy.shape)), dw]

    def flops(self, x: Tensor, dy: Tensor) -> int:
        return 2 * dy.size * math.prod(self.size) * x.shape[1] // self.groups

    def gains_from_bf16(self, x: Tensor, dy: Tensor) -> bool:
        return self._gains(self.outputs(x, dy)[0].shape)

    def run(self, x: Array, dy: Array, dw: Array, columns: Array, term: Array) -> None:
        columns.fill(0)
        dw.fill(0)
        for image, derivative in zip(x, dy, strict=True):
            unfolded = self._unfold(image, dw.shape, columns)
            np.matmul(self._by_group(derivative), unfolded.transpose(0, 2, 1), out=self._by_group(term))
            dw += term


@dataclass(frozen=True)
class ChannelSum(Kernel):
    """The sum of each channel over samples and pixels."""

    ignores_zero_rows = True

    def outputs(self, x: Tensor) -> Sequence[Spec]:
        return [x.like(x.shape[1])]

    def run(self, x: Array, total: Array) -> None:
        np.sum(x, axis=(0, 2, 3), out=total)


def _bias_gradient(dy: Tensor, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else ChannelSum()(dy).reshape(*bias.shape)


def conv2d_transpose(x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """Pixel (c, i, j) adds x w[f, c, r, s] to the output at (f, i stride + r dilation - top, likewise j)."""
    size = window.image_size(*x.shape[2:])
    kernel = Conv2dInputGradient(window.stride, window.padding, window.dilation, size=size)
    return kernel(x, Permute((1, 0, 2, 3))(w), bias)
