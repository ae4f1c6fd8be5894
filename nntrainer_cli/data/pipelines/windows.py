"""Forming the windows of rows as they arrive, for all groups of a batch at once."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.data.disk_arrays import samples_per_chunk
from nntrainer_cli.data.pipelines.resampling import Resampler
from nntrainer_cli.data.pipelines.table import TablePipeline, index_groups
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.on_disk import Shelf

#: The states that are held in memory, and the size of an entry without its name and its values.
_MAX_STATE_BYTES, _ENTRY_BYTES = 768 << 10, 160
#: The columns that follow a row's values: its time, the steps since the previous row, and since its series' start.
_TIME, _STEPS, _AGE = -3, -2, -1


class _GroupStates:
    """An array of one shape for each group. Those that exceed `_MAX_STATE_BYTES` wait on disk."""

    def __init__(self, initial: Array, resources: ExitStack) -> None:
        self._initial, self._shape, self._resources = initial.tobytes(), initial.shape, resources
        self._states: dict[str, bytes] = {}
        self._shelf: Shelf | None = None
        self._size_bytes = 0

    def load(self, names: list[str]) -> Array:
        states = list(map(self._states.get, names, repeat(self._initial)))
        for index, name in enumerate(names) if self._shelf else ():
            if self._shelf and name not in self._states:
                states[index] = self._shelf.get(ascii(name).encode()) or self._initial
        return np.frombuffer(b"".join(states)).reshape(len(names), *self._shape)

    def store(self, names: list[str], states: Array) -> None:
        if self._size_bytes > _MAX_STATE_BYTES and len(self._states) > 1:
            from nntrainer_cli.data.on_disk import shelf_on_disk

            self._shelf = self._shelf or self._resources.enter_context(shelf_on_disk())
            for name, state in self._states.items():
                self._shelf.put(ascii(name).encode(), state)
            self._states, self._size_bytes = {}, 0
        added = set(names).difference(self._states)
        self._size_bytes += 4 * sum(map(len, added)) + len(added) * (len(self._initial) + _ENTRY_BYTES)
        contents = states.reshape(len(names), -1).view(f"V{len(self._initial)}")[:, 0].tolist()
        self._states.update(zip(names, contents, strict=True))


class Windows:
    """A group's state is its last `window` rows, without those that repeat a time."""

    def __init__(self, pipeline: TablePipeline, width: int, resources: ExitStack) -> None:
        """A row has `width` stored values."""
        self._window, self._stride = pipeline.sampling.window, pipeline.sampling.stride
        self.resampler = Resampler(pipeline, width)
        initial = np.zeros((self._window, width + 3))
        initial[:, _TIME:] = np.nan, 1, -1
        self._states = _GroupStates(initial, resources)

    def find_late_rows(self, times: Array, groups: list[str] | None) -> Array:
        """Return the indices of the rows whose time is before that of an earlier row of their group."""
        names, group_indices = index_groups(groups, len(times))
        times = np.concatenate([self._states.load(names)[:, -1, _TIME], times])
        group_indices = np.concatenate([np.arange(len(names)), group_indices])
        # Ranks that grow with the group make one running maximum serve all groups.
        distinct, ranks = np.unique_inverse(np.nan_to_num(times, nan=-np.inf))
        order = group_indices.argsort(kind="stable")
        keys = (group_indices * len(distinct) + ranks)[order]
        late: Array = order[(keys < np.maximum.accumulate(keys)) & ~np.isnan(times[order])]
        return np.sort(late - len(names))

    def add_rows(
        self, values: Array, groups: list[str] | None, times: Array | None, chunk_size: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yield the indices of the rows of `values` that complete a window, and those windows, in chunks."""
        # With groups, each row may bring a whole state into the table.
        step = chunk_size if groups else max(chunk_size, samples_per_chunk(8 * (values.shape[1] + 3)))
        for start in range(0, len(values), step):
            part = slice(start, start + step)
            part_times = None if times is None else times[part]
            for indices, windows in self._add_part(
                values[part], groups and groups[part], part_times, chunk_size
            ):
                yield start + indices, windows

    def _add_part(
        self, values: Array, groups: list[str] | None, times: Array | None, chunk_size: int
    ) -> Iterator[tuple[Array, Array]]:
        window, (names, group_indices) = self._window, index_groups(groups, len(values))
        # `table` has each group's state, followed by its new rows. Those are at `rows`.
        counts = np.bincount(group_indices)
        ends = (counts + window).cumsum()
        order = group_indices.argsort(kind="stable")
        rows = np.empty(len(values), np.intp)
        rows[order] = np.arange(len(values)) + window * (group_indices[order] + 1)
        table = np.empty((ends[-1], values.shape[1] + 3))
        table[(ends - counts)[:, None] + np.arange(-window, 0)] = self._states.load(names)
        table[rows, :_TIME], table[rows, _TIME] = values, np.nan if times is None else times
        steps = self.resampler.count_steps(table[rows - 1, _TIME], table[rows, _TIME])
        table[rows, _STEPS], table[rows, _AGE] = np.abs(steps), np.where(steps < 0, 0, np.nan)

        positions = table[:, _STEPS].cumsum().astype(np.int64)
        anchors = np.maximum.accumulate(np.where(np.isnan(table[:, _AGE]), 0, np.arange(len(table))))
        table[:, _AGE] = table[anchors, _AGE] + positions - positions[anchors]
        kept = np.flatnonzero(table[:, _STEPS])
        self._states.store(names, table[kept[kept.searchsorted(ends)[:, None] + np.arange(-window, 0)]])

        first_steps = table[rows, _AGE] - (window - 1)
        completing = np.flatnonzero((first_steps >= 0) & (first_steps % self._stride == 0))
        kept_values, kept_positions = table[kept, :_TIME], positions[kept]
        for start in range(0, len(completing), chunk_size):
            indices = completing[start : start + chunk_size]
            windows = self._sample_windows(kept_values, kept_positions, positions[rows[indices]])
            windows[:, -1] = values[indices]  # A row that repeats a time ends its own window.
            yield indices, windows.reshape(len(indices), -1)

    def _sample_windows(self, rows: Array, positions: Array, ends: Array) -> Array:
        """Return [len(ends), window, width]. Where windows overlap, each position is sampled once."""
        window, first, last = self._window, int(ends.min()) - self._window + 1, int(ends.max())
        if last - first >= window * len(ends):
            requested = ends[:, None] + np.arange(1 - window, 1)
            return self.resampler.sample_rows(rows, positions, requested.ravel()).reshape(
                len(ends), window, -1
            )
        series = self.resampler.sample_rows(rows, positions, np.arange(first, last + 1))
        shape, strides = (
            (len(series) - window + 1, window, series.shape[1]),
            (series.strides[0], *series.strides),
        )
        windows: Array = np.ndarray(shape, series.dtype, series, strides=strides)[ends - window + 1 - first]
        return windows
