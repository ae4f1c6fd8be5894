"""Encoding float32 values [blocks, block_size] as flat bytes, and decoding bytes [blocks, block_bytes].

GGML's block formats are byte for byte as a GGUF file holds them. `d` and `dmin` are float16.

Q8_0  32 values: d, 32 int8 codes. value = d * code.
Q4_0  32 values: d, 16 bytes, of which byte j has the codes j (low half) and j + 16. value = d * (code - 8).
Q5_0  the same, with 32 fifth bits after d. value = d * (code - 16).
Q4_1  32 values: d, a float16 offset, the codes of Q4_0. value = d * code + offset.
Q5_1  the same, with 32 fifth bits after the offset.

The other block formats are in `k_quants.py`.
"""

from typing import Any

import numpy as np

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]


def encode_as(dtype: str, values: Array) -> Array:
    return values.astype(dtype).reshape(-1).view(np.uint8)


def decode_as(dtype: str, blocks: Array) -> Array:
    return blocks.view(dtype).astype(np.float32)


def encode_bf16(values: Array) -> Array:
    """The upper half of each float32, rounded to the nearest, ties to even."""
    bits = values.view(np.uint32)
    return encode_as("<u2", bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def decode_bf16(blocks: Array) -> Array:
    return (blocks.view("<u2").astype(np.uint32) << 16).view(np.float32)


def encode_int8(values: Array) -> Array:
    """`values` are already divided by their scales."""
    return encode_as("i1", np.rint(values).clip(-127, 127))


def read_half(blocks: Array, at: int) -> Array:
    return blocks.view("<f2")[:, at // 2, None].astype(np.float32)


def join_fields(*parts: Array) -> Array:
    """Each part has a row for each block. Floats become float16."""
    stored = (part.astype("<f2" if part.dtype.kind == "f" else np.uint8) for part in parts)
    return np.hstack([part.reshape(len(part), -1).view(np.uint8) for part in stored]).reshape(-1)


def unpack_bits(packed: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds 8 / bits runs of codes, the first in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return codes.reshape(len(packed), -1)


def pack_bits(codes: Array, bits: int, run: int) -> Array:
    """The inverse of `unpack_bits`. Higher bits of a code are dropped."""
    if (bits, run) == (1, 1):
        return np.packbits(codes & 1, bitorder="little").reshape(len(codes), -1, 1)
    runs = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits, run) & (1 << bits) - 1
    packed = runs[:, :, 0].copy()
    for index in range(1, 8 // bits):
        packed |= runs[:, :, index] * np.uint8(1 << index * bits)
    return packed


def invert_scales(scales: Array) -> Array:
    inverses: Array = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-38)
    return inverses


def find_extremes(groups: Array) -> Array:
    return np.take_along_axis(groups, np.abs(groups).argmax(axis=-1)[..., None], axis=-1)


def _compute_centred_codes(groups: Array, middle: int) -> tuple[Array, Array]:
    """As in GGML, the value of the largest magnitude gets code 0, and halves round up."""
    scales = find_extremes(groups) / np.float32(-middle)
    codes = (groups * invert_scales(scales) + np.float32(middle + 0.5)).astype(np.uint8)
    return scales, np.minimum(codes, 2 * middle - 1)


def encode_q4_0(groups: Array) -> Array:
    scales, codes = _compute_centred_codes(groups, 8)
    return join_fields(scales, pack_bits(codes, 4, 16))


def decode_q4_0(blocks: Array) -> Any:
    return (unpack_bits(blocks[:, 2:], 4, 16) - np.float32(8)) * read_half(blocks, 0)


def encode_q5_0(groups: Array) -> Array:
    scales, codes = _compute_centred_codes(groups, 16)
    return join_fields(scales, pack_bits(codes >> 4, 1, 1), pack_bits(codes, 4, 16))


def decode_q5_0(blocks: Array) -> Any:
    codes = unpack_bits(blocks[:, 6:], 4, 16) | unpack_bits(blocks[:, 2:6], 1, 1) << 4
    return (codes - np.float32(16)) * read_half(blocks, 0)


def _compute_offset_codes(groups: Array, max_code: int) -> tuple[Array, Array, Array]:
    """The codes span the group's values. As in GGML, halves round up."""
    offsets = groups.min(axis=1, keepdims=True)
    scales = (groups.max(axis=1, keepdims=True) - offsets) / np.float32(max_code)
    codes = ((groups - offsets) * invert_scales(scales) + np.float32(0.5)).astype(np.uint8)
    return scales, offsets, np.minimum(codes, max_code)


def encode_q4_1(groups: Array) -> Array:
    scales, offsets, codes = _compute_offset_codes(groups, 15)
    return join_fields(scales, offsets, pack_bits(codes, 4, 16))


def decode_q4_1(blocks: Array) -> Any:
    return unpack_bits(blocks[:, 4:], 4, 16) * read_half(blocks, 0) + read_half(blocks, 2)


def encode_q5_1(groups: Array) -> Array:
    scales, offsets, codes = _compute_offset_codes(groups, 31)
    return join_fields(scales, offsets, pack_bits(codes >> 4, 1, 1), pack_bits(codes, 4, 16))


def decode_q5_1(blocks: Array) -> Any:
    codes = unpack_bits(blocks[:, 8:], 4, 16) | unpack_bits(blocks[:, 4:8], 1, 1) << 4
    return codes * read_half(blocks, 0) + read_half(blocks, 2)


def encode_q8_0(groups: Array) -> Array:
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    scaled = groups * invert_scales(scales)
    rounded = np.trunc(scaled) + np.trunc(2 * (scaled - np.trunc(scaled)))  # halves away from zero
    return join_fields(scales, rounded.astype(np.int8))


def decode_q8_0(blocks: Array) -> Any:
    return blocks[:, 2:].view(np.int8) * read_half(blocks, 0)
