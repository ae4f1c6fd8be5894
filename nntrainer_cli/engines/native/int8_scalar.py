"""The packed weights and the launches of the int8 convolutions without vectors (csrc/int8_scalar*.c)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import FilterReader
from nntrainer_cli.ops.int8_arithmetic import Int8Add
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing
from nntrainer_cli.ops.int8_fixed_point import split_multiplier
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.window import Window

#: As in csrc/int8_microkernels.h.
_TILE_PIXELS = 4
#: The scratch for each code of a patch, and for each filter if the window has several bands.
_SCRATCH_BYTES_PER_CODE, _SCRATCH_BYTES_PER_FILTER = 2 * _TILE_PIXELS + 1, 4 * _TILE_PIXELS
#: A window whose patches take more is split into bands.
_MAX_PATCH_BYTES = 3 << 10


def _encode_factors(multiplier: Any, shift: Any) -> Any:
    """Return `Factor`s of csrc/int8_scalar.h, along a new last axis. A factor of 0 shifts every bit out."""
    right_shift = np.where(multiplier, -1 - shift, 31)
    return np.stack([2 * np.maximum(multiplier, 2**30), right_shift], axis=-1).astype(np.int32)


def _is_depthwise(geometry: Geometry) -> bool:
    return geometry.groups == geometry.channels > 1


def _split_window(geometry: Geometry) -> tuple[Geometry, int]:
    """Return a geometry with the same bytes in x, y and the filters, and the number of bands of its window's rows."""
    patch_bytes = _SCRATCH_BYTES_PER_CODE * math.prod(geometry.filter_shape[:-1])
    if patch_bytes <= _MAX_PATCH_BYTES or _is_depthwise(geometry):
        return geometry, 1
    split, window = geometry, geometry.window
    if geometry.image[0] == geometry.positions[0] == window.size[0] == 1 and not window.padding[0]:
        size, stride, dilation = ((pair[1], 1) for pair in (window.size, window.stride, window.dilation))
        window = Window(size, stride, (*window.padding[2:], 0, 0), dilation)
        split = replace(geometry, window=window, image=(geometry.image[1], 1))
    row_count, totals_bytes = window.size[0], _SCRATCH_BYTES_PER_FILTER * geometry.filters // geometry.groups
    counts = (count for count in range(2, row_count) if row_count % count == 0)
    band_count = next((count for count in counts if patch_bytes / count <= _MAX_PATCH_BYTES), row_count)
    return (split, band_count) if patch_bytes / band_count + totals_bytes < patch_bytes else (geometry, 1)


def _pad_to(array: Array, *shape: int) -> Array:
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _pack_pairs(codes: Array, bias: Array, pairs: Array) -> None:
    """Write `FilterPair`s, a row of `pairs` each, from `codes` (filters, depth)."""
    count, quad_count = len(pairs), pairs.shape[1] // 2 - 1
    pairs[:, :2] = _pad_to(bias, 2 * count).reshape(count, 2)
    quads = _pad_to(codes, 2 * count, 4 * quad_count).reshape(count, 2, quad_count, 2, 2)
    pairs[:, 2:].view(np.int8)[...] = quads.transpose(0, 2, 4, 3, 1).reshape(count, -1)


def _pack_quads(codes: Array, bias: Array, quads: Array) -> None:
    """Write `FilterQuad`s, a row of `quads` each, from `codes` (filters, taps)."""
    count, weights = len(quads), quads[:, 4:].view(np.int16)
    quads[:, :4] = _pad_to(bias, 4 * count).reshape(count, 4)
    taps = _pad_to(codes, 4 * count, weights.shape[1] // 4).reshape(count, 4, -1)
    weights[:, :4] = taps[..., 0]
    weights[:, 4:] = taps[..., 1:].reshape(count, 4, -1, 2).swapaxes(1, 2).reshape(count, -1)


def can_add_residual(addition: Int8Add) -> bool:
    """Whether the epilogue performs `addition`. It does unless the sum's scale is 2^-18 of a term's, or less."""
    return not addition.subtract and split_multiplier(addition.output_factor)[1] < 0


def _get_residual_arguments(addition: Int8Add) -> dict[str, int]:
    minor, major = sorted((addition.a, addition.b))
    if minor.scale == major.scale:
        minor_factor = [0, 0]  # a multiplier of 2^31 and a shift of -1, which give exactly 1/2
    else:
        minor_factor = _encode_factors(*split_multiplier(minor.scale / (2 * major.scale))).tolist()
    factor = _encode_factors(*split_multiplier(addition.output_factor)).tolist()
    return {
        "residual_is_major": major == addition.b,
        "major_zero_point": major.zero_point,
        "minor_zero_point": minor.zero_point,
        "sum_zero_point": addition.output.zero_point,
        **dict(zip(("sum_low", "sum_high"), addition.bounds, strict=True)),
        **dict(zip(("minor_multiplier", "minor_right_shift"), minor_factor, strict=True)),
        **dict(zip(("sum_multiplier", "sum_right_shift"), factor, strict=True)),
    }


def compute_overlap_distance(kernel: Int8Convolve) -> int:
    """Return how many bytes below x the output must start. That also holds for any smaller batch.

    While the routine reads the window of a pixel, it has written those before it, and perhaps part of its tile.
    """
    geometry, window = kernel.geometry, kernel.geometry.window
    x_bytes, y_bytes = (math.prod(geometry.shape(of_x=of_x)) for of_x in (True, False))
    growth_bytes = y_bytes - x_bytes
    distance = max(0, growth_bytes - growth_bytes // geometry.batch)
    if not kernel.residual:  # with one, a tile is written only when it is complete
        is_dense = geometry.positions == window.size == (1, 1)
        distance += geometry.filters * (_TILE_PIXELS if geometry.groups > 1 else is_dense)
    x_steps = geometry.image[1] * geometry.channels, geometry.channels
    y_steps = geometry.positions[1] * geometry.filters, geometry.filters
    for axis, count in enumerate(geometry.positions):
        indices = np.arange(count)
        first_cells = np.maximum(indices * window.stride[axis] - window.padding[2 * axis], 0)
        distance += int((indices * y_steps[axis] - first_cells * x_steps[axis]).max())
    if distance <= growth_bytes and not kernel.residual:
        return -x_bytes  # anywhere, since the routine first moves x to the end of y
    return min(max(distance, growth_bytes), y_bytes)


@dataclass(frozen=True)
class ScalarPacking(Packing):
    """The weights with their biases, as in csrc/int8_microkernels.h, and the factors that rescale the sums."""

    #: Whether all filters have one scale, so that one factor is stored.
    shares_factor: bool = False

    def get_specs(self, kernel: Int8Convolve) -> Sequence[Spec]:
        geometry, depth = kernel.geometry, math.prod(kernel.codes_shape[1:])
        if _is_depthwise(geometry):
            shape = 1, 1, math.ceil(geometry.filters / 4), 6 + 4 * max(1, depth // 2)
        else:
            pair_count, band_count = (
                math.ceil(geometry.filters // geometry.groups / 2),
                _split_window(geometry)[1],
            )
            shape = geometry.groups, band_count, pair_count, 2 + 2 * math.ceil(depth // band_count / 4)
        return [Spec(shape, np.int32), Spec((1 if self.shares_factor else geometry.filters, 2), np.int32)]

    def pack(self, kernel: Int8Convolve, read_filters: FilterReader, *constants: Array) -> None:
        """The weights are (groups, bands from the bottom up, records, words). The first band has the biases."""
        weights, factors = constants
        pack_records, record_filters = (
            (_pack_quads, 4) if _is_depthwise(kernel.geometry) else (_pack_pairs, 2)
        )
        group_count, band_count, record_count, _ = weights.shape
        group_filters, step = kernel.geometry.filters // group_count, max(1, BLOCK // weights[0, :, 0].nbytes)
        for group in range(group_count):
            for record in range(0, record_count, step):
                start = group * group_filters + record * record_filters
                stop = min(start + step * record_filters, (group + 1) * group_filters)
                filters = read_filters(start, stop)
                bias, multiplier, shift = kernel.derive_parameters(filters)
                codes = filters.codes.reshape(stop - start, band_count, -1)
                for band, records in enumerate(weights[group, :, record : record + step]):
                    pack_records(codes[:, -1 - band], bias * (band == 0), records)
                stored = factors[start:stop]
                stored[...] = _encode_factors(multiplier, shift)[: len(stored)]

    def share_scale(self) -> Packing:
        return ScalarPacking(shares_factor=True)

    def create_launch(self, kernel: Int8Convolve, *tensors: Tensor | None) -> Launch:
        geometry, band_count = _split_window(kernel.geometry)
        routine, sizes = "int8_scalar_depthwise", geometry.arguments()
        if not _is_depthwise(geometry):
            routine = "int8_scalar_convolution"
            sizes |= {"band_count": band_count, "rows": sizes["rows"] // band_count}
        launch = Launch(
            routine,
            **sizes,
            **(_get_residual_arguments(kernel.residual) if kernel.residual else {}),
            x_zero_point=kernel.input.zero_point,
            zero_point=kernel.output.zero_point,
            low=kernel.bounds[0],
            high=kernel.bounds[1],
            factor_stride=int(not self.shares_factor),
            **named("x residual weights factors y", tensors),
        )
        return launch.allow_overlap("y", "x", compute_overlap_distance(kernel)).allow_overlap(
            "y", "residual", 0
        )
