"""The IDX files of MNIST and its relatives."""

import gzip
import re
import struct
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

import numpy as np

from nntrainer_cli.data.disk_arrays import (
    DiskArray,
    Origin,
    Spool,
    checked_size_bytes,
    open_regular,
    size_bytes,
)

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _read_header(stream: IO[bytes], origin: Origin) -> DiskArray:
    """Two zero bytes, the type, the number of axes, and each axis's size as a big-endian 32-bit integer."""
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 8:
        raise origin.error(
            f"not an IDX file: it starts with '{magic.hex(' ')}', not with 00 00, a type and a rank"
        )
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise origin.error("the file ends inside its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_TYPES[magic[2]])
    checked_size_bytes(shape, dtype, origin)
    return DiskArray(stream, origin, dtype, shape[0], shape[1:], 4 + len(sizes))


def open_idx(path: Path, origin: Origin, files: ExitStack, shape_only: bool = False) -> DiskArray:
    file = files.enter_context(open_regular(path, origin))
    packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if not packed:
        array = _read_header(file, origin)
        expected, found = array.samples * array.sample_bytes, size_bytes(file) - array.offset_bytes
        if expected != found:
            raise origin.error(f"the header promises {expected} bytes of values, but {found} follow")
        return array.watched()
    try:
        with cast(IO[bytes], gzip.GzipFile(fileobj=file)) as stream:
            array = _read_header(stream, origin)
            if shape_only:
                return array
            spool = Spool(files)
            spool.unpack(stream, array.samples * array.sample_bytes, origin)
    except (OSError, EOFError, zlib.error) as error:
        raise origin.error(f"the gzip file is corrupt: {error}") from None
    return spool.array(origin, array.dtype, array.shape)


def get_label_path(path: Path) -> Path:
    """Return the conventional name of the labels of the images in `path`."""
    return path.parent / re.sub(r"images([-._]idx)\d", r"labels\g<1>1", path.name)
