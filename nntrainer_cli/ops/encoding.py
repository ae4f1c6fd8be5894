"""A whole weight in a storage type: its size, and encoding and decoding it in chunks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES, RECORDED_TYPES, QuantizationType

#: Bytes that are copied and checked at once.
_CHUNK_BYTES = 72 << 10
_NO_SCALES = np.empty(0, np.float32)

#: Gives the flat pieces of a tensor's values, afresh each time that it is called.
Values = Callable[[], Iterable[Array]]


@dataclass(frozen=True)
class Encoding:
    """In the arena a weight is a flat uint8 tensor: the channel scales, if any, then the codes."""

    storage: str
    shape: Shape

    @property
    def type(self) -> QuantizationType:
        return RECORDED_TYPES.get(self.storage) or QUANTIZATION_TYPES[self.storage]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale_count(self) -> int:
        return 0 if self.type.scale_axis is None else self.shape[self.type.scale_axis]

    @property
    def has_rows_of_blocks(self) -> bool:
        """Whether the type has blocks, and none runs from one row into the next."""
        return self.type.block_size > 1 and self.shape[-1] % self.type.block_size == 0

    @property
    def code_bytes(self) -> int:
        return -(-self.size // self.type.block_size) * self.type.block_bytes

    @property
    def size_bytes(self) -> int:
        return 4 * self.scale_count + self.code_bytes

    def can_split(self, part_count: int) -> bool:
        """Whether each of `part_count` equal parts of the values is a byte range of its own."""
        return not self.scale_count and self.size // part_count % self.type.block_size == 0

    def split(self, packed: Array) -> tuple[Array, Array]:
        """Views of the scales and of the codes."""
        return packed[: 4 * self.scale_count].view(np.float32), packed[4 * self.scale_count :]

    def over(self, packed: Array, origin: str = "") -> Encoded:
        scales, codes = self.split(packed)
        return self.wrap(codes, scales, origin)

    def wrap(self, codes: Array, scales: Array, origin: str = "") -> Encoded:
        """`codes` has one-byte elements, in declared order. A single one of `scales` serves all channels."""
        flat = codes.reshape(-1).view(np.uint8)
        scales = np.broadcast_to(np.asarray(scales, np.float32).reshape(-1), self.scale_count)
        return Encoded(self, lambda: scales, lambda start, count: flat[start : start + count], origin)

    def wrap_reader(self, read_bytes: Callable[[int, int], Array], origin: str) -> Encoded:
        """`read_bytes(start, count)` gives the bytes as they lie in the arena."""
        scale_bytes = 4 * self.scale_count
        return Encoded(
            self,
            lambda: read_bytes(0, scale_bytes).view(np.float32),
            lambda start, count: read_bytes(scale_bytes + start, count),
            origin,
        )

    def has_bytes_of(self, other: Encoding) -> bool:
        return (other.storage, other.scale_count) == (self.storage, self.scale_count)

    def encode(self, values: Values, origin: str) -> tuple[Array, Iterator[Array]]:
        """The scales, and the codes in pieces. Values that are in this encoding already keep their bytes."""
        given = values()
        if isinstance(given, Encoded) and self.has_bytes_of(given.encoding):
            return given.checked_scales(), given.checked_codes()
        _require(self.type.scale_axis != 0, origin, "floats where int8 codes are needed")
        if self.scale_count:
            scales = _column_scales(_regroup(given, self.scale_count))
            _require(np.isfinite(scales).all(), origin, "a NaN or an infinity")
            divisors = np.where(scales > 0, scales, 1)
            rows = _regroup(values(), self.scale_count)
            return scales, (self.type.encode(x / divisors) for x in rows)
        return _NO_SCALES, (
            self._encode_blocks(blocks, origin) for blocks in _regroup(given, self.type.block_size)
        )

    def _encode_blocks(self, blocks: Array, origin: str) -> Array:
        largest, limit = np.abs(blocks).max(), self.type.max_value
        _require(largest <= limit, origin, f"{largest:g}, and {self.storage} ends at {limit:.9g}")
        return self.type.encode(blocks)


@dataclass(frozen=True)
class Encoded:
    """An encoded tensor, in memory or in a file. Call it for a range of values, or iterate over all of them."""

    encoding: Encoding
    scales: Callable[[], Array]
    #: Gives so many bytes of the codes, from an offset on.
    codes: Callable[[int, int], Array]
    #: Names the tensor in the message about a NaN. Empty where the bytes were checked before.
    origin: str = ""
    #: Fills an array with the codes from an offset on, unchecked, where that is faster than by way of `codes`.
    read_codes: Callable[[Array, int], None] | None = None

    def __call__(self, start: int, count: int) -> Array:
        block_size, block_bytes = self.encoding.type.block_size, self.encoding.type.block_bytes
        first, end = start // block_size, -(-(start + count) // block_size)
        codes = self._checked(self.codes(first * block_bytes, (end - first) * block_bytes))
        values = self.encoding.type.decode(codes.reshape(-1, block_bytes)).reshape(-1)
        if self.encoding.type.scale_axis == 0:
            channel_size = self.encoding.size // self.encoding.scale_count
            values *= self.checked_scales()[np.arange(start, start + count) // channel_size]
        elif self.encoding.scale_count:
            scales = self.checked_scales()
            column = start % len(scales)
            if column + count > len(scales):
                scales = np.tile(scales, -(-(column + count) // len(scales)))
            values *= scales[column : column + count]
        return values[start - first * block_size :][:count]

    def __iter__(self) -> Iterator[Array]:
        size = self.encoding.size
        return (self(start, min(BLOCK, size - start)) for start in range(0, size, BLOCK))

    def iterate_bytes(self) -> Iterator[Array]:
        """Yield the bytes as they lie in the arena, in chunks."""
        yield np.ascontiguousarray(self.checked_scales()).view(np.uint8)
        yield from self.checked_codes()

    def checked_scales(self) -> Array:
        scales = self.scales()
        if self.origin:
            limit = np.finfo(np.float32).max / 127
            _require((np.abs(scales) <= limit).all(), self.origin, "a scale that is not finite")
        return scales

    def checked_codes(self) -> Iterator[Array]:
        total, block_bytes = self.encoding.code_bytes, self.encoding.type.block_bytes
        step = _CHUNK_BYTES // block_bytes * block_bytes
        return (self._checked(self.codes(at, min(step, total - at))) for at in range(0, total, step))

    def _checked(self, codes: Array) -> Array:
        kind = self.encoding.type
        if self.origin and kind.float16_fields:
            halves = codes.view("<u2").reshape(-1, kind.block_bytes // 2)[:, kind.float16_fields]
            _require(
                (halves & 0x7FFF).max(initial=0) < kind.infinity_bits, self.origin, "a NaN or an infinity"
            )
        return codes


def _require(holds: object, origin: str, what: str) -> None:
    if not holds:
        raise InputError(f"{origin} holds {what}")


def _regroup(chunks: Iterable[Array], width: int) -> Iterator[Array]:
    """The same values as float32 matrices of that width, the last row filled up with zeros."""
    rest = _NO_SCALES
    for chunk in chunks:
        joined = np.concatenate((rest, chunk), dtype=np.float32)
        whole = len(joined) // width * width
        rest = joined[whole:]
        if whole:
            yield joined[:whole].reshape(-1, width)
    if len(rest):
        yield np.pad(rest, (0, width - len(rest)))[None]


def _column_scales(chunks: Iterator[Array]) -> Array:
    largest = np.abs(next(chunks)).max(axis=0)
    for rows in chunks:
        np.maximum(largest, np.abs(rows).max(axis=0), out=largest)
    scales: Array = largest / np.float32(127)
    return scales
