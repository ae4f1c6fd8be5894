"""Which of the files given to inference continue each other in time, so that windows span them as in training."""

from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.data.sources.source import parse_batch
from nntrainer_cli.data.sources.table import TableSource

_BATCH_ROWS = 4096


def read_time_range(pipeline: TablePipeline, source: TableSource) -> tuple[float, float]:
    """Return the first and the last time in `source`, or NaN if it has none. Bad cells are ignored."""
    assert pipeline.clock
    pipeline.select_columns(source)
    first = last = np.nan
    for batch in source.read_batches(_BATCH_ROWS):
        for _, times in parse_batch(batch, pipeline.clock.parse, lambda error: None):
            first, last = (
                float(np.fmin.reduce(times, initial=first)),
                float(np.fmax.reduce(times, initial=last)),
            )
    return first, last


def find_chains(pipeline: TablePipeline, ranges: Sequence[tuple[float, float]]) -> list[list[int]]:
    """Return the indices of `ranges`, in lists in which each file continues the one before it.

    The lists are in the order of their lowest indices, so unrelated files keep their order.
    """
    assert pipeline.clock
    firsts, lasts = np.array(ranges).T
    order = firsts.argsort(kind="stable")
    ends, starts = lasts[order[:-1]], firsts[order[1:]]
    continues = (ends <= starts) & (pipeline.clock.count_steps(ends, starts) <= pipeline.sampling.max_gap + 1)
    return sorted((each.tolist() for each in np.split(order, np.flatnonzero(~continues) + 1)), key=min)
