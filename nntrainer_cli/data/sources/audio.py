"""Recordings, from files or a pipe, cut into windows of a fixed length."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, starmap
from pathlib import Path
from typing import NamedTuple

from nntrainer_cli.data.columns import ColumnSpec, Schema
from nntrainer_cli.data.decoders.audio import AudioDecoder, Windows, loudest
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_PREFETCHED_WINDOWS
from nntrainer_cli.data.prefetch import Prefetcher
from nntrainer_cli.data.sources.source import Source, SourceBatch
from nntrainer_cli.ops.tensor import Array

#: A recording of up to this many window lengths counts as one clip.
_MAX_CLIP_LENGTHS = 2


class _Window(NamedTuple):
    start: int
    clip: Array
    #: Whether it is the only window of a file that is longer than a clip.
    is_from_long_file: bool = False


@dataclass
class AudioSource:
    """Replaces each row of `files` by a row for each window of the recording at its `path`.

    It adds the columns `clip` [channels, length] and `start`, the window's first sample. The path `-` is a pipe.
    """

    files: Source
    decoder: AudioDecoder
    length: int
    #: The samples from one window to the next. With 0, only the loudest window of a file is used.
    hop: int = 0
    #: Whether a file that counts as one clip gives only its loudest window, whatever `hop` is.
    keeps_clips: bool = False
    #: The sample rate of headerless audio on a pipe.
    raw_rate: int | None = None
    #: Called before reading a pipe may block.
    before_blocking: Callable[[], None] = lambda: None
    #: The threads that may decode files ahead.
    worker_count: int = 0
    #: The files that are longer than a clip and gave only their loudest window: their number, and the first.
    long_file_count: int = 0
    first_long_file: Path | None = None

    def read_schema(self) -> Schema:
        clip = ColumnSpec("clip", "float32", (self.decoder.channels, self.length))
        return Schema((*self.files.read_schema().columns, clip, ColumnSpec("start", "int64")))

    def read_batches(self, row_count: int) -> Iterator[SourceBatch]:
        """Yield each window on its own, as soon as it is complete."""
        batches = Prefetcher(self.worker_count).map_batches(self._preload_file, self.files.read_batches(1))
        for batch, preloaded in batches:
            path = batch["path"][0]
            if str(path) == "-":
                windows = self._read_pipe(Origin("standard input", batch.origin.lead))
            else:
                windows = iter(preloaded or self._read_file(path, Origin(str(path), batch.origin.lead)))
            for start, clip, is_from_long_file in windows:
                if is_from_long_file:
                    self.long_file_count += 1
                    self.first_long_file = self.first_long_file or path
                yield replace(batch, columns={**batch.columns, "clip": [clip], "start": [start]})

    def _preload_file(self, batch: SourceBatch) -> list[_Window] | None:
        """Return all windows of the batch's file, or None if it has too many."""
        windows = islice(self._read_file(batch["path"][0], batch.origin), MAX_PREFETCHED_WINDOWS + 1)
        copies = [window._replace(clip=window.clip.copy()) for window in windows]
        return copies if len(copies) <= MAX_PREFETCHED_WINDOWS else None

    def _read_pipe(self, origin: Origin) -> Iterator[_Window]:
        windows = Windows(self.length, self.hop)
        for block in self.decoder.pipe(sys.stdin.buffer, self.raw_rate, origin):
            yield from starmap(_Window, windows.add(block))
            self.before_blocking()
        yield from starmap(_Window, windows.finish())

    def _read_file(self, path: Path, origin: Origin) -> Iterator[_Window]:
        max_clip_length = _MAX_CLIP_LENGTHS * self.length
        with self.decoder.open_file(path, origin) as (seconds, blocks):
            is_clip = self.keeps_clips and seconds * self.decoder.sample_rate <= max_clip_length
            if self.hop and not is_clip:
                yield from starmap(_Window, Windows(self.length, self.hop).of(blocks))
                return
            start, clip, file_length = loudest(blocks, self.length)
        yield _Window(start, clip, file_length > max_clip_length)
