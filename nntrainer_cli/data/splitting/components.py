"""Joining two partitions of the same items, in fixed memory."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.external_sort import read_blocks, sort_records, spool_records
from nntrainer_cli.ops.tensor import Array


def _create_records(first: DiskArray, second: DiskArray) -> Iterator[Array]:
    """Yield (first key, second key, component, index) for each item, which starts as a component of its own."""
    for (start, keys), (_, other_keys) in zip(first.chunks(), second.chunks(), strict=True):
        indices = np.arange(start, start + len(keys))
        yield np.column_stack([keys, other_keys, indices + 1, indices])


def _propagate_components(records: Iterable[Array]) -> Iterator[Array]:
    """Give the records of each first key their lowest component, and swap their two keys."""
    for block, is_complete in sort_records(records):
        starts = np.flatnonzero(np.diff(block[:, 0], prepend=-1))
        lowest = np.repeat(np.minimum.reduceat(block[:, 2], starts), np.diff(starts, append=len(block)))
        lowest *= is_complete  # All keys that exceed a block share component 0.
        yield np.column_stack([block[:, 1], block[:, 0], lowest, block[:, 3]])


def find_components(first: DiskArray, second: DiskArray) -> Iterator[Array]:
    """Yield, in chunks, each item's connected component, where equal keys in `first` or in `second` connect items."""
    records, previous_total = _create_records(first, second), None
    with ExitStack() as files:
        while True:
            with files.pop_all():  # closes the previous round's file
                stored = spool_records(_propagate_components(records), 4, files)
            # Components only decrease, so an equal total means that none has changed.
            records, total = read_blocks(stored), sum(int(block[:, 2].sum()) for block in read_blocks(stored))
            if total == previous_total:
                break
            previous_total = total
        for block, _ in sort_records(block[:, [3, 2]] for block in records):
            yield block[:, 1]
