"""An open weight file of either format."""

import os
import stat
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.quantization.types import RECORDED_TYPES
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import stamp_of
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: Gives the flat pieces of a tensor, in declared order, by name. It may be asked twice for one tensor.
Chunks = Callable[[str], Iterable[Array]]

#: Element types by their names in safetensors. NumPy has no bfloat16, which is the upper half of a float32.
DTYPES = {
    "F32": "<f4",
    "F64": "<f8",
    "F16": "<f2",
    "BF16": "<u2",
    "I64": "<i8",
    "I32": "<i4",
    "I8": "i1",
    "U8": "u1",
}
STORAGE_BY_DTYPE = {each.file_dtype: name for name, each in RECORDED_TYPES.items()}
_READ_CHUNK_BYTES = 120 << 10


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: str  # a key of DTYPES or STORAGE_BY_DTYPE, if it is to be read
    offset_bytes: int
    #: The offset and the number of the scales of int8 codes: one for all values, or one for each channel.
    scales: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Counters:
    """Finished epochs and finished updates."""

    epoch: int = 0
    iteration: int = 0


class WeightFile:
    """It stays open while anything can read from it, so replacing it does no harm. Writing into it is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "it is not a regular file")
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot read the weights: {error.strerror}", location=path) from None
        weakref.finalize(self, os.close, self._descriptor)
        self.size_bytes, self._stamp = status.st_size, stamp_of(self._descriptor)
        #: Weights, and optimizer state where the file has it, by the names of `Parameters`.
        self.tensors: dict[str, StoredTensor] = {}
        self.counters: Counters | None = None
        #: Class names and how input was treated in training.
        self.preprocessing: dict[str, Any] | None = None
        #: If it holds only some weights: the fingerprint of the file that has the others.
        self.base: str | None = None
        #: Of the `quantization` keys of the model that its int8 layers were saved from.
        self.scales_checksum: int | None = None
        #: Of the JSON that was parsed to learn all that.
        self.text_bytes = 0

    def overhead(self) -> MemoryOverhead:
        """For parsing the JSON and keeping its names. The interpreter's memory overhead has room for a usual amount."""
        parsed_bytes = overheads.BYTES_PER_HEADER_BYTE * self.text_bytes
        return MemoryOverhead(
            "weight file's header", max(0, parsed_bytes - overheads.PARSED_HEADER_INCLUDED_BYTES)
        )

    def read_bytes(self, offset_bytes: int, size_bytes: int) -> bytes:
        """Fewer at the end of the file."""
        with self._reading():
            return os.pread(self._descriptor, min(size_bytes, self.size_bytes), offset_bytes)

    def compute_crc32(self, size_bytes: int) -> int:
        """Return the CRC-32 of the first `size_bytes`."""
        checksum = 0
        for offset in range(0, size_bytes, _READ_CHUNK_BYTES):
            checksum = zlib.crc32(
                self.read_bytes(offset, min(_READ_CHUNK_BYTES, size_bytes - offset)), checksum
            )
        return checksum

    def is_same_version(self, other: WeightFile) -> bool:
        """Whether `other` is the same file, and was opened with the same size and modification time."""
        return os.path.sameopenfile(self._descriptor, other._descriptor) and self._stamp == other._stamp

    def move_to_copy(self, copy: IO[bytes]) -> None:
        """Fill the empty file `copy`, and read from it from now on, so that the original may be overwritten."""
        for offset in range(0, self.size_bytes, _READ_CHUNK_BYTES):
            copy.write(self.read_bytes(offset, _READ_CHUNK_BYTES))
        copy.flush()
        os.dup2(copy.fileno(), self._descriptor, inheritable=False)
        self._stamp = stamp_of(self._descriptor)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
            if stamp_of(self._descriptor) != self._stamp:
                raise OSError(0, "the file was changed while it was in use")
        except OSError as error:
            raise InputError(f"cannot read the weights: {error.strerror}", location=self.path) from None

    def source(self, name: str) -> Callable[[int, int], Array]:
        """`read` for one tensor. That of an FP16 or quantised one can also give its bytes."""
        return self._encoded(name) or partial(self.read, name)

    def _encoded(self, name: str) -> Encoded | None:
        stored = self.tensors[name]
        if stored.dtype not in STORAGE_BY_DTYPE:
            return None
        encoding = Encoding(STORAGE_BY_DTYPE[stored.dtype], stored.shape)

        def scales() -> Array:
            return np.broadcast_to(self._array(name, "<f4", *stored.scales), encoding.scale_count)

        def codes(start: int, count: int) -> Array:
            return self._array(name, "u1", stored.offset_bytes + start, count)

        read_codes = partial(self._read_into, name, stored.offset_bytes)
        return Encoded(encoding, scales, codes, f"{self.path}: '{name}'", read_codes)

    def _read_into(self, name: str, offset_bytes: int, array: Array, start: int) -> None:
        rest = array.data
        offset_bytes += start
        with self._reading():
            while rest and (done := os.preadv(self._descriptor, [rest], offset_bytes)):
                rest, offset_bytes = rest[done:], offset_bytes + done
        if rest:
            raise InputError(f"{self.path}: the file ends inside '{name}'")

    def _array(self, name: str, dtype: str, offset_bytes: int, count: int) -> Array:
        size_bytes = count * np.dtype(dtype).itemsize
        data = self.read_bytes(offset_bytes, size_bytes)
        if len(data) != size_bytes:
            raise InputError(f"{self.path}: the file ends inside '{name}'")
        return np.frombuffer(data, dtype)

    def read(self, name: str, start: int, count: int) -> Array:
        """Elements `start` to `start + count` of a tensor, which must be finite."""
        if encoded := self._encoded(name):
            return encoded(start, count)
        stored = self.tensors[name]
        if stored.dtype not in DTYPES:
            raise InputError(
                f"{self.path}: '{name}' has type {stored.dtype}; expected one of {', '.join(DTYPES)}"
            )
        dtype = DTYPES[stored.dtype]
        values = self._array(name, dtype, stored.offset_bytes + start * np.dtype(dtype).itemsize, count)
        if not np.abs(values).max(initial=0) <= np.finfo(np.float32).max:
            raise InputError(
                f"{self.path}: '{name}' holds a NaN or an infinity; the file is corrupt or of another model"
            )
        return values
