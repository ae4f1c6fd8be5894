"""Arranging a table's parsed rows in series: by group, by file and by time."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrainer_cli.data.disk_arrays import Origin, samples_per_chunk
from nntrainer_cli.data.external_sort import encode_key, sort_by_key
from nntrainer_cli.data.object_spool import ObjectSpool
from nntrainer_cli.data.pipelines.table import ParsedRows, SeriesRows, TablePipeline, index_groups
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.pipelines.time_order import TimeOrder

#: A group with a longer name is sorted by its first bytes and by checksums.
_MAX_NAME_BYTES = 256


class _SortedRows(NamedTuple):
    """A row's last value is its time, if the table has a clock."""

    rows: Array
    starts_group: Array
    starts_file: Array


def _encode_name(name: str) -> bytes:
    text = name.encode(errors="surrogatepass")
    if len(text) <= _MAX_NAME_BYTES:
        return text
    return text[:_MAX_NAME_BYTES] + b"%08x%08x" % (zlib.crc32(text), zlib.crc32(text[::-1]))


class _Sorter:
    """The rows wait on disk until every file's order and the longest group name are known."""

    def __init__(self, pipeline: TablePipeline, width: int, files: ExitStack) -> None:
        self._pipeline, self._spool = pipeline, ObjectSpool(files)
        self._width = width + bool(pipeline.clock)
        self._name_bytes = 1
        self._orders: dict[int, TimeOrder] = {}

    def add_rows(self, parsed: ParsedRows) -> None:
        names, group_indices = index_groups(parsed.groups, len(parsed.rows))
        encoded = np.array(list(map(_encode_name, names)))
        self._name_bytes = max(self._name_bytes, encoded.itemsize)
        rows, key_times = parsed.rows, None
        if (clock := self._pipeline.clock) and parsed.times is not None:
            from nntrainer_cli.data.pipelines.time_order import TimeOrder

            if parsed.file_index not in self._orders:
                self._finish_file()
                self._orders[parsed.file_index] = TimeOrder(clock, parsed.origin)
            key_times = self._orders[parsed.file_index].add_rows(parsed.times, names, group_indices)
            rows = np.column_stack([rows, parsed.times])
        self._spool.append((parsed.file_index, encoded, group_indices, key_times, rows))

    def _finish_file(self) -> None:
        if self._orders:
            next(reversed(self._orders.values())).finish()

    def _rank_files(self) -> dict[int, int]:
        """Files are in the order of their first times. Only a forecast's split needs that from an implicit clock."""
        clock = self._pipeline.clock
        if not clock or (clock.is_implicit and not self._pipeline.sampling.label_offset):
            return {}
        ordered = sorted(self._orders, key=lambda index: self._orders[index].min_time)
        return {index: rank for rank, index in enumerate(ordered)}

    def _read_records(self) -> Iterator[Array]:
        """A record is a key, of the group's name, the file's rank, the time and the row's index, and then the row."""
        ranks, row_count = self._rank_files(), 0
        step = 4 * samples_per_chunk(self._name_bytes + 8 * self._width)
        for file_index, names, group_indices, times, rows in self._spool:
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                indices = row_count + np.arange(len(rows))[part]
                key = encode_key(
                    names[group_indices[part]].astype(f"S{self._name_bytes}"),
                    np.full(len(indices), ranks.get(file_index, file_index), np.int16),
                    *(
                        self._orders[file_index].get_sort_keys(times[part], indices)
                        if self._orders
                        else [indices]
                    ),
                )
                yield np.concatenate([key, rows[part].view(np.uint8)], axis=1)
            row_count += len(rows)

    def read_sorted(self) -> Iterator[_SortedRows]:
        self._finish_file()
        name_bytes = self._name_bytes
        key_bytes = name_bytes + 10 + 8 * bool(self._orders)
        records = self._read_records()
        is_sorted = not any(order.needs_sorting for order in self._orders.values())
        is_sorted &= all(index == rank for index, rank in self._rank_files().items())
        if self._pipeline.sampling.group or not is_sorted:
            records = sort_by_key(records, key_bytes)
        last_key = np.full((1, name_bytes + 2), 255, np.uint8)  # No UTF-8 text has that byte.
        for block in records:
            keys = np.concatenate([last_key, block[:, : name_bytes + 2]])
            names, series = (keys[:, :size].view(f"S{size}")[:, 0] for size in (name_bytes, name_bytes + 2))
            rows, last_key = block[:, key_bytes:].copy().view(np.float64), keys[-1:]
            groups = series if self._pipeline.sampling.split == "files" else names
            yield _SortedRows(rows, groups[1:] != groups[:-1], series[1:] != series[:-1])


def _resample_rows(
    pipeline: TablePipeline, blocks: Iterable[_SortedRows], width: int, origin: Origin
) -> Iterator[SeriesRows]:
    """Impute missing rows and drop repeated times. With a `time_step`, a file continues the one before it."""
    from nntrainer_cli.data.pipelines.resampling import Resampler

    assert pipeline.clock
    resampler, last_row = Resampler(pipeline, width + 1), np.full((1, width + 1), np.nan)
    chunk_size = 4 * samples_per_chunk(last_row.nbytes)
    for block in blocks:
        rows = np.concatenate([last_row, block.rows])
        starts_series = block.starts_group if pipeline.clock.step else block.starts_file
        previous_times = np.where(starts_series, np.nan, rows[:-1, -1])
        steps = resampler.count_steps(previous_times, rows[1:, -1], block.starts_file)
        starts_series = starts_series | (block.starts_file & np.isnan(previous_times + rows[1:, -1]))
        starts_series, is_kept = starts_series | (steps < 0), steps != 0
        rows = rows[np.concatenate([[True], is_kept])]
        positions = np.concatenate([[0], np.abs(steps[is_kept]).cumsum()])
        flags = np.concatenate(
            [[[False, False]], np.column_stack([starts_series, block.starts_group])[is_kept]]
        )
        last_row = rows[-1:].copy()
        for start in range(1, positions[-1] + 1, chunk_size):
            requested = np.arange(start, min(start + chunk_size, positions[-1] + 1))
            indices = positions.searchsorted(requested)
            sampled, is_imputed = (
                resampler.sample_rows(rows, positions, requested),
                positions[indices] != requested,
            )
            starts = flags[indices]
            yield SeriesRows(sampled[:, :-1], starts[:, 0], starts[:, 1], sampled[:, -1], is_imputed)
    resampler.warn_irregular(origin)


def arrange_series(
    pipeline: TablePipeline, parsed: Iterable[ParsedRows], width: int, origin: Origin
) -> Iterator[SeriesRows]:
    """Yield the `parsed` rows, of `width` values, by group name, then by file, then by time."""
    with ExitStack() as files:
        sorter, clock = _Sorter(pipeline, width, files), pipeline.clock
        for each in parsed:
            sorter.add_rows(each)
        if clock and not clock.is_implicit and pipeline.sampling.is_sequential:
            yield from _resample_rows(pipeline, sorter.read_sorted(), width, origin)
            return
        for rows, starts_group, starts_file in sorter.read_sorted():
            times = rows[:, -1] if clock and not clock.is_implicit else None
            yield SeriesRows(rows[:, :width], starts_file, starts_group, times)
