"""The contents of `eval --report`: each task's figures, and the importance of the input columns."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.jobs.evaluate import open_evaluation, score_samples
from nntrainer_cli.jobs.importance import compute_importance
from nntrainer_cli.runtime.metrics import MetricCollection, Metrics
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.report.section import Figure, Listing, Section
from nntrainer_cli.training.data_loader import Samples

#: Of a metric's table. The text and the JSON of `eval` have all.
_MAX_TABLE_ROWS = 200


class Report(NamedTuple):
    result: Metrics
    collection: MetricCollection
    #: By head name.
    figures: Mapping[str, Sequence[Figure]]
    importance: Figure | None


def estimate_report_memory(model: CompiledModel) -> MemoryOverhead:
    """Sections hold a few temporaries of the size of one sample."""
    sizes = (overheads.REPORT_BYTES_PER_HEAD + 16 * task.head.dims.size for task in model.tasks)
    return MemoryOverhead("report", overheads.REPORT_BYTES + sum(sizes))


def _add_locations(listing: Listing, data: Samples) -> Listing:
    """The directory that all files share is named once."""
    indices, caption = np.array(listing.sample_indices), listing.caption
    names = list(map(str, listing.sample_indices))
    if isinstance(data, Dataset):
        stored = data.selection.take(indices)[:, 0] if data.selection else indices
        locations = list(map(data.inputs[0].locate_sample, stored.tolist()))
        paths = [os.path.abspath(each.file) for each in locations]
        directory = os.path.commonpath(map(os.path.dirname, paths))
        pairs = zip(locations, paths, strict=True)
        names = [str(each._replace(file=os.path.relpath(path, directory))) for each, path in pairs]
        caption += f" Paths are relative to {os.path.join(os.path.relpath(directory), '')}."
    rows = zip(("sample", *names), listing.table, strict=True)
    return listing._replace(caption=caption, table=[(name, *cells) for name, cells in rows])


def _create_figures(metrics: Sequence[Metric], result: Metrics, data: Samples) -> Iterator[Figure]:
    """The tables that `eval` prints are among them, so a task without sections has those. Lists of samples are last."""
    sections, sample_lists = [each for each in metrics if isinstance(each, Section)], []
    for figure in (figure for section in sections for figure in section.create_figures(result.values)):
        if isinstance(figure, Listing) and figure.sample_indices:
            sample_lists.append(_add_locations(figure, data))
        else:
            yield figure
    for metric in metrics:
        if all(section.replaced is not metric for section in sections):
            for table in metric.create_tables(result.values):
                caption = f"The first {_MAX_TABLE_ROWS} rows." if len(table) > _MAX_TABLE_ROWS + 1 else ""
                title = f"By {table[0][0]}" if table[0][0] else "Details"
                yield Listing(title, caption, table[: _MAX_TABLE_ROWS + 1])
    yield from sample_lists


def create_report(run: Run, path: Path | None, exact_match: bool = False) -> Report:
    """Evaluate as `evaluate` does, with each task's sections among its metrics."""
    with open_evaluation(run, path, exact_match=exact_match) as (data, tasks, collection):
        metrics = {
            name: [*own, *task.create_report_sections(own)]
            for task, (name, own) in zip(tasks, collection.metrics.items(), strict=True)
        }
        result = score_samples(run, data, collection._replace(metrics=metrics))
        figures = {
            name: list(_create_figures(own, result.heads[name] if result.heads else result, data))
            for name, own in metrics.items()
        }
        importance = compute_importance(run, data) if isinstance(data, Dataset) else None
    return Report(result, collection, figures, importance)
