"""The RIFF framing of a WAV stream that cannot seek, or whose header lacks its size. libsndfile decodes the samples."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Literal, Self

#: The first four bytes of a WAV stream, and its byte order.
BYTE_ORDERS: dict[bytes, Literal["<", ">"]] = {b"RIFF": "<", b"RF64": "<", b"RIFX": ">"}
#: A program that writes a header to a pipe cannot know the size, and states 0 or at least this many bytes.
_MIN_PLACEHOLDER_BYTES = 0x7F00_0000
_MAX_READ_BYTES = 1 << 15
_PCM_TAG = 1
#: Formats whose blocks decode independently: PCM, MS ADPCM, float, A-law, mu-law, IMA ADPCM and extensible.
_STATELESS_TAGS = (_PCM_TAG, 2, 3, 6, 7, 0x11, 0xFFFE)


def _read_exactly(stream: IO[bytes], size_bytes: int) -> bytes:
    if len(content := stream.read(size_bytes)) < size_bytes:
        raise ValueError("it ends before the 'data' chunk")
    return content


@dataclass(frozen=True)
class WavHeader:
    byte_order: Literal["<", ">"]
    #: The content of the `fmt ` chunk.
    format_chunk: bytes
    #: The size of the `data` chunk, or None if it extends to the end of the stream.
    data_bytes: int | None = None

    @classmethod
    def for_raw_samples(cls, sample_rate: int) -> Self:
        """Return the header that describes mono samples of 16 bits, little-endian."""
        return cls("<", struct.pack("<HHIIHH", _PCM_TAG, 1, sample_rate, 2 * sample_rate, 2, 16))

    @classmethod
    def read(cls, stream: IO[bytes], magic: bytes) -> Self:
        """Read from just after `magic` to the first sample. Raises ValueError if the header is invalid."""
        byte_order, header, rf64_data_bytes = BYTE_ORDERS[magic], None, 0
        riff_bytes, form_type = struct.unpack(f"{byte_order}I4s", _read_exactly(stream, 8))
        if form_type != b"WAVE":
            raise ValueError(f"its RIFF type is {form_type!r}, not WAVE")
        consumed_bytes = 4
        while True:
            name, size_bytes = struct.unpack(f"{byte_order}4sI", _read_exactly(stream, 8))
            consumed_bytes += 8
            if name == b"data":
                break
            size_bytes += size_bytes % 2
            consumed_bytes += size_bytes
            content = _read_exactly(stream, min(size_bytes, _MAX_READ_BYTES))
            for offset in range(len(content), size_bytes, _MAX_READ_BYTES):
                _read_exactly(stream, min(size_bytes - offset, _MAX_READ_BYTES))
            if name == b"fmt " and len(content) >= 16:
                header = cls(byte_order, content)
            elif name == b"ds64":
                rf64_data_bytes = int.from_bytes(content[8:16], "little")
        if header is None:
            raise ValueError("it has no 'fmt ' chunk before the 'data' chunk")
        if magic == b"RF64":
            return replace(header, data_bytes=rf64_data_bytes or None)
        is_empty = (
            size_bytes == 0 and consumed_bytes < riff_bytes < _MIN_PLACEHOLDER_BYTES
        )  # other chunks follow
        is_known = is_empty or 0 < size_bytes < _MIN_PLACEHOLDER_BYTES
        return replace(header, data_bytes=size_bytes if is_known else None)

    def _unpack_format(self) -> tuple[int, ...]:
        """Return the format tag, channel count, sample rate, byte rate, block alignment and bits per sample."""
        return struct.unpack_from(f"{self.byte_order}HHIIHH", self.format_chunk)

    @property
    def is_stateless(self) -> bool:
        return self._unpack_format()[0] in _STATELESS_TAGS

    @property
    def block_bytes(self) -> int:
        """The size of one frame or, for ADPCM, of one block of frames."""
        _, channel_count, _, _, block_alignment, bit_count = self._unpack_format()
        return (
            block_alignment
            if 0 < bit_count < 8 and block_alignment
            else max(1, channel_count * math.ceil(bit_count / 8))
        )

    def serialize(self, data_bytes: int) -> bytes:
        """Return the header of a WAV file in this format with `data_bytes` of samples."""
        order, size_bytes = self.byte_order, len(self.format_chunk)
        data_bytes = min(data_bytes, 2**32 - 21 - size_bytes)
        magic = b"RIFF" if order == "<" else b"RIFX"
        start = struct.pack(
            f"{order}4sI4s4sI", magic, 20 + size_bytes + data_bytes, b"WAVE", b"fmt ", size_bytes
        )
        return start + self.format_chunk + struct.pack(f"{order}4sI", b"data", data_bytes)

    def read_blocks(self, stream: IO[bytes], pending: bytes = b"") -> Iterator[bytes]:
        """Yield whole blocks as soon as they arrive, and then any remainder. `pending` was already read."""
        read_available, block_bytes = getattr(stream, "read1", stream.read), self.block_bytes
        remaining_bytes = 1 << 63 if self.data_bytes is None else self.data_bytes
        while content := read_available(min(_MAX_READ_BYTES, remaining_bytes)):
            pending, remaining_bytes = pending + content, remaining_bytes - len(content)
            if end := len(pending) - len(pending) % block_bytes:
                yield pending[:end]
                pending = pending[end:]
        if pending:
            yield pending
