"""The rules by which windows follow a clock, for stored and for streamed rows alike."""

import numpy as np

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array


class Resampler:
    """Each row has a position, which counts the clock's steps. A position without a row is imputed."""

    def __init__(self, pipeline: TablePipeline, width: int) -> None:
        """A row has `width` values, and starts with those of the table's feature."""
        self._clock, self._max_gap = pipeline.clock, pipeline.sampling.max_gap
        self._is_continuous = np.zeros(width, bool)
        if pipeline.table and not pipeline.table.scaling.gives_indices:
            self._is_continuous[: len(pipeline.table.columns)] = True
            self._is_continuous[pipeline.table.category_indices] = False
        self._gap_count = self._repeat_count = 0

    def count_steps(self, previous_times: Array, times: Array, starts_file: Array | None = None) -> Array:
        """Return the steps from each previous row: 0 for a repeated time, and -1 if the series ends there.

        A gap before a row that `starts_file` gets no warning.
        """
        if not self._clock or self._clock.is_implicit:
            return np.ones(len(times), np.int64)
        steps = self._clock.count_steps(previous_times, times)
        is_gap = steps > self._max_gap + 1
        self._gap_count += int((is_gap if starts_file is None else is_gap & ~starts_file).sum())
        self._repeat_count += int((steps == 0).sum())
        return np.where(is_gap, -1, steps)

    def sample_rows(self, rows: Array, positions: Array, requested: Array) -> Array:
        """Return a row for each of `requested`, from `rows` at the increasing `positions`, which enclose them.

        Between two rows, a continuous value is interpolated linearly, and any other repeats the earlier row's.
        """
        indices = positions.searchsorted(requested, "right") - 1
        sampled: Array = rows.take(indices, axis=0)
        if len(missing := np.flatnonzero(positions[indices] != requested)):
            before = indices[missing]
            fractions = (requested[missing] - positions[before]) / (positions[before + 1] - positions[before])
            interpolated = rows[before] + fractions[:, None] * (rows[before + 1] - rows[before])
            sampled[missing] = np.where(
                self._is_continuous & ~np.isnan(interpolated), interpolated, rows[before]
            )
        return sampled

    def warn_irregular(self, origin: Origin) -> None:
        """Report the repeated times and the long gaps since the last call."""
        name = " and ".join(f"'{each}'" for each in self._clock.columns) if self._clock else ""
        if self._repeat_count:
            cause = f"{self._repeat_count} row(s) repeat the time of another in {name}"
            hint = "if they are of different series, name the column that tells those apart with 'group'"
            warn(origin.about(f"{cause}, and windows use the first row of each time; {hint}"))
        if self._gap_count:
            cause = f"{name} has {self._gap_count} gap(s) of more than {self._max_gap} rows, which no window spans"
            warn(origin.about(f"{cause}; if the rows are not missing, correct 'time_step'"))
        self._gap_count = self._repeat_count = 0
