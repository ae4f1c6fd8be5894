"""GGML's formats whose encoders search for their scales. The conventions are those of `codecs.py`.

Q2_K    16 groups of 16: a 4-bit scale and minimum for each group, 2-bit codes, d, dmin.
        value = d * scale * code - dmin * minimum.
Q4_K    8 groups of 32: d, dmin, a 6-bit scale and minimum for each group, 4-bit codes. The same formula.
Q5_K    the same, with 32 bytes of fifth bits before the codes.
Q3_K    16 groups of 16: the codes' third bits, their low 2, a 6-bit scale for each group, d.
        value = d * (scale - 32) * (code - 4).
Q6_K    16 groups of 16: the codes' low 4 bits, their high 2, an int8 scale for each group, d.
        value = d * scale * (code - 32).
IQ4_NL  the fields of Q4_0. value = d * LEVELS[code].
IQ4_XS  8 groups of 32: d, the high 2 bits of each group's scale, their low 4, the codes as in Q4_0.
        value = d * (scale - 32) * LEVELS[code].
"""

from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.quantization.codecs import (
    Array,
    find_extremes,
    invert_scales,
    join_fields,
    pack_bits,
    read_half,
    unpack_bits,
)
from nntrainer_cli.quantization.scale_search import fit_scales, fit_scales_and_minima

LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
#: The code of the level nearest to x, at the index floor(2 x) + 256.
_NEAREST_CODES = np.searchsorted(LEVELS[1:] + LEVELS[:-1], np.arange(-256, 256), "right").astype(np.uint8)
_NEAREST_LEVELS = LEVELS[_NEAREST_CODES]
_MAX_HALF = 65504


def _round_to_half(scales: Array) -> Array:
    return scales.clip(-_MAX_HALF, _MAX_HALF).astype(np.float16).astype(np.float32)


def _round_centred(middle: int, x: Array) -> Array:
    """In place, to the integers from -middle to middle - 1."""
    rounded: Array = np.rint(x, out=x).clip(-middle, middle - 1, out=x)
    return rounded


def _find_nearest(table: Array, x: Array) -> Array:
    nearest: Array = table.take((x.clip(-128, 127) * 2 + 256).astype(np.int16), mode="clip")
    return nearest


def _quantize_signed_scales(scales: Array, middle: int) -> tuple[Array, Array]:
    """Return d [blocks, 1], and the integer scales from -middle to middle - 1 that it multiplies."""
    unit = _round_to_half(find_extremes(scales) / -middle)
    return unit, _round_centred(middle, scales * invert_scales(unit))


def _quantize_centred(values: Array, middle: int, scale_middle: int) -> tuple[Array, Array, Array]:
    """Return d, the integer scales and the unsigned codes of groups of 16."""
    targets = [-middle, *(-middle - step / 10 for step in range(-9, 10) if step)]
    fitted = fit_scales(values.reshape(-1, 16), targets, partial(_round_centred, middle))
    unit, scales = _quantize_signed_scales(fitted.reshape(-1, 16), scale_middle)
    codes = _round_centred(middle, values.reshape(-1, 16, 16) * invert_scales(unit * scales)[..., None])
    return unit, scales.astype(np.int8), (codes + middle).astype(np.uint8)


def _quantize_affine(values: Array, group_size: int, bits: int, max_scale: int) -> tuple[Array, Array, Array]:
    """Return d and dmin [blocks, 2, 1], the integer scales and minima [blocks, 2, groups], and the codes."""
    max_code, groups = (1 << bits) - 1, values.reshape(len(values), -1, group_size)
    targets = [max_code + step / 10 for step in range(-10 if bits == 4 else -5, 11)]
    fitted = fit_scales_and_minima(values.reshape(-1, group_size), max_code, targets)
    fitted = fitted.reshape(2, len(values), -1).transpose(1, 0, 2)
    units = _round_to_half(fitted.max(axis=2, keepdims=True) / max_scale)
    factors = np.rint(fitted * invert_scales(units)).clip(0, max_scale).astype(np.uint8, order="C")
    scales, minima = (units * factors).transpose(1, 0, 2)[..., None]
    codes = np.rint((groups + minima) * invert_scales(scales)).clip(0, max_code).astype(np.uint8)
    return np.ascontiguousarray(units), factors, codes


def encode_q2_k(values: Array) -> Array:
    units, factors, codes = _quantize_affine(values, 16, 2, 15)
    return join_fields(pack_bits(factors, 4, 16), pack_bits(codes, 2, 32), units)


def decode_q2_k(blocks: Array) -> Any:
    scales = read_half(blocks, 80) * (blocks[:, :16] & 15)
    minima = read_half(blocks, 82) * (blocks[:, :16] >> 4)
    return unpack_bits(blocks[:, 16:80], 2, 32).reshape(-1, 16, 16) * scales[..., None] - minima[..., None]


def encode_q3_k(values: Array) -> Array:
    unit, scales, codes = _quantize_centred(values, 4, 32)
    scales += 32
    scale_fields = pack_bits(scales, 4, 8), pack_bits(scales >> 4, 2, 4)
    return join_fields(pack_bits(codes >> 2, 1, 32), pack_bits(codes, 2, 32), *scale_fields, unit)


def decode_q3_k(blocks: Array) -> Any:
    codes = unpack_bits(blocks[:, 32:96], 2, 32) | unpack_bits(blocks[:, :32], 1, 32) << 2
    factors = unpack_bits(blocks[:, 96:104], 4, 8) | unpack_bits(blocks[:, 104:108], 2, 4) << 4
    scales = read_half(blocks, 108) * (factors - np.float32(32))
    return (codes.reshape(-1, 16, 16) - np.float32(4)) * scales[..., None]


def _encode_k(bits: int, values: Array) -> Array:
    units, factors, codes = _quantize_affine(values, 32, bits, 63)
    first, last = factors[..., :4], factors[..., 4:]
    fifth_bits = [pack_bits(codes >> 4, 1, 32)] if bits == 5 else []
    return join_fields(
        units, first | last >> 4 << 6, pack_bits(last, 4, 4), *fifth_bits, pack_bits(codes, 4, 32)
    )


def _decode_k(bits: int, blocks: Array) -> Any:
    """The first four scales and minima have a byte each, whose top bits are those of the last four."""
    codes = unpack_bits(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= unpack_bits(blocks[:, 16:48], 1, 32) << 4
    first, rest = blocks[:, 4:12], unpack_bits(blocks[:, 12:16], 4, 4)
    factors = np.concatenate([(first & 63).reshape(-1, 2, 4), (rest | first >> 6 << 4).reshape(-1, 2, 4)], 2)
    scales, minima = read_half(blocks, 0) * factors[:, 0], read_half(blocks, 2) * factors[:, 1]
    return codes.reshape(-1, 8, 32) * scales[..., None] - minima[..., None]


encode_q4_k, decode_q4_k = partial(_encode_k, 4), partial(_decode_k, 4)
encode_q5_k, decode_q5_k = partial(_encode_k, 5), partial(_decode_k, 5)


def encode_q6_k(values: Array) -> Array:
    unit, scales, codes = _quantize_centred(values, 32, 128)
    return join_fields(pack_bits(codes, 4, 64), pack_bits(codes >> 4, 2, 32), scales, unit)


def decode_q6_k(blocks: Array) -> Any:
    codes = unpack_bits(blocks[:, :128], 4, 64) | unpack_bits(blocks[:, 128:192], 2, 32) << 4
    scales = read_half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return (codes.reshape(-1, 16, 16) - np.float32(32)) * scales[..., None]


def _fit_level_scales(values: Array) -> Array:
    targets = [127, *range(-134, -119)]
    return fit_scales(values.reshape(-1, 32), targets, partial(_find_nearest, _NEAREST_LEVELS))


def encode_iq4_nl(groups: Array) -> Array:
    scales = _round_to_half(_fit_level_scales(groups))[:, None]
    return join_fields(
        scales, pack_bits(_find_nearest(_NEAREST_CODES, groups * invert_scales(scales)), 4, 16)
    )


def decode_iq4_nl(blocks: Array) -> Any:
    return LEVELS[unpack_bits(blocks[:, 2:], 4, 16)] * read_half(blocks, 0)


def encode_iq4_xs(values: Array) -> Array:
    unit, scales = _quantize_signed_scales(_fit_level_scales(values).reshape(-1, 8), 32)
    codes = _find_nearest(_NEAREST_CODES, values.reshape(-1, 8, 32) * invert_scales(unit * scales)[..., None])
    factors = (scales + 32).astype(np.uint8)
    return join_fields(unit, pack_bits(factors >> 4, 2, 1), pack_bits(factors, 4, 1), pack_bits(codes, 4, 16))


def decode_iq4_xs(blocks: Array) -> Any:
    factors = unpack_bits(blocks[:, 4:8], 4, 1) | unpack_bits(blocks[:, 2:4], 2, 1) << 4
    scales = read_half(blocks, 0) * (factors - np.float32(32))
    return LEVELS[unpack_bits(blocks[:, 8:], 4, 16)].reshape(-1, 8, 32) * scales[..., None]
