"""Pooling of (batch, channels, height, width) images. Padded cells never take part.

A window that lies wholly in the padding gives 0 and passes no gradient.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.window import Padding, Pair, Tap, Window


@dataclass(frozen=True)
class Pooling(Kernel):
    size: Pair
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding)

    @property
    def cell_dtype(self) -> np.dtype[np.unsignedinteger]:
        """Holds the number of a cell of the window, counted row by row from 1; 0 stands for none."""
        return np.dtype(np.uint8 if math.prod(self.size) < 256 else np.uint32)

    def outputs(self, x: Tensor) -> Sequence[Spec]:
        return [x.like(*x.shape[:2], *self.window.output_size(*x.shape[2:]))]

    def _cells(self, image: Array) -> Iterator[tuple[int, Tap]]:
        for tap in self.window.taps(*image.shape[-2:]):
            yield tap.row * self.size[1] + tap.column + 1, tap

    def _count_cells(self, image: Array, counts: Array) -> None:
        counts.fill(0)
        for _, tap in self._cells(image):
            counts[tap.outputs] += 1
        np.maximum(counts, 1, out=counts)


@dataclass(frozen=True, kw_only=True)
class _PoolingGradient(Pooling):
    #: The height and the width of the input of the pooling.
    image: Pair

    def outputs(self, dy: Tensor, *_: Tensor) -> Sequence[Spec]:
        return [dy.like(*dy.shape[:2], *self.image)]


class MaxPool2d(Pooling):
    """Gives the maximum of each window and the cell that holds it: the first in row-major order."""

    def outputs(self, x: Tensor) -> Sequence[Spec]:
        (y,) = super().outputs(x)
        return [y, Spec(y.shape, self.cell_dtype)]

    def scratch(self, x: Tensor) -> Sequence[Spec]:
        return [Spec(self.outputs(x)[0].shape[1:], np.bool_)] * 2

    def run(self, x: Array, y: Array, max_indices: Array, wins: Array, empty: Array) -> None:
        y.fill(-np.inf)
        max_indices.fill(0)
        for image, best, max_index in zip(x, y, max_indices, strict=True):
            for cell, tap in self._cells(image):
                at = tap.outputs
                np.greater(image[tap.pixels], best[at], out=wins[at])
                np.logical_or(wins[at], np.equal(max_index[at], 0, out=empty[at]), out=wins[at])
                np.copyto(max_index[at], cell, where=wins[at])
                np.maximum(best[at], image[tap.pixels], out=best[at])
            np.copyto(best, 0, where=np.equal(max_index, 0, out=empty))

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        return [MaxPool2dGradient(**vars(self), image=call.inputs[0].shape[2:])(dy, call.outputs[1])]


class MaxPool2dGradient(_PoolingGradient):
    def scratch(self, dy: Tensor, max_indices: Tensor) -> Sequence[Spec]:
        return [Spec(dy.shape[1:], np.bool_)]

    def run(self, dy: Array, max_indices: Array, dx: Array, wins: Array) -> None:
        dx.fill(0)
        for derivative, max_index, image in zip(dy, max_indices, dx, strict=True):
            for cell, tap in self._cells(image):
                at, under = tap.outputs, image[tap.pixels]
                np.add(under, derivative[at], out=under, where=np.equal(max_index[at], cell, out=wins[at]))


class AveragePool2d(Pooling):
    """The mean of the cells of each window that lie on the image."""

    def scratch(self, x: Tensor) -> Sequence[Spec]:
        return [x.like(*self.outputs(x)[0].shape[2:])]

    def run(self, x: Array, y: Array, counts: Array) -> None:
        self._count_cells(x, counts)
        y.fill(0)
        for _, tap in self._cells(x):
            total = y[tap.outputs]
            total += x[tap.pixels]
        y /= counts

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [AveragePool2dGradient(**vars(self), image=call.inputs[0].shape[2:])(dy)]


class AveragePool2dGradient(_PoolingGradient):
    def scratch(self, dy: Tensor) -> Sequence[Spec]:
        return [dy.like(*dy.shape[2:]), dy.like(*dy.shape[1:])]

    def run(self, dy: Array, dx: Array, counts: Array, share: Array) -> None:
        self._count_cells(dx, counts)
        dx.fill(0)
        for derivative, image in zip(dy, dx, strict=True):
            np.divide(derivative, counts, out=share)
            for _, tap in self._cells(image):
                under = image[tap.pixels]
                under += share[tap.outputs]


@dataclass(frozen=True)
class _GlobalPooling(Kernel):
    def outputs(self, x: Tensor) -> Sequence[Spec]:
        return [x.like(*x.shape[:2], 1, 1)]


class GlobalAveragePool(_GlobalPooling):
    """The mean of each channel, as (batch, channels, 1, 1)."""

    def run(self, x: Array, y: Array) -> None:
        np.sum(x, axis=(2, 3), keepdims=True, out=y)
        y /= math.prod(x.shape[2:])

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [GlobalAveragePoolGradient(call.inputs[0].shape[2:])(dy)]


@dataclass(frozen=True)
class GlobalAveragePoolGradient(Kernel):
    image: Pair

    def outputs(self, dy: Tensor) -> Sequence[Spec]:
        return [dy.like(*dy.shape[:2], *self.image)]

    def run(self, dy: Array, dx: Array) -> None:
        np.divide(dy, math.prod(self.image), out=dx)


class GlobalMaxPool(_GlobalPooling):
    """The maximum of each channel, as (batch, channels, 1, 1). Equal maxima share the gradient."""

    def run(self, x: Array, y: Array) -> None:
        np.max(x, axis=(2, 3), keepdims=True, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [GlobalMaxPoolGradient()(call.inputs[0], call.outputs[0], dy)]


@dataclass(frozen=True)
class GlobalMaxPoolGradient(Kernel):
    in_place = ((0, 0),)
    needs_exact_inputs = True

    def scratch(self, x: Tensor, y: Tensor, dy: Tensor) -> Sequence[Spec]:
        return [y.spec]

    def run(self, x: Array, y: Array, dy: Array, dx: Array, share: Array) -> None:
        np.equal(x, y, out=dx)
        np.sum(dx, axis=(2, 3), keepdims=True, out=share)
        dx *= np.divide(dy, share, out=share)
