"""The packed filters and the launches of the vector routines for int8 convolution (csrc/int8_panel.h)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import FilterReader
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing, create_dense_geometry
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.window import Pair, Window

#: The weights that a lane multiplies at once.
_QUAD = 4


def _is_depthwise(geometry: Geometry) -> bool:
    return 1 < geometry.groups == geometry.channels == geometry.filters


def _stack_pixels(geometry: Geometry) -> Geometry:
    """Return the same convolution on images of one column, if there is one. Tasks can then split it at any pixel."""
    window, (height, width) = geometry.window, geometry.image
    if window == Window((1, 1)):
        return replace(geometry, batch=1, image=(geometry.batch * height * width, 1))
    if height == window.size[0] == geometry.positions[0] == 1 and window.padding[0] == 0:
        padding = (*window.padding[2:], 0, 0)
        column = Window((window.size[1], 1), (window.stride[1], 1), padding, (window.dilation[1], 1))
        return replace(geometry, window=column, image=(width, 1))
    return geometry


def _get_run_size(geometry: Geometry) -> Pair:
    """Return the rows and columns of the window whose inputs are contiguous in a padded image."""
    window = geometry.window
    if _is_depthwise(geometry):
        return _QUAD, 1  # the routine interleaves these
    if geometry.groups > 1 or window.dilation[1] > 1:
        return 1, 1
    spans_rows = geometry.positions[1] == window.dilation[0] == 1
    return window.size[0] if spans_rows else 1, window.size[1]


def _merge_filters(
    own: Geometry, merged: Geometry, indices: Array, codes: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the indices and the codes of the filters of `merged` that stand for these filters of `own`."""
    if (group_count := own.groups // merged.groups) > 1:
        is_own = (indices // (own.filters // own.groups) % group_count)[:, None] == np.arange(group_count)
        codes = (codes[..., None, :] * is_own[:, None, None, :, None]).reshape(*codes.shape[:3], -1)
    pixel_count, stride = merged.filters // own.filters, own.window.stride[1]
    for pixel in range(pixel_count):
        margins = pixel * stride, (pixel_count - 1 - pixel) * stride
        shifted = np.pad(codes, [(0, 0), (0, 0), margins, (0, 0)]) if pixel_count > 1 else codes
        yield indices + pixel * own.filters, shifted


def _arrange_quads(geometry: Geometry, codes: Array) -> Array:
    """Return `codes` (filters, rows, columns, channels) as (filters, quads), with a quad in each int32."""
    filter_count = len(codes)
    if _is_depthwise(geometry):
        rows, columns = geometry.window.size
        padded = np.zeros((filter_count, math.ceil(rows / _QUAD) * _QUAD, columns), np.int8)
        padded[:, :rows] = codes[..., 0]
        padded = np.ascontiguousarray(padded.reshape(filter_count, -1, _QUAD, columns).swapaxes(2, 3))
    else:
        length = math.prod(_get_run_size(geometry)) * codes.shape[3]
        runs = codes.reshape(filter_count, -1, length)
        padded = np.zeros((*runs.shape[:2], math.ceil(length / _QUAD) * _QUAD), np.int8)
        padded[..., :length] = runs
    return padded.reshape(filter_count, -1).view(np.int32)


@dataclass(frozen=True)
class PanelPacking(Packing):
    """The weights as (vectors, quads, lanes, 4), and the three rows of parameters, with a filter in each lane.

    The filters of each group are padded to whole vectors. The layout is the same with and without dot-product
    instructions, so that a plan holds on any processor of its instruction set.
    """

    lanes: int
    #: False keeps the routines from VNNI and `sdot`, to test and time them as on a processor without those.
    allows_dot_product: bool = True

    @property
    def _input_offset(self) -> int:
        """INPUT_OFFSET of csrc/int8_dot.h."""
        return 128 if self.lanes > 4 else 0

    def _count_merged(self, filter_count: int, part_count: int) -> int:
        """Return the largest divisor of `part_count` for which so many parts of `filter_count` filters fit a vector."""
        counts = range(1, self.lanes // filter_count + 1)
        return max((count for count in counts if part_count % count == 0), default=1)

    def _get_geometry(self, kernel: Int8Convolve) -> Geometry:
        """Return the geometry that the routine computes.

        To fill a vector, several groups become one, or several neighbouring pixels one, with zero weights where a
        filter does not reach.
        """
        geometry, window = kernel.geometry, kernel.geometry.window
        if _is_depthwise(geometry):
            return geometry
        if geometry.groups > 1:
            count = self._count_merged(geometry.filters // geometry.groups, geometry.groups)
            geometry = replace(geometry, groups=geometry.groups // count)
        elif window.dilation[1] == 1 and window.stride[1] <= window.size[1]:
            count = self._count_merged(geometry.filters, geometry.positions[1])
            size = window.size[0], window.size[1] + (count - 1) * window.stride[1]
            window = replace(window, size=size, stride=(window.stride[0], count * window.stride[1]))
            geometry = replace(geometry, window=window, filters=count * geometry.filters)
        return _stack_pixels(geometry)

    def get_specs(self, kernel: Int8Convolve) -> list[Spec]:
        geometry = self._get_geometry(kernel)
        (rows, columns), (run_rows, run_columns) = geometry.window.size, _get_run_size(geometry)
        run_quads = math.ceil(run_rows * run_columns * (geometry.channels // geometry.groups) / _QUAD)
        quad_count = math.ceil(rows / run_rows) * (columns // run_columns) * run_quads
        group_count = 1 if _is_depthwise(geometry) else geometry.groups
        vector_count = group_count * math.ceil(geometry.filters // group_count / self.lanes)
        return [
            Spec((vector_count, quad_count, self.lanes, _QUAD), np.int8),
            Spec((3, vector_count * self.lanes), np.int32),
        ]

    def pack(self, kernel: Int8Convolve, read_filters: FilterReader, *constants: Array) -> None:
        weights, parameters = constants
        weights[...] = parameters[...] = 0
        geometry = self._get_geometry(kernel)
        group_filters = geometry.filters // (1 if _is_depthwise(geometry) else geometry.groups)
        for channels, filters in kernel.read_chunks(read_filters):
            derived = kernel.derive_parameters(filters)
            derived[0] -= self._input_offset * filters.codes.sum(axis=(1, 2, 3), dtype=np.int32)
            indices = np.arange(channels.start, channels.stop)
            for merged_indices, codes in _merge_filters(kernel.geometry, geometry, indices, filters.codes):
                slots = merged_indices + merged_indices // group_filters * (-group_filters % self.lanes)
                weights.view(np.int32)[slots // self.lanes, :, slots % self.lanes, 0] = _arrange_quads(
                    geometry, codes
                )
                parameters[:, slots] = derived

    def create_launch(self, kernel: Int8Convolve, *tensors: Tensor | None) -> Launch:
        geometry = self._get_geometry(kernel)
        arguments = {
            **geometry.arguments(),
            **named("x residual weights parameters y", tensors),
            **named("x_zero_point zero_point", (kernel.input.zero_point, kernel.output.zero_point)),
            **named("low high", kernel.bounds),
            **(kernel.residual.get_arguments() if kernel.residual else {}),
            "allows_dot_product": self.allows_dot_product,
        }
        if _is_depthwise(geometry):
            return Launch("int8_panel_depthwise", **arguments)
        if geometry == create_dense_geometry(1, geometry.channels, geometry.filters) and not kernel.residual:
            return Launch("int8_panel_row", **arguments)
        return Launch(
            "int8_panel_convolution", **arguments, **named("run_rows run_columns", _get_run_size(geometry))
        )
