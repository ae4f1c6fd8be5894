"""Convolution of int8 images (batch, height, width, channels), its transpose, and dense layers as 1 x 1 filters."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.errors import InternalError
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import FULL_RANGE, Bounds, FilterReader, Filters, Int8Kernel, Quantization
from nntrainer_cli.ops.int8_arithmetic import Int8Add
from nntrainer_cli.ops.int8_fixed_point import rescale, split_multiplier
from nntrainer_cli.ops.int8_image import Int8DepthToSpace
from nntrainer_cli.ops.kernel import Composite, Steps
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor
from nntrainer_cli.ops.window import Window

#: The elements of each operand that the NumPy body multiplies at once, unless a single pixel or filter has more.
_OPERAND_SIZE = 2**16
_MAX_FILTER_BLOCK = 32


def create_dense_geometry(row_count: int, input_count: int, unit_count: int) -> Geometry:
    """Return the geometry that treats each of `row_count` rows as an image of one pixel."""
    return Geometry(Window((1, 1)), row_count, (1, 1), input_count, unit_count)


@dataclass(frozen=True)
class Packing:
    """The layout of a convolution's derived constants. An engine subclasses it for the order that its routines read.

    This one is the NumPy body's: the codes as `Filters` has them, and the three rows of `derive_parameters`.
    """

    def get_specs(self, kernel: Int8Convolve) -> Sequence[Spec]:
        return [Spec(kernel.codes_shape, np.int8), Spec((3, kernel.geometry.filters), np.int32)]

    def pack(self, kernel: Int8Convolve, read_filters: FilterReader, *constants: Array) -> None:
        """Write every element of `constants`, reading a few filters at a time."""
        codes, parameters = constants
        for channels, filters in kernel.read_chunks(read_filters):
            codes[channels] = filters.codes
            parameters[:, channels] = kernel.derive_parameters(filters)

    def create_launch(self, kernel: Int8Convolve, *tensors: Any) -> Launch | None:
        """Return the launch that reads this layout, or None for the NumPy body. `tensors` are a call's operands."""
        return None

    def share_scale(self) -> Packing:
        """Return the layout for filters that are known to have one scale."""
        return self


@dataclass(frozen=True)
class Int8Convolve(Int8Kernel):
    """y = rescale(bias + sum of w (x - input zero point)) + output zero point, clamped to `bounds`.

    Takes (x, residual or None, *constants). With `residual`, that kernel then adds y, as its `a`, and that input.
    """

    geometry: Geometry
    input: Quantization
    output: Quantization
    bounds: Bounds = FULL_RANGE
    residual: Int8Add | None = None
    packing: Packing = Packing()
    in_place = ((0, 1),)

    @property
    def codes_shape(self) -> Shape:
        *cells, filter_count = self.geometry.filter_shape
        return (filter_count, *cells)

    def get_constant_specs(self) -> Sequence[Spec]:
        return self.packing.get_specs(self)

    def fill_constants(self, read_filters: FilterReader, *constants: Array) -> None:
        self.packing.pack(self, read_filters, *constants)

    def read_chunks(self, read_filters: FilterReader, multiple: int = 1) -> Iterator[tuple[slice, Filters]]:
        """Yield all output channels in order, in chunks of bounded size that start at a `multiple` of channels."""
        count = multiple * max(1, BLOCK // (multiple * math.prod(self.codes_shape[1:])))
        for start in range(0, self.geometry.filters, count):
            stop = min(start + count, self.geometry.filters)
            yield slice(start, stop), read_filters(start, stop)

    def derive_parameters(self, filters: Filters) -> Array:
        """Return three int32 rows: each filter's bias, multiplier and shift.

        The bias includes the input's zero point, so it is added to the sum of w x, where padding is that zero point.
        """
        bias = filters.bias - self.input.zero_point * filters.codes.sum(axis=(1, 2, 3), dtype=np.int64)
        factors = self.input.scale * filters.scales.astype(np.float64) / self.output.scale
        return np.stack([bias, *split_multiplier(factors)]).astype(np.int32)

    def outputs(self, x: Tensor, *others: Tensor | None) -> list[Spec]:
        return [x.like(*self.geometry.shape(of_x=False))]

    def flops(self, *inputs: Tensor | None) -> int:
        return self.geometry.flops

    def scratch(self, *inputs: Tensor | None) -> list[Spec]:
        """A block of patches and a block of filters for each group, in float64, where their products are exact."""
        groups, depth = self.geometry.groups, math.prod(self.codes_shape[1:])
        max_rows = max(1, _OPERAND_SIZE // (groups * depth))
        filter_count = min(self.geometry.filters // groups, _MAX_FILTER_BLOCK, max_rows)
        pixel_count = self.geometry.batch * math.prod(self.geometry.positions)
        patch_count = min(pixel_count, max(1, BLOCK // (groups * filter_count)), max_rows)
        return [Spec((groups, count, depth), np.float64) for count in (patch_count, filter_count)]

    def _gather_patches(self, x: Array, start: int, patches: Array) -> None:
        """Fill `patches` (groups, pixels, depth) with the windows of the output pixels from `start` on."""
        window, (height, width) = self.geometry.window, self.geometry.image
        groups, count, _ = patches.shape
        pixels = np.arange(start, start + count)
        samples, rows, columns = np.unravel_index(pixels, (len(x), *self.geometry.positions))
        cells = patches.reshape(groups, count, *window.size, -1, copy=False)
        for cell_row, cell_column in np.ndindex(window.size):
            row = rows * window.stride[0] + cell_row * window.dilation[0] - window.padding[0]
            column = columns * window.stride[1] + cell_column * window.dilation[1] - window.padding[2]
            codes = x[samples, row % height, column % width]
            codes[(row < 0) | (row >= height) | (column < 0) | (column >= width)] = self.input.zero_point
            cells[:, :, cell_row, cell_column] = codes.reshape(count, groups, -1).swapaxes(0, 1)

    def run(self, x: Array, residual: Any, *arrays: Array) -> None:
        if type(self.packing) is not Packing:
            raise InternalError(f"the NumPy body of Int8Convolve cannot read {self.packing}")
        codes, parameters, y, patch_block, filter_block = arrays
        groups, filter_step, depth = filter_block.shape
        codes = codes.reshape(groups, -1, depth)
        parameters = parameters.reshape(3, groups, -1)
        x = x.reshape(self.geometry.shape(of_x=True))
        y = y.reshape(-1, *codes.shape[:2])
        for start in range(0, len(y), patch_block.shape[1]):
            patches = patch_block[:, : len(y) - start]
            self._gather_patches(x, start, patches)
            for first in range(0, codes.shape[1], filter_step):
                region = np.s_[start : start + patches.shape[1], :, first : first + filter_step]
                filters = filter_block[:, : codes.shape[1] - first]
                filters[...] = codes[:, first : first + filter_step]
                bias, multiplier, shift = parameters[:, :, first : first + filter_step]
                sums = (patches @ filters.mT).swapaxes(0, 1).astype(np.int64) + bias
                result = np.clip(rescale(sums, multiplier, shift) + self.output.zero_point, *self.bounds)
                if self.residual:
                    result = self.residual.compute_codes(result, residual.reshape(y.shape)[region])
                y[region] = result


@dataclass(frozen=True)
class Int8ConvolveTransposed(Int8Kernel, Composite):
    """The transpose of the convolution of `geometry`, which has one group: it takes that one's y to its x.

    Takes (x, *constants). `Filters` are by this kernel's output channels, and `packing` is that of `convolution`.
    Outputs whose positions are equal modulo the stride (a phase) use the same cells of the filter. So an ordinary
    convolution computes all phases as channels, and these are then spread over the image.
    """

    geometry: Geometry
    input: Quantization
    output: Quantization
    bounds: Bounds = FULL_RANGE
    packing: Packing = Packing()

    def _plan_axis(self, axis: int) -> tuple[int, int, int, int]:
        """Return the size of `convolution`'s filter, its padding before and after, and the outputs to skip."""
        window = self.geometry.window
        stride, before = window.stride[axis], window.padding[2 * axis]
        reach = (window.size[axis] - 1) * window.dilation[axis] // stride
        first, last = min(before // stride, reach), (before + self.geometry.image[axis] - 1) // stride
        after = max(0, last + 1 - self.geometry.positions[axis])
        return reach + 1, reach - first, after, before - first * stride

    @property
    def convolution(self) -> Int8Convolve:
        (rows, top, bottom, _), (columns, left, right, _) = self._plan_axis(0), self._plan_axis(1)
        window = Window((rows, columns), padding=(top, bottom, left, right))
        outer = self.geometry
        filter_count = math.prod(outer.window.stride) * outer.channels
        geometry = Geometry(window, outer.batch, outer.positions, outer.filters, filter_count)
        return Int8Convolve(geometry, self.input, self.output, self.bounds, packing=self.packing)

    @property
    def _depth_to_space(self) -> Int8DepthToSpace:
        start = self._plan_axis(0)[3], self._plan_axis(1)[3]
        return Int8DepthToSpace(self.geometry.window.stride, start, self.geometry.image)

    def get_constant_specs(self) -> Sequence[Spec]:
        return self.convolution.get_constant_specs()

    def fill_constants(self, read_filters: FilterReader, *constants: Array) -> None:
        self.convolution.fill_constants(partial(self._read_phase_filters, read_filters), *constants)

    def _read_phase_filters(self, read_filters: FilterReader, start: int, stop: int) -> Filters:
        """Return filters of `convolution`, whose channels are (row phase, column phase, output channel)."""
        window, channel_count = self.geometry.window, self.geometry.channels
        cell_shape = self.convolution.codes_shape[1:]
        chunks = []
        for phase in range(start // channel_count, math.ceil(stop / channel_count)):
            offset = phase * channel_count
            filters = read_filters(max(start - offset, 0), min(stop - offset, channel_count))
            codes = np.zeros((len(filters.codes), *cell_shape), np.int8)
            for cell in np.ndindex(window.size):
                (row, column), cell_phase = np.divmod(np.multiply(cell, window.dilation), window.stride)
                if np.ravel_multi_index(cell_phase, window.stride) == phase:
                    codes[:, -1 - row, -1 - column] = filters.codes[:, *cell]
            chunks.append(filters._replace(codes=codes))
        return Filters(*map(np.concatenate, zip(*chunks, strict=True)))

    def outputs(self, x: Tensor, *constants: Tensor) -> list[Spec]:
        return [x.like(*self.geometry.shape(of_x=True))]

    def flops(self, *inputs: Tensor) -> int:
        return self.geometry.flops

    def scratch(self, x: Tensor, *constants: Tensor) -> list[Spec]:
        return [*self.convolution.outputs(x), *self.convolution.scratch()]

    def steps(self, x: Tensor, *operands: Tensor) -> Steps:
        *constants, y = operands
        phases = Tensor.new("phases", "scratch", self.convolution.outputs(x)[0])
        return [(self.convolution, (x, None, *constants, phases)), (self._depth_to_space, (phases, y))]

    def run(
        self, x: Array, codes: Array, parameters: Array, y: Array, phases: Array, *scratch: Array
    ) -> None:
        self.convolution.run(x, None, codes, parameters, phases, *scratch)
        self._depth_to_space.run(phases, y)
