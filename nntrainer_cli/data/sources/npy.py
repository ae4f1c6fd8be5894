"""Finding the values in `.npy` and `.npz` files without loading them. Nothing is ever unpickled."""

import io
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nntrainer_cli.data.disk_arrays import (
    CHUNK_BYTES,
    DiskArray,
    Origin,
    Spool,
    checked_size_bytes,
    open_regular,
    size_bytes,
)
from nntrainer_cli.data.limits import MAX_ARCHIVE_INDEX_BYTES
from nntrainer_cli.errors import quietly

_HEADER_BYTES = 4096
_HEADER_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    tokenize.TokenError,
    RecursionError,
    MemoryError,
)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


def _read_header(stream: IO[bytes], total_bytes: int, origin: Origin) -> tuple[DiskArray, bool]:
    """The array that a stream holds, and whether it is in Fortran order."""
    head = io.BytesIO(stream.read(_HEADER_BYTES))
    try:
        with quietly():
            parse = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = parse(head)
    except _HEADER_ERRORS as error:
        raise origin.error(f"not a NumPy array, or a corrupt one ({error!s:.100})") from None
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise origin.error(
            f"holds values of type {dtype}; expected integers or floats (nothing is unpickled)"
        )
    shape = tuple(map(int, shape))
    expected, found = checked_size_bytes(shape, dtype, origin), total_bytes - head.tell()
    if expected != found:
        raise origin.error(f"the shape {shape} of {dtype} takes {expected} bytes, but there are {found}")
    return DiskArray(stream, origin, dtype, shape[0], shape[1:], head.tell()), fortran_order


def _to_c_order(array: DiskArray, files: ExitStack) -> DiskArray:
    """Copy an array in Fortran order, as a data frame's often is, so that each sample lies in one piece."""
    spool, item_bytes = Spool(files), array.dtype.itemsize
    step = max(1, 4 * CHUNK_BYTES // array.sample_bytes)
    for start in range(0, array.samples, step):
        count = min(step, array.samples - start)
        runs = replace(
            array,
            shape=(count,),
            offset_bytes=array.offset_bytes + start * item_bytes,
            stride_bytes=array.samples * item_bytes,
        )
        block = np.empty((array.size, count), array.dtype)
        for first in range(0, array.size, 2048):
            runs.read_into(np.arange(first, min(array.size, first + 2048)), block[first : first + 2048])
        spool.write(block.reshape(*array.shape[::-1], count).T.tobytes())
    return spool.array(array.origin, array.dtype, array.shape)


def _in_c_order(array: DiskArray, fortran_order: bool, files: ExitStack) -> DiskArray:
    if not fortran_order or array.size == 1:
        return array
    return _to_c_order(replace(array, shape=tuple(size for size in array.shape if size > 1)), files)


def is_archive(path: Path, origin: Origin) -> bool:
    with open_regular(path, origin) as file:
        return file.read(2) == b"PK"


def open_npy(path: Path, origin: Origin, files: ExitStack, shape_only: bool = False) -> DiskArray:
    """With `shape_only`, no more than the header is read, and the result cannot be read from."""
    file = files.enter_context(open_regular(path, origin))
    array, fortran_order = _read_header(file, size_bytes(file), origin)
    return array if shape_only else _in_c_order(array.watched(), fortran_order, files)


class _BoundedFile(io.FileIO):
    """`zipfile` reads an archive's whole index at once; this rejects an index that is too large."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_ARCHIVE_INDEX_BYTES:
            raise ValueError(f"its list of arrays is past the limit of {MAX_ARCHIVE_INDEX_BYTES} bytes")
        return super().read(size)


class Archive:
    """An `.npz` file. Stored arrays are read where they lie, and compressed ones are unpacked to disk once."""

    def __init__(self, path: Path, origin: Origin, files: ExitStack) -> None:
        self.origin, self.files = origin, files
        with self._reading():
            self.file = files.enter_context(_BoundedFile(path))
            self.zip = zipfile.ZipFile(self.file)
        self.members = {
            member.filename.removesuffix(".npy"): member
            for member in self.zip.infolist()
            if member.filename.endswith(".npy")
        }

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _ZIP_ERRORS as error:
            raise self.origin.error(f"cannot read it as an .npz archive: {error!s:.200}") from None

    def array(self, name: str, shape_only: bool = False) -> DiskArray:
        member, origin = self.members[name], self.origin.within(f"array '{name}'")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise origin.error("is packed in a way that NumPy does not use; save it with numpy.savez")
        with self._reading(), self.zip.open(member) as stream:
            array, fortran_order = _read_header(stream, member.file_size, origin)
        if shape_only:
            return array
        # It is opened anew because, in some versions of Python, seeking turns off the checksum.
        with self._reading(), self.zip.open(member) as stream:
            stream.read(array.offset_bytes)
            if member.compress_type == zipfile.ZIP_DEFLATED:
                spool = Spool(self.files)
                spool.unpack(stream, member.file_size - array.offset_bytes, origin)
                array = spool.array(origin, array.dtype, array.shape)
            else:
                while stream.read(CHUNK_BYTES):  # Reading to the end checks the archive's checksum.
                    pass
                if stream.tell() != member.file_size:
                    raise origin.error(f"has {stream.tell()} bytes of the {member.file_size} that it should")
                array = replace(
                    array, file=self.file, offset_bytes=self._start(member) + array.offset_bytes
                ).watched()
        return _in_c_order(array, fortran_order, self.files)

    def _start(self, member: zipfile.ZipInfo) -> int:
        """A member's bytes follow its 30-byte header, which ends with the lengths of two more parts."""
        lengths: tuple[int, int] = struct.unpack(
            "<HH", os.pread(self.file.fileno(), 4, member.header_offset + 26)
        )
        return member.header_offset + 30 + sum(lengths)
