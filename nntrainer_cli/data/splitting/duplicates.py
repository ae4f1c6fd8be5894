"""Splitting a set that has duplicates. The copies of one input form a cluster, which goes to one side as a whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.external_sort import read_blocks, sort_records, spool_records
from nntrainer_cli.data.splitting.discrete_rows import FREQUENT_COUNT, FREQUENT_SHARE
from nntrainer_cli.data.splitting.stratify import Strata
from nntrainer_cli.ops.tensor import Array

#: Clusters are stratified by class and by size, in this many powers of 2, so that the split has the right size.
_SIZE_BUCKETS = 8
#: In place of a stratum: the item has the side of its cluster's first item; it stays in training.
_FOLLOWER, _TRAINING = -1, -2


def _create_records(hashes: DiskArray, strata: Strata) -> Iterator[Array]:
    """Yield (hash, index, class) for each item."""
    start = 0
    for classes in strata():
        indices = np.arange(start, start + len(classes))
        yield np.stack([hashes.take(indices)[:, 0], indices, classes], axis=1)
        start += len(classes)


def _find_clusters(records: Iterable[Array], max_copies: float, max_held_out: float) -> Iterator[Array]:
    """Yield (sort key, index, stratum) for each item. The key orders clusters by their first item, which leads them.

    The split thus depends on which items are equal, and not on their hashes.
    """
    for block, is_complete in sort_records(records):
        hashes, indices, classes = block.T
        starts = np.flatnonzero(np.diff(hashes, prepend=-1))
        lengths = np.diff(starts, append=len(block))
        sizes = np.repeat(lengths if is_complete else np.iinfo(np.int64).max, lengths)
        is_independent = sizes > max_copies
        leaders = np.where(is_independent, indices, np.repeat(np.minimum.reduceat(indices, starts), lengths))
        sizes[is_independent] = 1
        strata = classes * _SIZE_BUCKETS + np.minimum(np.frexp(sizes)[1], _SIZE_BUCKETS) - 1
        strata[indices != leaders] = _FOLLOWER
        strata[sizes > max_held_out] = _TRAINING
        yield np.stack([2 * leaders + (indices != leaders), indices, strata], axis=1)


def _assign_clusters(clusters: DiskArray, held_out: Iterable[Array]) -> Iterator[Array]:
    """Yield 2 * index + side for each item. `held_out` has the side of each leader, block by block."""
    last_side = False
    for block, leader_sides in zip(read_blocks(clusters), held_out, strict=True):
        sides = np.concatenate([[last_side], leader_sides])[(block[:, 2] >= 0).cumsum()]
        last_side = sides[-1]
        yield (2 * block[:, 1] + (sides & (block[:, 2] != _TRAINING)))[:, None]


def split_clusters(
    hashes: DiskArray,
    strata: Strata,
    class_count: int,
    fraction: float,
    draw_held_out: Callable[[Strata, int], Iterator[Array]],
    max_copies: float,
    files: ExitStack,
) -> Iterator[Array] | None:
    """Return, in chunks, whether each item is held out; None if no class has two clusters to divide between the sides.

    Items that occur more than `max_copies` times are independent observations, and are assigned one by one.
    """
    # A larger cluster would be most of the validation set. It is held out only if there are too few others.
    for max_held_out, max_pinned in ((max(1.0, fraction * hashes.samples / 2), 0.7), (hashes.samples / 2, 1)):
        found = _find_clusters(_create_records(hashes, strata), max_copies, max_held_out)
        clusters = spool_records((block for block, _ in sort_records(found)), 3, files)

        def read_strata(clusters: DiskArray = clusters) -> Iterator[Array]:
            return (block[block[:, 2] >= 0, 2] for block in read_blocks(clusters))

        counts = np.zeros(class_count, np.int64)
        for chunk in read_strata():
            counts += np.bincount(chunk // _SIZE_BUCKETS, minlength=class_count)
        pinned_count = sum(np.count_nonzero(block[:, 2] == _TRAINING) for block in read_blocks(clusters))
        if counts.max() > 1 and pinned_count <= max_pinned * hashes.samples:
            held_out = draw_held_out(read_strata, class_count * _SIZE_BUCKETS)
            return (block[:, 0] % 2 == 1 for block, _ in sort_records(_assign_clusters(clusters, held_out)))
    return None


def _mark_copies(records: Iterable[Array], max_copies: float) -> Iterator[Array]:
    """Yield (index, side) for each (hash, index, is held out). The side of a held-out item's copy in training is -1."""
    for block, is_complete in sort_records(records):
        hashes, indices, sides = block.T
        starts = np.flatnonzero(np.diff(hashes, prepend=-1))
        lengths = np.diff(starts, append=len(block))
        is_shared = (np.maximum.reduceat(sides, starts) == 1) & (lengths <= max_copies) & is_complete
        yield np.stack([indices, np.where(np.repeat(is_shared, lengths), 2 * sides - 1, sides)], axis=1)


def mark_training_copies(hashes: DiskArray, held_out: DiskArray, files: ExitStack) -> DiskArray:
    """Return `held_out`, which is 0 or 1 for each item, with -1 for each copy of a held-out item in training.

    A frequent item, such as an idle sensor's row, is no copy.
    """
    records = _create_records(hashes, lambda: (block[:, 0] for block in read_blocks(held_out)))
    marked = _mark_copies(records, max(FREQUENT_COUNT, FREQUENT_SHARE * hashes.samples))
    return spool_records((block[:, 1] for block, _ in sort_records(marked)), 1, files)
