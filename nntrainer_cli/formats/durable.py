"""Getting writes onto the disk, as far as the file system can."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

#: How network and user-space file systems say that they lack an operation.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


@contextmanager
def where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def is_link_unsupported(error: OSError) -> bool:
    """Whether `link` or `symlink` failed because the file system, such as FAT, or the file's owner forbids it."""
    return error.errno in (*_UNSUPPORTED, errno.EPERM, errno.EMLINK, errno.EXDEV)


def sync_file(descriptor: int) -> None:
    with where_supported():
        os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """One that may be written but not read cannot be synced."""
    with suppress(PermissionError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
