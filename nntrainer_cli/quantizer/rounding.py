"""Rounding the matrices and the biases of int8 layers to codes, with a scale for each output channel."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.formats.sources import WeightSource, array_source
from nntrainer_cli.graph.int8 import INT8_WEIGHTS
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.ops.int8_rounding import MAX_WEIGHT_CODE
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantizer.editable import LayerSection
from nntrainer_cli.quantizer.markers import MarkedModel, Marker, get_linear_marker

#: Of a bias code, and of the inverse of a channel's multiplier. It leaves the rest of int32 to the sum of products.
_MAX_BIAS_CODE = 2.0**24


def _balance_kernels(values: Array, codes: Array) -> None:
    """Round a few weights of each kernel, a row, the other way, so that its rounding errors add up to almost zero.

    Neighbouring inputs are alike, so that sum is most of the kernel's error. The weights nearest to a tie change.
    """
    errors = codes - values
    excess = np.rint(errors.sum(axis=1))
    signs, rows = np.sign(excess), np.flatnonzero(excess)
    while len(rows):
        columns = (errors[rows] * signs[rows, None]).argmax(axis=1)
        for each in (codes, errors):
            each[rows, columns] -= signs[rows]
        excess[rows] -= signs[rows]
        rows = rows[excess[rows] != 0]


@dataclass(frozen=True, eq=False)
class _RoundedMatrix:
    section: LayerSection
    scales: Array
    #: The weights whose errors are balanced; 1 rounds each to its nearest code.
    kernel_size: int

    def read_codes(self, start: int, count: int) -> Array:
        matrix, size = self.section.matrix, self.kernel_size
        first, end = start - start % size, -(-(start + count) // size) * size
        scales = matrix.expand_channels(self.scales, self.section.output_axis, first, end - first)
        values = (matrix.source(first, end - first) / scales).reshape(-1, size)
        codes: Array = np.rint(values)
        if size > 1:
            _balance_kernels(values, codes)
        codes = codes.reshape(-1)[start - first :][:count].clip(-MAX_WEIGHT_CODE, MAX_WEIGHT_CODE)
        return codes.astype(np.int8).view(np.uint8)

    def create_source(self) -> Encoded:
        encoding = Encoding(INT8_WEIGHTS[self.section.type][1], self.section.matrix.shape)
        return Encoded(encoding, lambda: self.scales, self.read_codes)


def round_weights(
    marked: MarkedModel, quantizations: Mapping[Marker, Quantization], balances_kernels: bool = True
) -> dict[str, WeightSource]:
    """Return the int8 layers' weights by name, as a weight file holds them: codes, and float64 biases."""
    users: defaultdict[Hashable, list[LayerSection]] = defaultdict(list)
    for section in marked.get_matrix_sections():
        users[section.scope].append(section)
    owners = marked.model.get_owners()
    sources: dict[str, WeightSource] = {}
    for scope, sections in users.items():
        first, bias = (
            sections[0],
            next((each.read_bias() for each in sections if "bias" in each.weights), None),
        )
        input_scales = {quantizations[marked.input_markers[each.name]].scale for each in sections}
        output_marker = get_linear_marker(first)
        output_scale = quantizations.get(
            output_marker, quantizations[marked.output_markers[first.name]]
        ).scale
        # A channel whose weights hardly matter gets a larger scale than they need, or its bias would overflow.
        magnitudes = np.maximum(0 if bias is None else np.abs(bias), output_scale)
        min_scales = magnitudes / (min(input_scales) * _MAX_BIAS_CODE)
        scales = np.maximum(first.compute_channel_maxima() / MAX_WEIGHT_CODE, min_scales).astype(np.float32)
        # Each output of a transposed convolution reads only a part of a kernel.
        is_balanced = balances_kernels and first.type != "conv2dtranspose"
        matrix = _RoundedMatrix(first, scales, math.prod(first.matrix.shape[2:]) if is_balanced else 1)
        sources[f"{owners[scope]}:{first.matrix_role}"] = matrix.create_source()
        if bias is not None:
            if len(input_scales) == 1:  # Otherwise each user rounds it to its own codes.
                steps = min(input_scales) * scales.astype(np.float64)
                bias = np.rint(bias / steps) * steps
            sources[f"{owners[scope]}:bias"] = array_source(bias)
    return sources
