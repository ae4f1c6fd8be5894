"""How the rows of one file are ordered in time, and the keys that sort them."""

from itertools import repeat

import numpy as np

from nntrainer_cli.data.clock import Clock
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array

#: The groups whose first and last times are remembered. A file with more of them is sorted unless it is in order.
_MAX_GROUPS = 4096


class TimeOrder:
    """Compares each row's time with the previous one of its group."""

    def __init__(self, clock: Clock, origin: Origin) -> None:
        self._clock, self._origin = clock, origin
        #: The first and the last time of each group, by the hash of its name.
        self._ranges: dict[int, list[float]] = {}
        self._is_exact = self._is_ascending = True
        #: Restarts are the decreases that return to about a group's first time, as a new recording does.
        self._increase_count = self._decrease_count = self._restart_count = 0
        self._previous_time, self.min_time = -np.inf, np.inf

    def add_rows(self, times: Array, names: list[str], group_indices: Array) -> Array:
        """Return `times`, with that of the previous row where one is missing."""
        filled = np.concatenate([[self._previous_time], times])
        filled = filled[np.maximum.accumulate(np.where(np.isnan(filled), 0, np.arange(len(filled))))]
        self._is_ascending &= bool((filled[1:] >= filled[:-1]).all())
        self._previous_time = filled[-1]
        if len(rows := np.flatnonzero(~np.isnan(times))):
            rows = rows[group_indices[rows].argsort(kind="stable")]
            self._compare_times(times[rows], names, group_indices[rows])
        return np.asarray(filled[1:])

    def _compare_times(self, times: Array, names: list[str], group_indices: Array) -> None:
        """`times` are sorted by group."""
        self.min_time = min(self.min_time, times.min())
        starts = np.flatnonzero(np.diff(group_indices, prepend=-1))
        counts = np.diff(starts, append=len(times))
        keys = list(map(hash, map(names.__getitem__, group_indices[starts].tolist())))
        ranges = np.array(list(map(self._ranges.get, keys, repeat([np.nan, np.nan]))))
        previous = np.roll(times, 1)
        previous[starts] = ranges[:, 1]
        ranges[:, 0] = np.where(np.isnan(ranges[:, 0]), times[starts], ranges[:, 0])
        ranges[:, 1] = times[starts + counts - 1]
        first, is_decrease = ranges[:, 0].repeat(counts), times < previous
        elapsed, tolerance = times - first, (previous - first) / 100
        self._increase_count += int((times > previous).sum())
        self._decrease_count += int(is_decrease.sum())
        self._restart_count += int(
            (is_decrease & (-tolerance <= elapsed) & (elapsed <= 10 * tolerance)).sum()
        )
        if len(self._ranges) > _MAX_GROUPS:
            self._ranges, self._is_exact = {}, False
        self._ranges.update(zip(keys, ranges.tolist(), strict=True))

    @property
    def has_increased(self) -> bool:
        return self._increase_count > 0

    @property
    def is_descending(self) -> bool:
        return self._decrease_count > 3 * self._increase_count

    @property
    def needs_sorting(self) -> bool:
        if self._clock.is_implicit:
            return self.is_descending
        if not self._decrease_count:
            return not (self._is_exact or self._is_ascending)
        return self._restart_count < self._decrease_count or 4 * self._decrease_count > self._increase_count

    def finish(self) -> None:
        """An implicit clock may be some other date, so rows that are in neither order only get a warning."""
        self._ranges = {}
        if (
            self._clock.is_implicit
            and not self.is_descending
            and 9 * self._decrease_count > self._increase_count
        ):
            name = self._clock.columns[0]
            cause = (
                f"'{name}' decreases {self._decrease_count} time(s), and windows take the rows in file order"
            )
            warn(self._origin.about(f"{cause}; to sort them, set 'time = {name}' in [train_set]"))

    def get_sort_keys(self, times: Array, row_indices: Array) -> tuple[Array, Array]:
        """Return the keys of rows with the `times` that `add_rows` returned. Ties follow the file's direction."""
        if not self.needs_sorting:
            return np.zeros(len(times)), row_indices
        ties = -row_indices if self.is_descending else row_indices
        return np.zeros(len(times)) if self._clock.is_implicit else times, ties
