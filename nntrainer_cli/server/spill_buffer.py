"""The body of a request or a response, which takes a bounded amount of memory whatever its size."""

import io
import os
import tempfile
from typing import IO

from nntrainer_cli.data.disk_arrays import get_spool_directory
from nntrainer_cli.server.limits import CHUNK_BYTES


class SpillBuffer:
    """Up to `CHUNK_BYTES` stay in memory, and a longer content moves to an unlinked file.

    Unlike a `SpooledTemporaryFile`, one thread may call `read_chunk` while another calls `write`.
    """

    __slots__ = ("_content", "size_bytes")

    def __init__(self) -> None:
        self._content: bytes | io.FileIO = b""
        self.size_bytes = 0

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._content, bytes)

    def write(self, data: bytes) -> None:
        content, size_bytes = self._content, self.size_bytes + len(data)
        if not isinstance(content, bytes):
            _write_all(content, data)
        elif size_bytes <= CHUNK_BYTES:
            self._content = content + data
        else:
            file = tempfile.TemporaryFile(buffering=0, dir=get_spool_directory())  # noqa: SIM115
            _write_all(file, content + data)
            self._content = file
        self.size_bytes = size_bytes

    def read_chunk(self, offset: int, size_bytes: int = CHUNK_BYTES) -> bytes:
        size_bytes = min(size_bytes, self.size_bytes - offset)
        content = self._content
        if isinstance(content, bytes):
            return content[offset : offset + size_bytes]
        return os.pread(content.fileno(), size_bytes, offset)

    def open_reader(self) -> IO[bytes]:
        """Return the complete content as a buffered file."""
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        self._content.seek(0)
        return open(self._content.fileno(), "rb", closefd=False)

    def close(self) -> None:
        if not isinstance(self._content, bytes):
            self._content.close()


def _write_all(file: io.FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
