"""Passing a table's rows to inference as they arrive, from a file or a pipe."""

import io
import select
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.locations import LocationColumns
from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.data.sources.source import SourceBatch, parse_batch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.pipelines.late_rows import LateRows
    from nntrainer_cli.data.pipelines.windows import Windows

#: The row numbers and kept cells that become Python objects together.
_MAX_LOCATION_CELLS = 4096

#: The arguments of `InferenceBatch.add_samples`.
type _Chunk = tuple[Sequence[Feature], Sequence[Array], LocationColumns]


class LiveFile(io.FileIO):
    """A file or pipe that calls `before_blocking` when a read is about to wait. The path `-` is standard input."""

    def __init__(self, path: Path, origin: Origin, before_blocking: Callable[[], None]) -> None:
        try:
            super().__init__(0 if str(path) == "-" else path, closefd=str(path) != "-")
        except OSError as error:
            raise origin.error(f"cannot read it: {error.strerror}") from None
        self.before_blocking = before_blocking

    def readinto(self, buffer: Any) -> int:
        if not select.select([self], [], [], 0)[0]:
            self.before_blocking()
            select.select([self], [], [])
        return super().readinto(buffer) or 0


class TableStream:
    """`name` is the file in each sample's location. `texts`, one for each row, identify the samples instead."""

    def __init__(
        self,
        pipeline: TablePipeline,
        source: TableSource,
        target: InferenceBatch,
        name: str,
        texts: Sequence[str] | None = None,
    ) -> None:
        self._pipeline, self._source, self._target = pipeline, source, target
        self._name, self._texts = name, texts
        self._features = [pipeline.inputs[name] for name in pipeline.input_names]
        self._on_bad_row = source.on_bad_row
        self._windows: Windows | None = None
        self._late_rows: LateRows | None = None
        self._has_samples = False

    def run(self, is_live: bool = False) -> None:
        """With `is_live`, rows cannot wait for later ones, so one that is out of order is rejected."""
        with ExitStack() as resources:
            self.add_rows(resources, is_live)
        self.require_samples()

    def add_rows(
        self, resources: ExitStack, is_live: bool = False, previous: TableStream | None = None
    ) -> None:
        """The windows continue those of `previous`, which shares `resources`."""
        source, sampling = self._source, self._pipeline.sampling
        self._pipeline.reads_ahead &= not is_live
        self._pipeline.select_columns(source)
        for column in source.dialect.optional:
            source.select_columns([column], optional=True)
        if previous:
            self._windows, self._has_samples = previous._windows, previous._has_samples
        elif sampling.window > 1 or sampling.stride > 1:
            from nntrainer_cli.data.pipelines.windows import Windows

            self._windows = Windows(self._pipeline, len(self._features[0].columns), resources)
        with self._pipeline.run_stage(self._encode_batches(is_live)) as chunks:
            for chunk in chunks:
                self._target.add_samples(*chunk)
                self._has_samples = True
        if self._late_rows:
            self._late_rows.order.finish()
        if self._windows:
            self._windows.resampler.warn_irregular(source.origin)

    def require_samples(self) -> None:
        if not self._has_samples:
            raise self._source.origin.error(
                f"has too few rows for one sample of {self._pipeline.sampling.window}"
            )

    def _read_batches(self, is_live: bool) -> Generator[SourceBatch]:
        pipeline, source = self._pipeline, self._source
        if pipeline.clock and pipeline.sampling.is_sequential and not is_live:
            from nntrainer_cli.data.pipelines.sorted_batches import read_sorted_batches

            yield from read_sorted_batches(pipeline, source, self._get_batch_size())
            return
        if pipeline.clock and self._windows:
            from nntrainer_cli.data.pipelines.late_rows import LateRows

            self._late_rows = LateRows(pipeline.clock, self._windows, source.origin)
        yield from pipeline.read_batches(source, self._get_batch_size())

    def _get_batch_size(self) -> int:
        """Tabular features parse whole blocks, unless all rows of a batch become indices at once."""
        sizes = [
            each.get_chunk_size()
            for each in self._features
            if each.scaling.gives_indices or not each.is_tabular
        ]
        return min([_MAX_LOCATION_CELLS // (1 + len(self._source.dialect.optional)) + 1, *sizes])

    def _reject_row(self, error: InputError) -> None:
        if not self._on_bad_row:
            raise error
        self._on_bad_row(error)

    def _parse(self, batch: SourceBatch) -> tuple[list[str] | None, list[Array], Array | None]:
        groups, clock = self._pipeline.parse_groups(batch), self._pipeline.clock
        values = [np.asarray(each.parse(batch)) for each in self._features]
        times = clock.parse(batch) if clock and self._pipeline.sampling.is_sequential else None
        if self._late_rows and times is not None:
            self._late_rows.check_rows(batch, times, groups)
        return groups, values, times

    def _encode_batches(self, is_live: bool) -> Generator[_Chunk]:
        with closing(self._read_batches(is_live)) as batches:
            for batch in batches:
                yield from self._encode_batch(batch)

    def _encode_batch(self, batch: SourceBatch) -> Iterator[_Chunk]:
        for rows, (groups, values, times) in parse_batch(batch, self._parse, self._on_bad_row):
            locations = self._locate_rows(rows, groups)
            if not self._windows:
                yield from self._encode_samples(values, locations)
                continue
            step = self._features[0].get_chunk_size()  # The section allows windows only with a single input.
            for indices, windows in self._windows.add_rows(values[0], groups, times, step):
                yield from self._encode_samples([windows], locations.select_samples(indices.tolist()))

    def _encode_samples(self, values: list[Array], locations: LocationColumns) -> Iterator[_Chunk]:
        if any(feature.is_tabular and feature.scaling.gives_indices for feature in self._features):
            yield from self._check_samples(values, locations)
        elif locations:
            table = self._pipeline.table
            if not table or table.is_identity or len(values) > 1:
                yield self._features, values, locations
                return
            # Encoding takes dozens of array operations, so it is done for several of the model's batches at once.
            copier = [Feature(table.dims)]
            for chunk, encoded in table.encode_chunks(values[0]):
                yield copier, [encoded], locations[chunk]

    def _check_samples(self, values: list[Array], locations: LocationColumns) -> Iterator[_Chunk]:
        """Yield samples whose values are indices. If any is invalid, they are bisected."""
        if not locations:
            return
        errors = (each.find_index_error(stored) for each, stored in zip(self._features, values, strict=True))
        if not (message := next(filter(None, errors), None)):
            yield self._features, values, locations
        elif len(locations) == 1:
            self._reject_row(self._source.origin.within(f"row {locations[0].row}").error(message))
        else:
            for half in slice(len(locations) // 2), slice(len(locations) // 2, None):
                yield from self._check_samples([each[half] for each in values], locations[half])

    def _locate_rows(self, batch: SourceBatch, groups: list[str] | None) -> LocationColumns:
        rows = np.asarray(batch.row_numbers).tolist()
        fields = {"file": [self._name] * len(rows), "row": rows}
        if groups:
            fields["group"] = groups
        clock, sampling, origins = self._pipeline.clock, self._pipeline.sampling, []
        if clock and clock.step and sampling.step_count > 1:  # The task formats the time of each step.
            origins = clock.parse_origins(batch).tolist()
        elif clock and clock.step and sampling.label_offset:
            step_count = np.array(sampling.label_offset)
            fields["forecast_time"] = clock.step.format_later(clock.parse_origins(batch), step_count)
        if self._texts:
            fields["text"] = [self._texts[row - 1] for row in rows]
        kept_names = filter(batch.columns.__contains__, self._source.dialect.optional)
        return LocationColumns(
            len(rows), fields, {name: list(map(str.strip, batch[name])) for name in kept_names}, origins
        )
