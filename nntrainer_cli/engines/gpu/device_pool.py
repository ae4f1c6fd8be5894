"""A pool in a device's memory."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import numpy as np

from nntrainer_cli.engines.gpu.driver import Copy, DeviceView
from nntrainer_cli.engines.gpu.queue import Commands, Queue
from nntrainer_cli.engines.memory_pool import HostView, MemoryPool, Span, host_bytes
from nntrainer_cli.ops.tensor import Array, Spec


class DevicePool(MemoryPool):
    """It has a buffer for each of its `chunks`. A tensor lies in the last piece that starts at or before it."""

    def __init__(self, queue: Queue, chunks: Sequence[Span]) -> None:
        self._queue, self._chunks = queue, chunks
        self._starts = [start for start, _ in chunks]
        self._buffers = [queue.allocate(size_bytes) for _, size_bytes in chunks]
        #: The host's side of the windows. Those at one offset share it, as the batches of all sizes do.
        self._copies: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def view(self, spec: Spec, offset_bytes: int) -> DeviceView:
        chunk = max(bisect_right(self._starts, offset_bytes) - 1, 0)
        return DeviceView(self._buffers[chunk], offset_bytes - self._starts[chunk], spec)

    def host_view(self, spec: Spec, offset_bytes: int) -> HostView:
        size_bytes = spec.size_bytes
        copy = self._copies.get(offset_bytes)
        if copy is None or copy.nbytes < size_bytes:
            copy = self._copies[offset_bytes] = host_bytes(size_bytes)
        array, device_view = np.ndarray(spec.shape, spec.dtype, copy), self.view(spec, offset_bytes)
        if not size_bytes:
            return HostView(array)
        send, fetch = (
            Commands(self._queue, [Copy(device_view, copy, to_device)]) for to_device in (True, False)
        )
        return HostView(array, send, fetch)

    def filler(self, offset_bytes: int, size_bytes: int, byte: int) -> Callable[[], object]:
        def fill() -> None:
            for (start, chunk_bytes), buffer in zip(self._chunks, self._buffers, strict=True):
                first, end = max(offset_bytes - start, 0), min(offset_bytes + size_bytes - start, chunk_bytes)
                if first < end:
                    self._queue.fill(buffer, first, end - first, byte)

        return fill
