"""Reordering groups of a matrix's rows or columns, such as heads, while it is read in chunks.

Group i of the result is group `order[i]` of the matrix. A tensor that is too small for the groups is returned
unchanged, for the check of its shape to report.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

#: The type for a matrix whose quantization blocks span several groups of columns, so that they cannot be kept.
_REQUANTIZED_STORAGE = "Q8_0"


def reorder_rows(tensor: ExternalTensor, order: Sequence[int], group_height: int) -> ExternalTensor:
    """The groups are the last rows. Any rows before them stay as they are."""
    if (first := tensor.shape[0] - len(order) * group_height) < 0:
        return tensor
    moved = (first + group * group_height + row for group in order for row in range(group_height))
    return tensor.rows([*range(first), *moved])


def _create_row_source(read_rows: Callable[[int, int], Array], row_size: int) -> WeightSource:
    """`read_rows` takes the first row and the number of rows."""

    def read(start: int, count: int) -> Array:
        first, skipped = divmod(start, row_size)
        row_count = (skipped + count + row_size - 1) // row_size
        return read_rows(first, row_count).reshape(-1)[skipped : skipped + count]

    return read


def _reorder_within_rows(read: WeightSource, row_size: int, order: Sequence[int]) -> WeightSource:
    def read_rows(first: int, row_count: int) -> Array:
        groups = read(first * row_size, row_count * row_size).reshape(row_count, len(order), -1)
        return np.take(groups, order, axis=1)

    return _create_row_source(read_rows, row_size)


def reorder_columns(tensor: ExternalTensor, order: Sequence[int], group_width: int) -> ExternalTensor:
    """An encoded matrix keeps its codes if each group is whole blocks."""
    source, width = tensor.source, len(order) * group_width
    if tensor.shape[1:] != (width,):
        return tensor
    values = _reorder_within_rows(source, width, order)
    if not isinstance(source, Encoded) or source.encoding.scale_count:
        return ExternalTensor(tensor.shape, values)
    if group_width % source.encoding.type.block_size == 0:
        encoding = source.encoding
        codes = _reorder_within_rows(source.codes, encoding.code_bytes // tensor.shape[0], order)
    else:
        encoding, kind = (
            Encoding(_REQUANTIZED_STORAGE, tensor.shape),
            QUANTIZATION_TYPES[_REQUANTIZED_STORAGE],
        )

        def encode_rows(first: int, row_count: int) -> Array:
            return kind.encode(values(first * width, row_count * width).reshape(-1, kind.block_size))

        codes = _create_row_source(encode_rows, encoding.code_bytes // tensor.shape[0])
    return ExternalTensor(tensor.shape, Encoded(encoding, source.scales, codes, source.origin))
