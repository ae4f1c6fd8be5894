"""Pooling, means, padding and resizing of int8 tensors. Images are (batch, height, width, channels)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import FULL_RANGE, Bounds, Int8Kernel, Quantization
from nntrainer_cli.ops.int8_fixed_point import rescale, shift_rounding, split_multiplier
from nntrainer_cli.ops.shape import resized
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.window import Pair

#: The fraction bits of a position in bilinear resizing, as in csrc/int8_resize.c.
_POSITION_BITS = 10


@dataclass(frozen=True)
class Int8Pool(Int8Kernel):
    """The maximum or the mean of the cells of each window that lie on the image. `output` is the input's too.

    A mean's halves round away from the code 0. A window that lies wholly in the padding gives the zero point.
    """

    geometry: Geometry
    average: bool
    output: Quantization
    bounds: Bounds = FULL_RANGE

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(*self.geometry.shape(of_x=False))]

    def scratch(self, x: Tensor) -> list[Spec]:
        positions = self.geometry.positions
        return [Spec((self.geometry.channels, *positions), np.int32), Spec(positions, np.int32)]

    def run(self, x: Array, y: Array, totals: Array, counts: Array) -> None:
        combine = np.add if self.average else np.maximum
        taps = list(self.geometry.window.taps(*self.geometry.image))
        counts.fill(0)
        for tap in taps:
            counts[tap.outputs] += 1
        for image, result in zip(x.transpose(0, 3, 1, 2), y, strict=True):
            totals.fill(0 if self.average else FULL_RANGE[0])
            for tap in taps:
                combine(totals[tap.outputs], image[tap.pixels], out=totals[tap.outputs])
            for row, row_counts in enumerate(counts):
                codes = totals[:, row]
                if self.average:
                    codes = np.sign(codes) * ((np.abs(codes) + row_counts // 2) // np.maximum(row_counts, 1))
                result[row] = np.clip(np.where(row_counts, codes, self.output.zero_point), *self.bounds).T


@dataclass(frozen=True)
class Int8Mean(Int8Kernel):
    """The mean along `axis`, which keeps the size 1, or the sum unless `average`."""

    axis: int
    input: Quantization
    output: Quantization
    average: bool = True
    bounds: Bounds = FULL_RANGE
    along_axis = True

    def compute_multiplier(self, count: int) -> Pair:
        """Return the multiplier and the shift for a sum of `count` codes. The division by `count` truncates."""
        multiplier, shift = map(int, split_multiplier(self.input.scale / self.output.scale))
        if not self.average:
            return multiplier, shift
        extra_bits = min(count.bit_length() - 1, 31 + shift)
        return (multiplier << extra_bits) // count, shift - extra_bits

    def outputs(self, x: Tensor) -> list[Spec]:
        return [resized(x, self.axis, 1)]

    def scratch(self, x: Tensor) -> list[Spec]:
        return [Spec(self.outputs(x)[0].shape, np.int32)]

    def run(self, x: Array, y: Array, totals: Array) -> None:
        count = x.shape[self.axis]
        np.sum(x, axis=self.axis, dtype=np.int32, keepdims=True, out=totals)
        for sums, ys in blocks(totals, y):
            steps = rescale(sums - np.int64(count * self.input.zero_point), *self.compute_multiplier(count))
            ys[...] = np.clip(steps + self.output.zero_point, *self.bounds)


@dataclass(frozen=True)
class Int8Pad(Int8Kernel):
    """Surrounds x with `code`. `widths` has the counts before and after, for each axis."""

    widths: tuple[Pair, ...]
    code: int

    def get_interior(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        """Return the region of the output that holds an input of `shape`."""
        return tuple(
            slice(before, before + size) for (before, _), size in zip(self.widths, shape, strict=True)
        )

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(*(size + sum(width) for size, width in zip(x.shape, self.widths, strict=True)))]

    def run(self, x: Array, y: Array) -> None:
        y.fill(self.code)
        y[self.get_interior(x.shape)] = x


@dataclass(frozen=True)
class Int8Upsample(Int8Kernel):
    """Enlarges an image by whole `factors`: it repeats pixels or, if `bilinear`, blends them by their centres."""

    factors: Pair
    bilinear: bool

    def compute_step(self, axis: int, size: int) -> int:
        """Return the distance of neighbouring outputs on an axis of `size` pixels, in 1/1024 of a pixel."""
        output_size = size * self.factors[axis]
        return ((size << _POSITION_BITS) + output_size // 2) // output_size

    def _locate(self, axis: int, size: int) -> tuple[Any, Any, Any]:
        """Return, for each output along `axis`, its two pixels and the second one's weight."""
        step = self.compute_step(axis, size)
        positions = np.arange(size * self.factors[axis]) * step + step // 2 - (1 << _POSITION_BITS - 1)
        first, weights = np.divmod(np.clip(positions, 0, (size - 1) << _POSITION_BITS), 1 << _POSITION_BITS)
        return first, np.minimum(first + 1, size - 1), weights

    def outputs(self, x: Tensor) -> list[Spec]:
        batch, height, width, channels = x.shape
        return [x.like(batch, height * self.factors[0], width * self.factors[1], channels)]

    def run(self, x: Array, y: Array) -> None:
        batch, height, width, channels = x.shape
        if not self.bilinear:
            y.reshape(batch * height, self.factors[0], width, -1, channels)[...] = x.reshape(
                -1, 1, width, 1, channels
            )
            return
        unit = 1 << _POSITION_BITS
        left, right, weights = self._locate(1, width)
        for row, (top, bottom, weight) in enumerate(zip(*self._locate(0, height), strict=True)):
            for image, result in zip(x, y, strict=True):
                line = (image[top] * (unit - weight) + image[bottom] * weight).T
                blend = line[:, left] * (unit - weights) + line[:, right] * weights
                result[row] = shift_rounding(blend, 2 * _POSITION_BITS).T


@dataclass(frozen=True)
class Int8DepthToSpace(Int8Kernel):
    """Spreads channels (factors[0], factors[1], channels) over that many pixels, and keeps `size` from `start` on."""

    factors: Pair
    start: Pair
    size: Pair

    def _get_phases(self, axis: int) -> Iterator[tuple[int, slice, slice]]:
        factor, size = self.factors[axis], self.size[axis]
        for first in range(min(factor, size)):
            pixel, phase = divmod(self.start[axis] + first, factor)
            yield phase, slice(pixel, pixel + len(range(first, size, factor))), slice(first, size, factor)

    def get_regions(self, channels: int) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Return pairs of a region of x and the region of y, of `channels` channels, that it is copied to."""
        for row_phase, x_rows, y_rows in self._get_phases(0):
            for column_phase, x_columns, y_columns in self._get_phases(1):
                first = (row_phase * self.factors[1] + column_phase) * channels
                x_region = slice(None), x_rows, x_columns, slice(first, first + channels)
                yield x_region, (slice(None), y_rows, y_columns, slice(None))

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(x.shape[0], *self.size, x.shape[3] // math.prod(self.factors))]

    def run(self, x: Array, y: Array) -> None:
        for x_region, y_region in self.get_regions(y.shape[3]):
            y[y_region] = x[x_region]
