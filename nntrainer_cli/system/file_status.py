"""Telling whether two names are one file, and whether an open file has been written to."""

import os

#: A file's size, and when it was last written.
Stamp = tuple[int, int]


def stamp_of(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Through links of either kind. Neither has to exist."""
    try:
        return os.path.realpath(first) == os.path.realpath(second) or os.path.samefile(first, second)
    except OSError, ValueError:
        return False
