"""Finding the clock of a log: the keys `time` and `time_step`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.clock import Clock, TimeStep
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.pipelines.table import Sampling, index_groups
from nntrainer_cli.data.pipelines.time_order import TimeOrder
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.source import SourceBatch, parse_batch
from nntrainer_cli.data.times import DAY_SECONDS
from nntrainer_cli.errors import InputError, suggest, warn
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.row_chunks import hash_cells
from nntrainer_cli.scaffold.profiling.table_header import open_table_file
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile
from nntrainer_cli.scaffold.profiling.time_columns import (
    Candidate,
    choose_date_order,
    find_candidates,
    profile_numeric_dates,
)
from nntrainer_cli.scaffold.profiling.time_steps import add_open_hours, find_step

#: The first rows, from which the order and the step are found, and the rows of a batch.
_MAX_ROWS, _BATCH_ROWS = 60_000, 4096
_MAX_CANDIDATES = 4
#: With a larger fraction of repeated times, the clock is coarser than the rows, or there are several series.
_MAX_REPEAT_FRACTION = 0.25
#: A counter that restarts sooner is taken for a cycle, such as the minute of the hour.
_MIN_RESTART_ROWS = 100
#: A step is used only if this fraction of the windows still spans no long gap.
_MIN_WINDOW_FRACTION = 0.6


@dataclass
class FoundClock:
    columns: Sequence[ColumnMetadata]
    has_dates: bool
    #: The time of each row, in the order of training, and that of the previous row of its series or else NaN.
    times: Array
    previous_times: Array
    #: Whether the rows had to be sorted, and whether that is because they are newest first.
    is_reordered: bool
    is_reversed: bool
    step: str | None = None

    @property
    def repeat_fraction(self) -> float:
        return float(np.mean(self.times == self.previous_times))

    @property
    def step_days(self) -> float:
        """The typical days from one row to the next; 0 if the clock has no dates."""
        intervals = self.times - self.previous_times
        intervals = np.sort(intervals[intervals > 0])
        if not (self.has_dates and len(intervals)):
            return 0
        return float(TimeStep(self.step).size if self.step else intervals[len(intervals) // 2]) / DAY_SECONDS

    def describe(self) -> str:
        step = f", a row every {self.step}" if self.step else ""
        return (
            f"{' and '.join(each.name for each in self.columns)}{step}"
            + "; the rows are sorted by it" * self.is_reordered
        )

    def drop_sparse_step(self, window: int, horizon: int) -> None:
        """Let windows count rows if gaps would leave too few of them."""
        if not self.step:
            return
        sampling = Sampling(window, label_offset=horizon)
        steps = np.maximum(np.rint(TimeStep(self.step).measure_intervals(self.previous_times, self.times)), 1)

        def count_windows(starts_series: Array, row_steps: Array) -> int:
            positions = np.nan_to_num(row_steps).cumsum()
            ages = positions - np.maximum.accumulate(positions * starts_series)
            return int(np.count_nonzero(ages >= window + horizon - 1))

        is_first = ~(self.previous_times <= self.times)
        remaining = count_windows(is_first | (steps > sampling.max_gap + 1), steps)
        if remaining < _MIN_WINDOW_FRACTION * count_windows(is_first, np.ones(len(steps))):
            self.step = None


@dataclass
class ClockFinder:
    paths: Sequence[Path]
    profile: TableProfile
    keys: TableSection
    group: str | None
    #: False if rows are single samples, so that the clock serves only to split them.
    is_sequential: bool = True

    def _read_file(self, path: Path, clock: Clock) -> Iterator[tuple[Array, list[str] | None]]:
        """Yield the times and the groups of the rows. Bad cells, such as those of a row of units, are skipped."""

        def parse_rows(batch: SourceBatch) -> tuple[Array, list[str] | None]:
            return clock.parse(batch), list(map(str.strip, batch[self.group])) if self.group else None

        with open_table_file(
            path, self.profile.dialect, [each.name for each in self.profile.columns]
        ) as table:
            table.select_columns([*clock.columns, *filter(None, [self.group])])
            for batch in table.read_batches(_BATCH_ROWS):
                yield from (result for _, result in parse_batch(batch, parse_rows, lambda error: None))

    def _read_series(self, path: Path, clock: Clock, order: TimeOrder, max_rows: int) -> Array:
        """Return `FoundClock.times` and `previous_times` for about `max_rows` of a file.

        They are its first rows or, if it is shuffled, those that come first once it is sorted.
        """

        def join_blocks() -> tuple[Array, Array]:
            times, hashes = map(np.concatenate, zip(*blocks, strict=True))
            rows = np.lexsort((times, hashes) if order.needs_sorting else (hashes,))[:max_rows]
            return times[rows], hashes[rows]

        blocks, row_count = [(np.empty(0), np.empty(0, np.uint64))], 0
        for times, groups in self._read_file(path, clock):
            names, indices = index_groups(groups, len(times))
            order.add_rows(times, names, indices)
            blocks.append((times, hash_cells(ByteColumn.from_cells(names))[indices]))
            row_count += len(times)
            if row_count >= max_rows and (order.is_descending or not order.needs_sorting):
                break
            if row_count >= 2 * max_rows:
                blocks, row_count = [join_blocks()], max_rows
        order.finish()
        times, hashes = join_blocks()
        pairs = np.array([times, np.full(len(times), np.nan)])
        pairs[1, 1:] = np.where(hashes[1:] == hashes[:-1], times[:-1], np.nan)
        return pairs

    def _read_clock(self, candidate: Candidate, is_local: bool = False) -> FoundClock:
        """With `is_local`, UTC offsets are ignored, as they are by a step with open hours."""
        first = candidate.columns[0]
        date_order = self.keys.date_order or choose_date_order(first)
        clock = Clock(
            [each.name for each in candidate.columns],
            ("1 day" if is_local else "1 second") if candidate.has_dates else "1",
            date_order,
            self.profile.dialect,
        )
        orders, parts, row_count = [], [], 0
        for path in self.paths:
            orders.append(TimeOrder(clock, Origin(str(path))))
            parts.append(self._read_series(path, clock, orders[-1], _MAX_ROWS - row_count))
            if (row_count := row_count + parts[-1].shape[1]) >= _MAX_ROWS:
                break
        times, previous_times = np.concatenate(parts, axis=1)
        reordered = [order for order in orders if order.needs_sorting]
        is_reversed = bool(reordered) and all(order.is_descending for order in reordered)
        found = FoundClock(
            candidate.columns, candidate.has_dates, times, previous_times, bool(reordered), is_reversed
        )
        if found.repeat_fraction <= _MAX_REPEAT_FRACTION:
            found.step = find_step(found.previous_times, times, found.has_dates)
        if found.step and found.has_dates and (size := TimeStep(found.step).size) <= DAY_SECONDS / 4:
            if is_local:
                found.step = add_open_hours(found.step, times)
            elif np.nanmean(times - previous_times) > 1.1 * size:
                local = self._read_clock(candidate, True)
                return local if local.step and TimeStep(local.step).hours else found
        return found

    def _read_named_clock(self) -> FoundClock:
        by_key = {column_key(each.name): each for each in self.profile.columns}
        for name in self.keys.time:
            if column_key(name) not in by_key:
                raise InputError(f"{self.paths[0]}: has no column '{name}'; {suggest(name, by_key)}")
        first, *others = (by_key[column_key(name)] for name in self.keys.time)
        has_dates = bool(others or first.dates.count or profile_numeric_dates(first))
        return self._read_clock(Candidate([first, *others], has_dates, True))

    def _is_clock(self, candidate: Candidate, found: FoundClock) -> bool:
        """Dates are a clock unless they repeat. Numbers need more evidence, the more so if they are not in order."""
        if not np.any(found.times > found.previous_times) or found.repeat_fraction > _MAX_REPEAT_FRACTION:
            return False
        if candidate.has_dates and candidate.is_certain:
            return True
        if _MIN_RESTART_ROWS * np.count_nonzero(found.times < found.previous_times) > len(found.times):
            return False
        if not found.is_reordered:
            return candidate.is_certain or bool(found.step)
        if candidate.is_certain:
            # Numbers that seldom decrease are not shuffled. They wrap around, as 2350, 0, 10 do at midnight.
            numbers = candidate.columns[0].numbers
            return found.is_reversed or (bool(found.step) and 4 * numbers.falls > numbers.count)
        return bool(found.step) and candidate.has_dates

    def _find_series_column(self, found: FoundClock) -> str | None:
        """Return a column of few values that, with the clock, tells all sampled rows apart."""
        sample = self.profile.sample
        keys = sample.file_indices.astype(np.uint64)
        for metadata in found.columns:
            keys = keys * np.uint64(31) + hash_cells(metadata.sample)
        max_count = self.profile.rows / 8
        if len(keys) == self.profile.rows:
            max_count = min(max_count, 3 * len(keys) / len(np.unique_values(keys)))
        for each in self.profile.columns:
            is_code = each.texts > 2 * each.dates.count or (not each.texts and each.numbers.whole)
            is_few = 1 < each.distinct_count <= max_count
            if not (is_code and is_few) or each in (*found.columns, *self.profile.required):
                continue
            if len(np.unique_values(keys * np.uint64(31) + hash_cells(each.sample))) > 0.99 * len(keys):
                return each.name
        return None

    def find_clock(self) -> FoundClock | None:
        """Return the clock that `keys` name, or else the likeliest. Interleaved series without a group are an error."""
        found = self._select_clock()
        return replace(found, step=None) if found and not self.is_sequential else found

    def _select_clock(self) -> FoundClock | None:
        if self.keys.given("time") and not self.keys.time:
            return None
        if self.keys.time:
            found = self._read_named_clock()
            found.step = self.keys.time_step or found.step
            return found
        excluded = {column_key(name) for name in (*self.keys.ignore, *filter(None, [self.group]))}
        columns = [each for each in self.profile.columns if column_key(each.name) not in excluded]
        candidates = find_candidates([each for each in columns if each not in self.profile.required])
        coarse = None
        for candidate in islice(candidates, _MAX_CANDIDATES):
            if coarse and not candidate.is_certain:
                continue
            found = self._read_clock(candidate)
            if self._is_clock(candidate, found):
                return found
            has_repeats = found.repeat_fraction > _MAX_REPEAT_FRACTION and np.any(
                found.times > found.previous_times
            )
            if has_repeats and candidate.is_certain and (candidate.has_dates or not found.is_reordered):
                coarse = coarse or found
        return self._check_coarse_clock(coarse) if coarse and self.is_sequential else coarse

    def _check_coarse_clock(self, found: FoundClock) -> FoundClock | None:
        """Return a clock whose times repeat, if its rows are in order or in the reverse order."""
        name = found.columns[0].name
        cause = f"{self.paths[0]}: many rows have the same time in '{name}'"
        if self.group is None and (group := self._find_series_column(found)):
            hint = f"use --group '{group}', or --set 'train_set.time={name}' if they are one series"
            raise InputError(f"{cause}, and '{group}' tells them apart; {hint}")
        if found.is_reordered and not found.is_reversed:
            hint = "if these are several series, name their column with --group"
            warn(f"{cause}, which is not in order, so windows take the rows in file order; {hint}")
            return None
        return found
