"""Convolution, pooling and resizing of channels-last nodes, in float32 or int8.

TFLite's only paddings are VALID and SAME, so any other takes more operators.
"""

import math
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from tflite import Padding

from nntrainer_cli.interchange.tflite.writing.node import (
    INT8,
    LOWEST_FLOAT,
    Node,
    concatenate,
    create_constant,
    create_integers,
    crop,
    pad,
    transpose,
)
from nntrainer_cli.ops.window import Pair, Window


def _get_image_size(x: Node) -> Pair:
    return x.shape[1], x.shape[2]


def _find_padding(window: Window, image: Pair) -> int | None:
    """Return the `Padding` under which `window` has the same positions on `image`, or None."""
    positions, before = window.output_size(*image), window.padding[::2]
    unpadded = replace(window, padding=(0, 0, 0, 0))
    if before == (0, 0) and unpadded.output_size(*image) == positions:
        return int(Padding.VALID)
    same_positions = tuple(
        math.ceil(size / stride) for size, stride in zip(image, window.stride, strict=True)
    )
    covered = unpadded.image_size(*positions)
    same_before = tuple(max(0, total - size) // 2 for total, size in zip(covered, image, strict=True))
    return int(Padding.SAME) if (positions, before) == (same_positions, same_before) else None


def _pad_image(x: Node, padding: tuple[int, ...], fill: float | None = None) -> Node:
    return pad(x, [(0, 0), padding[:2], padding[2:], (0, 0)], fill)


def _get_options(window: Window, padding: int) -> dict[str, Any]:
    return {"Padding": padding, "StrideH": window.stride[0], "StrideW": window.stride[1]}


def convolve(x: Node, filters: Node, bias: Node | None, window: Window) -> Node:
    """`filters` is [filters, rows, columns, channels / groups], which gives the number of groups."""
    filter_count, channel_count = filters.shape[0], x.shape[3]
    shape = x.shape[0], *window.output_size(*_get_image_size(x)), filter_count
    padding = _find_padding(window, _get_image_size(x))
    if padding is None:
        x, padding = _pad_image(x, window.padding), Padding.VALID
    options = _get_options(window, padding)
    options |= {"DilationHFactor": window.dilation[0], "DilationWFactor": window.dilation[1]}
    bias = bias or create_constant(np.zeros(filter_count))
    if filters.shape[3] > 1 or channel_count == 1:
        return x.apply("CONV_2D", filters, bias, shape=shape, **options)
    filters = replace(transpose(filters, (3, 1, 2, 0)), scale_axis=3 * (filters.dtype == INT8))
    options["DepthMultiplier"] = filter_count // channel_count
    return x.apply("DEPTHWISE_CONV_2D", filters, bias, shape=shape, **options)


def convolve_transposed(x: Node, filters: Node, bias: Node, window: Window, image: Pair) -> tuple[Node, Pair]:
    """Return the transpose of the convolution of `window` over `image`, and where `image` starts in that result.

    `filters` is [output channels, rows, columns, input channels]. TFLite has no dilation here, so zeros spread the
    filter. Zeros also extend it to the pixels that no window covers, which get only the bias.
    """
    assert filters.data is not None
    covered = window.image_size(*_get_image_size(x))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window.size, window.dilation, strict=True)]
    rows, columns = (
        spans[axis] + max(0, image[axis] - covered[axis] - window.padding[2 * axis + 1]) for axis in (0, 1)
    )
    spread = np.zeros((filters.shape[0], rows, columns, filters.shape[3]), filters.dtype)
    spread[:, : spans[0] : window.dilation[0], : spans[1] : window.dilation[1]] = filters.data
    filters = replace(filters, shape=spread.shape, data=spread)
    dense_window = replace(window, size=(rows, columns), dilation=(1, 1))
    start, padding = (0, 0), _find_padding(dense_window, image)
    if padding is None or dense_window.output_size(*image) != _get_image_size(x):
        start, padding = (window.padding[0], window.padding[2]), Padding.VALID
        image = Window((rows, columns), window.stride).image_size(*_get_image_size(x))
    shape = x.shape[0], *image, filters.shape[0]
    inputs = create_integers(shape), filters, x, bias
    return Node(shape, x.dtype, "TRANSPOSE_CONV", inputs, _get_options(window, padding)), start


def crop_image(x: Node, start: Pair, image: Pair) -> Node:
    return crop(x, (0, *start, 0), (x.shape[0], *image, x.shape[3]))


class _Run(NamedTuple):
    """Consecutive positions of a window along one axis, which all have `size` cells on the image."""

    start: int
    size: int
    position_count: int


def _find_runs(window: Window, image: Pair, axis: int) -> list[_Run]:
    size, position_count = window.size[axis], window.output_size(*image)[axis]
    starts = [index * window.stride[axis] - window.padding[2 * axis] for index in range(position_count)]
    spans = [(max(start, 0), min(start + size, image[axis]) - max(start, 0)) for start in starts]
    runs = []
    for is_whole, group in groupby(spans, lambda span: span[1] == size):
        members = [_Run(*span, 1) for span in group]
        runs += [members[0]._replace(position_count=len(members))] if is_whole else members
    return runs


def _apply_pooling(x: Node, window: Window, padding: int, average: bool, positions: Pair) -> Node:
    options = _get_options(window, padding) | {"FilterHeight": window.size[0], "FilterWidth": window.size[1]}
    kind = "AVERAGE_POOL_2D" if average else "MAX_POOL_2D"
    return x.apply(kind, shape=(x.shape[0], *positions, x.shape[3]), **options)


def pool(x: Node, window: Window, average: bool) -> Node:
    """Only cells on the image count, so an average over other padding takes an operator for each part of the border."""
    image = _get_image_size(x)
    positions = window.output_size(*image)
    if (padding := _find_padding(window, image)) is not None:
        return _apply_pooling(x, window, padding, average, positions)
    if not average:
        padded = _pad_image(x, window.padding, -128 if x.dtype == INT8 else LOWEST_FLOAT)
        return _apply_pooling(padded, window, Padding.VALID, average, positions)
    row_runs, column_runs = (_find_runs(window, image, axis) for axis in (0, 1))

    def pool_region(rows: _Run, columns: _Run) -> Node:
        part, counts = (
            Window((rows.size, columns.size), window.stride),
            (rows.position_count, columns.position_count),
        )
        region = crop_image(x, (rows.start, columns.start), part.image_size(*counts))
        return _apply_pooling(region, part, Padding.VALID, average, counts)

    strips = [concatenate([pool_region(rows, columns) for columns in column_runs], 2) for rows in row_runs]
    return concatenate(strips, 1)


def resize(x: Node, size: Pair, bilinear: bool) -> Node:
    kind = "RESIZE_BILINEAR" if bilinear else "RESIZE_NEAREST_NEIGHBOR"
    return x.apply(kind, create_integers(size), shape=(x.shape[0], *size, x.shape[3]), HalfPixelCenters=True)
