"""Unmapping the library pages that only start-up, or an earlier phase of a command, used."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

from nntrainer_cli.system import overheads

#: How far the mapped pages vary between runs, with the addresses of the libraries.
_TOLERANCE_BYTES = 768 << 10


def _count_mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[2]) * mmap.PAGESIZE


def get_code_correction_bytes() -> int:
    """Return what to add to the resident size so that it counts `STARTUP_CODE_BYTES` of mapped pages in every run.

    Released pages may fault back in. A process that maps clearly more is left as it is measured.
    """
    with suppress(OSError):
        correction_bytes = overheads.STARTUP_CODE_BYTES - _count_mapped_bytes()
        return correction_bytes if correction_bytes >= -_TOLERANCE_BYTES else 0
    return 0


def release_startup_code(min_bytes: int = overheads.STARTUP_CODE_BYTES + _TOLERANCE_BYTES) -> None:
    """Unmap all unmodified read-only file pages, if they take more than `min_bytes`.

    Linux caches a recently written library in folios of up to 2 MiB, and maps a whole folio at its first use. After a
    fresh installation, importing NumPy therefore leaves 7 MiB more resident. Pages that are used again fault back in.
    No other thread may be running, since it could unmap a library while its address is in use here.
    """
    with suppress(OSError):  # there is no /proc
        if _count_mapped_bytes() <= min_bytes:
            return
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        read_only_range, modified_kib = b"", 0
        for key, *values in map(bytes.split, Path("/proc/self/smaps").read_bytes().splitlines()):
            if not key.endswith(b":"):
                permissions, _, _, inode, *_ = values
                read_only_range, modified_kib = key if b"w" not in permissions and inode != b"0" else b"", 0
            elif key in (b"Anonymous:", b"Swap:"):  # relocated pages, which the file cannot restore
                modified_kib += int(values[0])
            elif key == b"VmFlags:" and read_only_range and not modified_kib:
                start, end = (int(address, 16) for address in read_only_range.split(b"-"))
                madvise(start, end - start, mmap.MADV_DONTNEED)
