"""The roundings of an imported int8 graph, and its weights as codes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nntrainer_cli.config.values import format_quantization
from nntrainer_cli.errors import warn
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.interchange.ir.node import ROUNDING, IrNode, Value
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.tensor import Array, Shape

_REORDERING_TYPES = ("flatten", "reshape", "permute")


def round_layer(layer: IrNode, quantization: tuple[float, int], weight_scales: Array | None = None) -> IrNode:
    """Return a node that rounds the output of `layer` to int8 codes. No idiom looks through it."""
    keys: dict[str, object] = {"quantization": format_quantization(*quantization)}
    return IrNode(f"{layer.name}_int8", ROUNDING, (layer,), layer.dims, keys, weight_scales=weight_scales)


def round_result(x: Value, quantization: tuple[float, int], weight_scales: Array | None = None) -> Value:
    """Return `x`, rounded at the layer that computes it, before the layers that only reorder it."""
    reorderings, layer = [], x.layer
    while layer.type in _REORDERING_TYPES:
        reorderings.append(layer)
        layer = layer.inputs[0]
    source, layer = layer, round_layer(layer, quantization, weight_scales)
    if source.keys == layer.keys:
        return x
    for reordering in reversed(reorderings):
        layer = replace(reordering, inputs=(layer,))
    return Value.of(layer, x.shape)


def is_int8_bias(name: str, weight_scales: Mapping[str, Array]) -> bool:
    """Whether the weight `name` must stay in float64, from which its int32 codes can be recovered."""
    section, _, role = name.rpartition(":")
    return role == "bias" and section in weight_scales


def create_weight_source(
    name: str, shape: Shape, weight_scales: Mapping[str, Array], read_values: WeightSource
) -> WeightSource:
    """Return `read_values` or, for a filter or a matrix whose section is in `weight_scales`, its int8 codes."""
    section, _, role = name.rpartition(":")
    if section not in weight_scales or role == "bias":
        return read_values
    scales, is_filter = weight_scales[section], role == "filter"

    def read_codes(start: int, count: int) -> Array:
        codes = np.empty(count, np.int8)
        for first in range(start, start + count, BLOCK):
            indices = np.arange(first, min(first + BLOCK, start + count))
            channels = indices // math.prod(shape[1:]) if is_filter else indices % len(scales)
            codes[indices - start] = np.rint(read_values(first, len(indices)) / scales[channels])
        return codes.view(np.uint8)

    return Encoded(Encoding("QINT8_AXIS0" if is_filter else "QINT8", shape), lambda: scales, read_codes)


def warn_of_inexact_operators(causes: Sequence[str], path: Path) -> None:
    if causes:
        warn(f"{path}: compute_type = INT8 cannot give this file's codes exactly: {'; '.join(causes)}")
