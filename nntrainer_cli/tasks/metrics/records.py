"""Rows that a metric keeps for the end of a pass, in bounded memory."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, Spool
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Gather


class RecordBuffer:
    """Rows of `width` values. They move to a temporary file whenever they exceed `CHUNK_BYTES`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self._dtype, self._width = np.dtype(dtype), width
        self._buffer = bytearray()
        self._spool: Spool | None = None
        self.row_count = 0

    def append(self, rows: Array) -> None:
        if len(self._buffer) > CHUNK_BYTES:
            if not self._spool:
                files = ExitStack()
                weakref.finalize(self, files.close)
                self._spool = Spool(files)
            self._spool.write_at(self._spool.size_bytes, self._buffer)
            self._buffer = bytearray()
        self._buffer += np.ascontiguousarray(rows, self._dtype).data
        self.row_count += len(rows)

    def read_blocks(self) -> Iterator[Array]:
        """Yield all rows in order, as read-only arrays of at most `CHUNK_BYTES` or one row."""
        row_bytes = self._width * self._dtype.itemsize
        step = max(1, CHUNK_BYTES // row_bytes) * row_bytes
        if self._spool:
            self._spool.flush()
            self._spool.file.seek(0)
            while block := self._spool.file.read(step):
                yield np.frombuffer(block, self._dtype).reshape(-1, self._width)
        for start in range(0, len(self._buffer), step):
            yield np.frombuffer(self._buffer[start : start + step], self._dtype).reshape(-1, self._width)

    def gather_blocks(self, gather: Gather) -> Iterator[Array]:
        """Yield the rows of all ranks, in the same order on each. One block of each rank is in memory at a time."""
        own_blocks = self.read_blocks()
        while blocks := [block for block in gather(next(own_blocks, None)) if block is not None]:
            yield from blocks
