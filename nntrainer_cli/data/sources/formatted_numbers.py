"""Converting a column of numbers such as `-$1,200.50`. Python runs for each distinct pattern, not for each cell."""

from functools import lru_cache

import numpy as np

from nntrainer_cli.data.columns import Column, factorize_values
from nntrainer_cli.data.number_format import NumberFormat
from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn, decode_cell
from nntrainer_cli.data.sources.decimals import parse_decimals
from nntrainer_cli.ops.tensor import Array

#: The size of the byte matrix that is converted at a time. It bounds the temporary arrays.
_CHUNK_BYTES = 48 << 10


@lru_cache(maxsize=512)
def _analyze_pattern(pattern: bytes, number_format: NumberFormat) -> tuple[bytes, float]:
    """Return a 1 for each byte of the plain number in `pattern`, and its factor, which is NaN if there is none."""
    plain, factor = number_format.split(decode_cell(pattern)) or ("?", np.nan)
    mask, position = bytearray(len(pattern)), 0
    for character in plain.encode():
        if character == ord("."):  # The decimal mark directly precedes the next digit.
            position = max(pattern.rfind(mark, position, _find_digit(pattern, position)) for mark in b".,")
        else:
            position = pattern.find(character, position)
        if position < 0 or not (character == ord(".") or chr(character).isdigit()):
            return b"", np.nan
        mask[position] = 1
        position += 1
    return bytes(mask), factor


def _find_digit(pattern: bytes, start: int) -> int:
    return next((index for index in range(start, len(pattern)) if pattern[index] in b"0123456789"), start)


def _get_patterns(matrix: Array) -> Array:
    """Replace each digit by 1, except a leading zero and a digit that may belong to a unit, as in `m2`."""
    characters = matrix.ravel()
    is_digit = characters - np.uint8(ord("0")) < 10
    is_replaced = is_digit & (characters != ord("0"))
    is_replaced[1:] |= is_digit[1:] & is_digit[:-1]
    is_replaced[1:] &= (characters[:-1] < ord("A")) | (characters[:-1] > ord("z"))
    return np.where(is_replaced, np.uint8(ord("1")), characters).view(f"S{matrix.shape[1]}")


def _parse_chunk(column: ByteColumn, width: int, number_format: NumberFormat) -> Array:
    matrix = column.to_matrix(width)
    patterns, pattern_ids = factorize_values(_get_patterns(matrix).tolist())
    masks, factors = zip(*(_analyze_pattern(pattern, number_format) for pattern in patterns), strict=True)
    is_kept = np.array(masks, f"S{width}").view(bool).reshape(-1, width)
    lengths = is_kept.sum(axis=1).take(pattern_ids)
    digits = matrix[is_kept.take(pattern_ids, axis=0)].tobytes().replace(b",", b".")
    ends, padding = PADDING_BYTES + lengths.cumsum(), bytes(PADDING_BYTES)
    values = parse_decimals(ByteColumn(padding + digits + padding, ends - lengths, ends), ".")
    values *= np.array(factors).take(pattern_ids)
    values[np.array(list(map(len, patterns))).take(pattern_ids) != column.ends - column.starts] = np.nan
    return values


def parse_formatted_numbers(cells: Column, number_format: NumberFormat) -> Array:
    """Return what `number_format.parse` gives for each cell, or NaN if the cell needs that function."""
    column = ByteColumn.from_cells(cells)
    width = min(PADDING_BYTES, int((column.ends - column.starts).max(initial=0)) + 1)
    values, step = np.empty(len(column)), _CHUNK_BYTES // width
    for start in range(0, len(column), step):
        values[start : start + step] = _parse_chunk(column[start : start + step], width, number_format)
    return values
