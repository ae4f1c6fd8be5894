"""Parsing a table's files once, into arrays on disk."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.fields import ColumnStore
from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.data.pipelines.series import Series
from nntrainer_cli.data.pipelines.table import ParsedRows, SeriesRows, TablePipeline
from nntrainer_cli.data.sources.source import SourceBatch, parse_batch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.ops.tensor import Array

#: A row's location is its file's index times this, plus its number there. Float64 holds that exactly.
_FILE_STRIDE = 1 << 38


def _mark_files(parsed: Iterable[ParsedRows], is_file_a_group: bool) -> Iterator[SeriesRows]:
    """Without groups and without a clock, each file is a series, and rows keep their order."""
    last_index = None
    for each in parsed:
        starts_series, starts_group = np.zeros((2, len(each.rows)), bool)
        starts_series[0] = each.file_index != last_index
        starts_group[0] = starts_series[0] if is_file_a_group else last_index is None
        last_index = each.file_index
        yield SeriesRows(each.rows, starts_series, starts_group)


class StoredTable:
    """The rows of all files, with those of a group together and, if the pipeline has a clock, in the order of time.

    A row has a float64 for each column of each feature. A feature that is not tabular has a store of its own, and the
    row holds its index there, so that sorting, splitting and filtering apply to it too.
    """

    #: The values of the inputs, then of the labels after the first.
    rows: DiskArray
    #: The values of the first label, or the flags.
    labels: DiskArray | None
    #: Each row's time, if the model file names a clock.
    times: DiskArray | None
    #: Whether each row is imputed; None if none is.
    is_imputed: DiskArray | None
    series: Series

    def __init__(
        self, pipeline: TablePipeline, sources: Iterable[TableSource], files: ExitStack, origin: Origin
    ) -> None:
        self._pipeline, self._files, self._origin = pipeline, files, origin
        features = [*pipeline.inputs.values(), *pipeline.labels[1:]]
        self.stores = {each: ColumnStore(files, origin) for each in features if not each.is_tabular}
        #: The end of each feature's values in a row.
        self._ends: dict[Feature, int] = {}
        self._width = 0
        for feature in features:
            self._width += len(feature.columns)
            self._ends[feature] = self._width
        self._label = pipeline.flags or next(iter(pipeline.labels), None)
        self._label_width = 1 if pipeline.flags else len(self._label.columns) if self._label else 0
        self.checksum = 0
        self._file_names: list[str] = []
        parsed = self._read_rows(sources)
        if pipeline.sampling.group or pipeline.clock:
            from nntrainer_cli.data.pipelines.series_rows import arrange_series

            self._write_rows(arrange_series(pipeline, parsed, self._width + self._label_width + 1, origin))
        else:
            self._write_rows(_mark_files(parsed, pipeline.sampling.split == "files"))

    def drop_imputed(self, starts: Array) -> Array:
        """Return those `starts` of samples at which neither the window's last row nor a single label's is imputed."""
        sampling = self._pipeline.sampling
        for offset in {0, sampling.label_offset if sampling.step_count == 1 else 0}:
            if self.is_imputed and len(starts):
                starts = starts[~self.is_imputed.take(starts + sampling.window - 1 + offset)[:, 0]]
        return starts

    def get_values(self, feature: Feature) -> DiskArray:
        """Return the values of `feature` in each row or, if it has a store, each row's index there."""
        count = len(feature.columns) if feature.is_tabular else 1
        return self.rows.select_values(self._ends[feature] - count, count)

    def locate_sample(self, first_row: int) -> SampleLocation:
        """A window is located by its last row, as in inference."""
        location = self._locations.take(np.array([first_row + self._pipeline.sampling.window - 1])).item()
        file_index, row = divmod(int(location), _FILE_STRIDE)
        return SampleLocation(self._file_names[file_index], row=row)

    def _parse(self, batch: SourceBatch) -> tuple[list[str] | None, list[Column], Array | None]:
        features = [*self._ends, *filter(None, [self._label])]
        groups, clock = self._pipeline.parse_groups(batch), self._pipeline.clock
        return groups, [feature.parse(batch) for feature in features], clock.parse(batch) if clock else None

    def _join_columns(self, columns: list[Column], row_count: int) -> Array:
        """The last column is left for each row's location."""
        rows = np.zeros((row_count, self._width + self._label_width + 1))
        for (feature, end), column in zip(self._ends.items(), columns, strict=False):
            if store := self.stores.get(feature):
                rows[:, end - 1] = np.arange(store.row_count, store.row_count + row_count)
                store.append(column)
            else:
                rows[:, end - len(feature.columns) : end] = np.reshape(column, (row_count, -1))
        if self._label:
            rows[:, self._width : -1] = np.reshape(columns[-1], (row_count, -1))
        return rows

    def _read_rows(self, sources: Iterable[TableSource]) -> Iterator[ParsedRows]:
        row_count = min((feature.get_chunk_size() for feature in self.stores), default=BLOCK_CELLS)
        pipeline, table = self._pipeline, self._pipeline.table
        for file_index, source in enumerate(sources):
            pipeline.select_columns(source)
            self._file_names.append(source.origin.name)
            batches = pipeline.read_batches(source, row_count)
            with pipeline.run_stage(
                table.preload_numbers(each) if table else each for each in batches
            ) as stage:
                for batch in stage:
                    for parsed, (groups, columns, times) in parse_batch(batch, self._parse):
                        rows = self._join_columns(columns, parsed.row_count)
                        rows[:, -1] = np.add(parsed.row_numbers, file_index * _FILE_STRIDE, dtype=np.int64)
                        yield ParsedRows(rows, groups, times, file_index, source.origin)

    def _write_rows(self, blocks: Iterable[SeriesRows]) -> None:
        spools: defaultdict[str, Spool] = defaultdict(lambda: Spool(self._files))
        row_count, group_count, has_imputed = 0, 0, False
        #: The first row of the series that has not ended yet, and whether it starts a group.
        unfinished = np.empty((0, 2), np.int64)
        for block in blocks:
            if block.is_imputed is not None and self._pipeline.sampling.step_count > 1:
                block.rows[block.is_imputed, self._width : -1] = np.nan
            spools["values"].write(block.rows[:, : self._width].tobytes())
            spools["labels"].write(block.rows[:, self._width : -1].tobytes())
            spools["locations"].write(block.rows[:, -1].tobytes())
            self.checksum = zlib.crc32(block.rows[:, :-1].tobytes(), self.checksum)
            if block.times is not None:
                spools["times"].write(block.times.tobytes())
            if block.is_imputed is not None:
                spools["imputed"].write(block.is_imputed.tobytes())
                has_imputed |= bool(block.is_imputed.any())
            if len(indices := np.flatnonzero(block.starts_series)):
                starts = np.vstack(
                    [unfinished, np.column_stack([row_count + indices, block.starts_group[indices]])]
                )
                spools["lengths"].write(np.column_stack([np.diff(starts[:, 0]), starts[:-1, 1]]).tobytes())
                unfinished = starts[-1:]
            row_count += len(block.rows)
            group_count += int(np.count_nonzero(block.starts_group))
        origin, window = self._origin, self._pipeline.sampling.window
        if not row_count:
            raise origin.error("has a header, but no rows")
        spools["lengths"].write(np.array([row_count - unfinished[0, 0], unfinished[0, 1]]).tobytes())
        self.rows = spools["values"].array(origin, np.float64, (self._width,))
        self.labels = (
            spools["labels"].array(origin, np.float64, (self._label_width,)) if self._label else None
        )
        self._locations = spools["locations"].array(origin, np.float64)
        self.times = spools["times"].array(origin, np.float64, (1,)) if "times" in spools else None
        self.is_imputed = spools["imputed"].array(origin, bool, (1,)) if has_imputed else None
        self.series = Series(spools["lengths"].array(origin, np.int64, (2,)), row_count, group_count, window)
