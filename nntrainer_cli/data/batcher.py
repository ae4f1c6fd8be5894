"""Gathering samples into batches as a source yields them, for inference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import samples_per_chunk
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.limits import MAX_KEPT_CHARACTERS
from nntrainer_cli.data.locations import LocationColumns, SampleLocation
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array


class AudioStreamOptions(NamedTuple):
    """What a caller says about audio."""

    #: Seconds from one window to the next.
    hop: float | None = None
    #: Hertz of raw samples on a pipe.
    raw_rate: int | None = None


class InferenceBatch:
    """Fills the model's input arrays from the front, and calls `run` with the locations of the rows in use."""

    stream_options = AudioStreamOptions()
    #: For a model of texts: whether standard input is a table, and not a text on each line.
    piped_table = False
    #: If set, a table's bad row is reported to it and passed over.
    skipped: Callable[[InputError], None] | None = None

    def __init__(
        self,
        inputs: Sequence[Array],
        run: Callable[[LocationColumns], None],
        on_flush: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_flush` ends each `flush`. It must pass on any results that `run` has buffered."""
        self.inputs, self._run, self._on_flush = inputs, run, on_flush
        self._locations = LocationColumns()
        self._kept_characters = 0

    def next_rows(self, count: int) -> list[Array]:
        """Where the next `count` samples go, or as many as the batch can still hold. `filled` must follow."""
        start = self._locations.sample_count
        return [array[start : start + count] for array in self.inputs]

    def filled(self, locations: Sequence[SampleLocation]) -> None:
        added = LocationColumns.collect(locations)
        self._locations.extend(added)
        self._kept_characters += added.count_kept_characters()
        if self._locations.sample_count == len(self.inputs[0]) or self._kept_characters > MAX_KEPT_CHARACTERS:
            self._run_gathered()

    def _run_gathered(self) -> None:
        locations, self._locations, self._kept_characters = self._locations, LocationColumns(), 0
        if locations.sample_count:
            self._run(locations)

    def flush(self) -> None:
        """Run what has gathered, without waiting for a full batch."""
        self._run_gathered()
        self._on_flush()

    def add_samples(
        self, features: Sequence[Feature], values: Sequence[Array], locations: Sequence[SampleLocation]
    ) -> None:
        """Encode the stored `values` of each input's feature, which have a sample for each of `locations`."""
        start = 0
        while start < len(locations):
            outs = self.next_rows(len(locations) - start)
            stop = start + len(outs[0])
            for feature, stored, out in zip(features, values, outs, strict=True):
                feature.encode(stored[start:stop], out)
            self.filled(locations[start:stop])
            start = stop

    def add_all(self, dataset: Dataset, file: str) -> None:
        """Small samples are read and encoded a chunk at a time, which can be several batches."""
        chunk_size = samples_per_chunk(sum(array[0].nbytes for array in self.inputs))
        is_buffered, start = chunk_size > len(self.inputs[0]), 0
        while start < dataset.samples:
            if is_buffered:
                count = min(chunk_size, dataset.samples - start)
                rows = [np.empty((count, *array.shape[1:]), array.dtype) for array in self.inputs]
            else:
                rows = self.next_rows(dataset.samples - start)
            indices = range(start, start + len(rows[0]))
            dataset.read(np.arange(start, indices.stop), rows, ())
            while start < indices.stop:
                outs = self.next_rows(indices.stop - start)
                for out, chunk in zip(outs, rows, strict=True) if is_buffered else ():
                    out[:] = chunk[start - indices.start :][: len(out)]
                self.filled(LocationColumns.number_samples(file, range(start, start + len(outs[0]))))
                start += len(outs[0])
            report_progress(file, "samples", start, dataset.samples)
