"""Permutation importance: how much the loss rises when one source column is shuffled among the samples."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.external_sort import spool_records
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.order import permute
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.ops.random import make_key
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.metrics import MetricAccumulator
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.report.section import Bars
from nntrainer_cli.training.batching import create_batcher

_MAX_COLUMNS = 1000
_LISTED_COLUMNS = 25
#: The samples of one pass over numbers, of one over images, clips or texts, and of all passes.
_MAX_ROWS, _MAX_FILES, _MAX_TOTAL_SAMPLES = 4000, 300, 200_000
#: A small set is shuffled several times, so that one permutation's chance counts for less.
_MAX_REPEATS = 5


@dataclass(kw_only=True)
class _ShuffledField(Field):
    """Reads one column, or with a `column` of None the whole field, from the partner of each sample."""

    column: int | None
    #: Sorted indices of stored samples, and the partner of each.
    indices: Array
    partners: Array

    def read(self, indices: Array, out: Array, key: int | None = None) -> None:
        partners = self.partners[self.indices.searchsorted(indices)]
        if self.column is None:
            return super().read(partners, out)
        step = self.feature.get_chunk_size(self.array.sample_bytes)
        columns = slice(self.column, None, len(self.feature.columns))  # in each row of a window
        for start in range(0, len(indices), step):
            chunk = slice(start, start + step)
            values = self.array.take(indices[chunk])
            values[:, columns] = self.array.take(partners[chunk])[:, columns]
            self.feature.encode(values, out[chunk])


def _list_columns(dataset: Dataset) -> Iterator[tuple[str, int, int | None]]:
    """Yield the name of each source column, the index of its input, and its index there if that is a table."""
    for input_index, field in enumerate(dataset.inputs):
        columns = field.feature.columns
        if field.feature.is_tabular:
            yield from ((name, input_index, index) for index, name in enumerate(columns))
        elif columns:
            yield ", ".join(columns), input_index, None


def _compute_loss(run: Run, dataset: Dataset) -> float:
    batcher, accumulator = create_batcher(run), MetricAccumulator()
    batcher.expect_pass("score", dataset)
    for program in batcher.run_pass("score", dataset):
        accumulator.add(program, len(program.labels[0]))
    return accumulator.average(accumulator.loss)


def compute_importance(run: Run, dataset: Dataset) -> Bars | None:
    """Return None unless the inputs come from several columns, and the labels from others."""
    columns = list(_list_columns(dataset))
    if not 1 < len(columns) <= _MAX_COLUMNS or dataset.samples < 2:
        return None
    if any(task.labels_are_inputs for task in run.plan.model.tasks):
        return None
    is_tabular = all(field.feature.is_tabular for field in dataset.inputs)
    limit = min(_MAX_ROWS if is_tabular else _MAX_FILES, _MAX_TOTAL_SAMPLES // len(columns))
    sample_count = min(dataset.samples, limit)
    repeat_count = min(_MAX_REPEATS, limit // sample_count)
    indices = permute(make_key(run.seed, "importance"), dataset.samples, np.arange(sample_count))
    indices = np.sort(dataset.selection.take(indices)[:, 0] if dataset.selection else indices).astype(
        np.int64
    )
    orders = [
        permute(make_key(run.seed, "importance", n), sample_count, np.arange(sample_count))
        for n in range(repeat_count)
    ]
    rises: list[tuple[str, float]] = []
    with ExitStack() as files:
        subset = replace(dataset, selection=spool_records([indices], 1, files))
        loss = _compute_loss(run, subset)
        for name, input_index, column in columns:
            report_progress("permutation importance", "columns", len(rises), len(columns))
            inputs, field, total = list(subset.inputs), subset.inputs[input_index], 0.0
            for order in orders:
                inputs[input_index] = _ShuffledField(
                    field.array,
                    field.feature,
                    field.indirection,
                    column=column,
                    indices=indices,
                    partners=indices[order],
                )
                total += _compute_loss(run, replace(subset, inputs=inputs)) - loss
            rises.append((name, total / repeat_count))
    rises.sort(key=lambda pair: -pair[1])
    caption = (
        f"The rise of the loss, from {loss:.4g}, when a column is shuffled among {sample_count} samples."
    )
    if len(rises) > _LISTED_COLUMNS:
        caption += f" These are the first {_LISTED_COLUMNS} of {len(rises)} columns."
    caption += " Correlated columns can stand in for each other."
    return Bars(
        "Permutation importance",
        caption,
        [(name, rise, f"{rise:+.3g}") for name, rise in rises[:_LISTED_COLUMNS]],
    )
