"""Where tensors stay while they are out of the arena: the swap file."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.memory_pool import HostView
from nntrainer_cli.errors import InputError, RunError, warn
from nntrainer_cli.formats.durable import where_supported

_PAGE_BYTES = 4096


class SwapFile:
    """A file without a name, so that the system removes it however the process ends."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.size_bytes = 0
        self._owner = os.getpid()
        try:
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(
                f"cannot swap to {directory}: {error.strerror}; name a writable directory"
            ) from None
        if _file_system(directory) in ("tmpfs", "ramfs"):
            warn(
                f"the swap directory {directory} is in RAM, so swapping to it frees no memory for the machine"
            )

    def require_own(self) -> None:
        """A forked child shares the file with its parent, and neither may see what the other writes."""
        if os.getpid() != self._owner:
            raise RunError(
                f"the model's swap file in {self.directory} belongs to the process that this one was forked from; "
                "load the model again here"
            )

    def reserve(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """An offset for each name. The space is claimed now, so that a full disk shows before the first step."""
        offsets, size_bytes = {}, self.size_bytes
        for name, slot_bytes in sizes.items():
            offsets[name] = size_bytes
            size_bytes += -(-slot_bytes // _PAGE_BYTES) * _PAGE_BYTES
        if size_bytes == self.size_bytes:
            return offsets
        try:
            self._file.truncate(size_bytes)
            if hasattr(os, "posix_fallocate"):
                with where_supported():
                    os.posix_fallocate(self._file.fileno(), 0, size_bytes)
        except OSError as error:
            raise RunError(
                f"cannot reserve {format_size(size_bytes)} for swap in {self.directory}: {error.strerror}"
            ) from None
        self.size_bytes = size_bytes
        return offsets

    def transfer(self, write: bool, offset_bytes: int, host_view: HostView) -> None:
        rest = (host_view.fetched() if write else host_view.array).reshape(-1).view(np.uint8).data
        try:
            while rest:
                done = (os.pwritev if write else os.preadv)(self._file.fileno(), [rest], offset_bytes)
                if not done:
                    raise OSError(0, "the file ended early")
                rest, offset_bytes = rest[done:], offset_bytes + done
        except OSError as error:
            raise RunError(f"swapping in {self.directory} failed: {error.strerror}") from None
        if not write:
            host_view.sent()


def _file_system(directory: Path) -> str:
    """The type of the file system that holds a directory; empty where the system does not say."""
    device = os.stat(directory).st_dev
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return ""
