"""Decoding files in worker threads, ahead of the thread that reads them in order.

A worker is speculative: if it fails, or a file needs more than its memory, the reading thread decodes that file
itself. Results, errors and warnings are therefore those of a single thread.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.limits import PREFETCH_DEPTH
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError

if TYPE_CHECKING:
    from concurrent.futures import Future

#: A row that takes less time spends most of it holding the GIL, and is slower in threads.
MIN_ROW_SECONDS = 0.0003
#: The workers start once rows have exceeded `MIN_ROW_SECONDS` by this much in total.
STARTUP_SECONDS = 0.03


class Prefetcher:
    """Runs up to `worker_count` threads. Its measurement of the rows' time persists across calls of `map_batches`."""

    def __init__(self, worker_count: int) -> None:
        self._worker_count, self._excess_seconds = worker_count, 0.0

    def map_batches[T](
        self, load: Callable[[SourceBatch], T], batches: Iterable[SourceBatch]
    ) -> Iterator[tuple[SourceBatch, T | None]]:
        """Yield each batch in order, with the result of the thread-safe `load`, or with None if no worker gave one."""
        batches = iter(batches)
        for batch in batches:
            if self._worker_count and self._excess_seconds >= STARTUP_SECONDS:
                yield from self._map_in_threads(load, chain([batch], batches))
                continue
            start = time.perf_counter()
            yield batch, None
            excess_seconds = time.perf_counter() - start - MIN_ROW_SECONDS * batch.row_count
            # One slow batch, such as the first, does not start the workers.
            excess_seconds = min(excess_seconds, STARTUP_SECONDS / 3)
            self._excess_seconds = max(0.0, self._excess_seconds + excess_seconds)

    def _map_in_threads[T](
        self, load: Callable[[SourceBatch], T], batches: Iterator[SourceBatch]
    ) -> Iterator[tuple[SourceBatch, T | None]]:
        """If the system rejects a thread, it returns before the end of `batches`."""
        from concurrent.futures import ThreadPoolExecutor

        executor = ThreadPoolExecutor(self._worker_count, "decoder")
        pending: deque[tuple[SourceBatch, Future[T] | None]] = deque()

        def drain_to(count: int) -> Iterator[tuple[SourceBatch, T | None]]:
            while len(pending) > count:
                batch, future = pending.popleft()
                yield batch, future.result() if future and not future.exception() else None

        try:
            for batch in batches:
                try:
                    pending.append((batch, executor.submit(load, batch)))
                except RuntimeError:
                    pending.append((batch, None))
                    self._worker_count = 0
                    break
                yield from drain_to(PREFETCH_DEPTH * self._worker_count)
            yield from drain_to(0)
        except InputError:  # The rows before an error of the source come first.
            yield from drain_to(0)
            raise
        finally:
            executor.shutdown(cancel_futures=True)

    def preload_batches(
        self, features: Sequence[Feature], batches: Iterable[SourceBatch]
    ) -> Iterator[SourceBatch]:
        """Yield `batches`, each with the values that the workers have decoded for `features`."""

        def preload_batch(batch: SourceBatch) -> SourceBatch:
            return replace(batch, preloaded={feature: feature.preload(batch) for feature in features})

        return (loaded or batch for batch, loaded in self.map_batches(preload_batch, batches))
