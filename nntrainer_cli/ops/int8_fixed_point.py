"""TFLite Micro's fixed-point arithmetic, on int64 arrays that hold int32 values.

A number in the format Qn has n integer bits: its value is `raw / 2^(31 - n)`.
"""

import math
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: The nearest number to 1 in Q0.
ONE = 2**31 - 1


def split_multiplier(factor: Array | float) -> tuple[Any, Any]:
    """Return (multiplier, shift) with `factor` = multiplier * 2^(shift - 31), for a float64 that is not negative.

    The multiplier is from 2^30 to 2^31 - 1, and the shift from -31 to 31. Both are 0 for a smaller factor.
    """
    fraction, exponent = np.frexp(np.minimum(factor, ONE))
    multiplier = np.floor(np.ldexp(fraction, 31) + 0.5).astype(np.int64)
    carry = multiplier >> 31
    is_representable = exponent + carry >= -31
    return (multiplier >> carry) * is_representable, (exponent + carry) * is_representable


def get_multiplier_arguments(factor: float, prefix: str = "") -> dict[str, int]:
    """Return the multiplier and the shift of `factor` as launch arguments, whose names start with `prefix`."""
    multiplier, shift = split_multiplier(factor)
    return {f"{prefix}multiplier": int(multiplier), f"{prefix}shift": int(shift)}


def multiply_high(a: Any, b: Any, fraction_bits: int = 31) -> Any:
    """Return a * b / 2^fraction_bits, with halves rounded up."""
    return (a * b + (1 << (fraction_bits - 1))) >> fraction_bits


def shift_rounding(x: Any, bit_count: Any) -> Any:
    """Return x / 2^bit_count, with halves rounded away from zero."""
    return np.sign(x) * ((np.abs(x) + (np.int64(1) << bit_count >> 1)) >> bit_count)


def rescale(x: Array, multiplier: Any, shift: Any) -> Any:
    """Return x * multiplier * 2^(shift - 31), rounded twice. Before the product, x wraps as an int32 does."""
    wrapped = (x.astype(np.int64) << np.maximum(shift, 0)).astype(np.int32).astype(np.int64)
    return shift_rounding(multiply_high(wrapped, multiplier), np.maximum(-shift, 0))


def _to_q0(value: float) -> int:
    return round(value * 2**31)


def compute_exponential(x: Array, integer_bits: int) -> Any:
    """Return e^x in Q0, for x <= 0 with at most 5 `integer_bits`.

    x is split into a remainder in [-1/4, 0), for a Taylor series around -1/8, and multiples of 1/4.
    """
    quarter = 1 << (29 - integer_bits)
    remainder = x % quarter - quarter
    offset = (remainder << integer_bits) + _to_q0(1 / 8)
    square = multiply_high(offset, offset)
    high_terms = shift_rounding(multiply_high(square, square), 2) + multiply_high(square, offset)
    series = offset + shift_rounding(multiply_high(high_terms, _to_q0(1 / 3)) + square, 1)
    centre = _to_q0(math.exp(-1 / 8))
    result = centre + multiply_high(series, centre)
    for bit in range(integer_bits + 2):
        factor = _to_q0(math.exp(-(2**bit) / 4))
        result = np.where((remainder - x) & (quarter << bit), multiply_high(result, factor), result)
    return np.where(x == 0, ONE, result)


def _invert_half_sum(x: Array) -> Any:
    """Return 2 / (1 + x) in Q2, for x >= 0 in Q0, by three steps of Newton's method."""
    denominator = (x + 2**31) >> 1
    estimate = _to_q0(48 / 17 / 4) + multiply_high(denominator, _to_q0(-32 / 17 / 4))
    for _ in range(3):
        estimate += multiply_high(estimate, 2**29 - multiply_high(denominator, estimate)) << 2
    return estimate


def compute_reciprocal(x: Array) -> Any:
    """Return 1 / (1 + x) in Q0, for x >= 0 in Q0."""
    return np.minimum(_invert_half_sum(x) << 1, ONE)


def compute_sigmoid(x: Array) -> Any:
    """Return the sigmoid in Q0, of x in Q4."""
    upper = compute_reciprocal(compute_exponential(-np.abs(x), 4))
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**30)


def compute_tanh(x: Array) -> Any:
    """Return the hyperbolic tangent in Q0, of x in Q4, which is 2 x in Q5."""
    magnitude = (_invert_half_sum(compute_exponential(-np.abs(x), 5)) - 2**29) << 2
    return np.sign(x) * np.minimum(magnitude, ONE)
