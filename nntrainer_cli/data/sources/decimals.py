"""Converting a column of plain decimals to float64, with the same bits as `float` and five times its speed."""

import numpy as np

from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.ops.tensor import Array

_MAX_CHARACTERS = 24
#: Powers of ten are exact in float64 up to 1e22, and integers up to 2^53.
POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
MAX_EXACT_INTEGER = 2**53
_HAS_EXTENDED_PRECISION = np.finfo(np.longdouble).nmant in (63, 112)
#: The largest power of ten by which every 64-bit integer can be multiplied within the range of float32.
_MAX_MULTIPLIER_EXPONENT = 19
#: The length of a suffix such as `e-05`, and the stride of the cells that show whether a column has any.
_SUFFIX_BYTES, _PROBE_STRIDE = 4, 31
#: Up to this fraction of the cells, `float` converts those with a suffix faster than all are tested for one.
_RARE_SUFFIX_FRACTION = 0.02


def _join_digits(digits: Array, is_digit: Array) -> tuple[Array, Array]:
    """Return the integer that the digits of each column of `digits` [4 k, n] spell, and whether it fits 64 bits."""
    values, factors = digits * is_digit, is_digit * np.uint8(9) + np.uint8(1)
    for dtype in (np.uint8, np.uint16):  # Two digits, then four, in the narrowest type.
        low_factors = factors[1::2].astype(dtype)
        values, factors = values[::2] * low_factors + values[1::2], factors[::2] * low_factors
    total, fits = values[0].astype(np.uint64), np.ones(values.shape[1], bool)
    for index in range(1, len(values)):
        if index >= 4:
            fits &= total < np.uint64(2**64 - 10**4) // factors[index]
        total *= factors[index]
        total += values[index]
    return total, fits


def _split_exponents(column: ByteColumn) -> tuple[ByteColumn, Array | None]:
    """Return the cells without a suffix such as `e-05`, and each one's exponent, or None if such suffixes are rare."""
    letters = np.frombuffer(column.buffer, np.uint8).take(column.ends[::_PROBE_STRIDE] - _SUFFIX_BYTES)
    if np.count_nonzero(letters | np.uint8(32) == ord("e")) <= _RARE_SUFFIX_FRACTION * len(letters):
        return column, None
    windows = np.ndarray((len(column.buffer) - _SUFFIX_BYTES + 1,), np.uint32, column.buffer, strides=(1,))
    letters, signs, tens, units = windows[column.ends - _SUFFIX_BYTES].view(np.uint8).reshape(-1, 4).T.copy()
    tens, units, is_negative = tens - np.uint8(ord("0")), units - np.uint8(ord("0")), signs == ord("-")
    has_suffix = (letters | np.uint8(32) == ord("e")) & (is_negative | (signs == ord("+")))
    has_suffix &= (np.maximum(tens, units) < 10) & (column.ends - column.starts > _SUFFIX_BYTES)
    exponents = ((tens * np.uint8(10) + units) * has_suffix).astype(np.int16) * (
        1 - 2 * is_negative.view(np.int8)
    )
    return ByteColumn(column.buffer, column.starts, column.ends - _SUFFIX_BYTES * has_suffix), exponents


def _scale_integers(integers: Array, exponents: Array) -> Array:
    """Divide by 10^`exponents` with one rounding, in the precision of `integers`."""
    if exponents.min(initial=0) < 0:
        integers = integers * POWERS_OF_TEN.take(-exponents, mode="clip")
    quotients: Array = integers / POWERS_OF_TEN.take(exponents, mode="clip")
    return quotients


def _scale_long(integers: Array, exponents: Array) -> Array:
    """Scale in extended precision. The result is NaN where rounding a second time could be wrong: at a tie."""
    quotients = _scale_integers(integers.astype(np.longdouble), exponents)
    rounded: Array = quotients.astype(np.float64)
    errors = quotients - rounded
    mirrored = quotients + errors
    rounded[(errors != 0) & (mirrored.astype(np.float64) == mirrored)] = np.nan
    return rounded


def parse_decimals(column: ByteColumn, decimal_mark: str) -> Array:
    """Return the value of each cell such as `-12.5`, and of most such as `1.5e-05`. Any other cell gives NaN.

    The digits make an integer, and one division or multiplication by an exact power of ten rounds correctly.
    """
    column, suffix_exponents = _split_exponents(column)
    buffer = np.frombuffer(column.buffer, np.uint8)
    lengths = np.minimum(column.ends - column.starts, _MAX_CHARACTERS + 1).astype(np.uint8)
    width = min(_MAX_CHARACTERS, (int(lengths.max(initial=1)) + 3) // 4 * 4)
    windows = np.ndarray((len(buffer) - width + 1,), f"V{width}", buffer, strides=(1,))
    # Row j holds the byte of each cell that has `distances[j]` bytes after it.
    characters = windows[column.ends - width].view(np.uint8).reshape(-1, width).T.copy()
    distances = np.arange(width - 1, -1, -1, dtype=np.uint8)[:, None]
    characters *= (distances < lengths).view(np.uint8)
    is_mark = (characters == ord(decimal_mark)).view(np.uint8)
    characters -= np.uint8(ord("0"))
    is_digit = (characters < 10).view(np.uint8)
    digit_counts, mark_counts = is_digit.sum(0, np.uint8), is_mark.sum(0, np.uint8)
    exponents = (is_mark * distances).sum(0, np.uint8)
    if suffix_exponents is not None:
        exponents = exponents - suffix_exponents
    first_bytes = buffer.take(column.starts)
    is_negative = first_bytes == ord("-")

    integers, is_valid = _join_digits(characters, is_digit)
    is_valid &= (digit_counts + mark_counts + is_negative == lengths) & (lengths <= width)
    is_valid &= (digit_counts > 0) & (mark_counts < 2) & (exponents < len(POWERS_OF_TEN))
    is_valid &= exponents >= -_MAX_MULTIPLIER_EXPONENT
    values = _scale_integers(integers.view(np.int64), exponents)
    if width >= 16 and len(long := np.flatnonzero(integers > MAX_EXACT_INTEGER)):
        values[long] = _scale_long(integers[long], exponents[long]) if _HAS_EXTENDED_PRECISION else np.nan
    values *= 1 - 2 * is_negative.view(np.int8)
    if not is_valid.all():
        values[~is_valid] = np.nan
    return values
