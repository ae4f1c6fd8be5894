"""The interpreter's and the C library's heaps."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def release_freed_memory() -> None:
    """Give back to the system what glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def retain_freed_memory(size_bytes: int) -> None:
    """Make glibc keep up to `size_bytes` of each thread's freed memory, instead of faulting it in again and again.

    Its threshold for trimming is twice the largest mapped block that was freed. This one is never resident.
    """
    bytes(size_bytes // 2)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Around work that makes many objects and hardly any cycles, which the collector would walk again and again."""
    enabled = gc.isenabled()
    try:
        if enabled:  # else another thread may be about to enable it, for good
            gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
