"""Choosing a share of each class, in memory that grows with the classes and not the samples."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.data.order import permute
from nntrainer_cli.ops.random import hash_bits, make_key
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.splitting.folds import Fold

#: Each call yields the class ids of all items, in chunks.
type Strata = Callable[[], Iterator[Array]]


def _count_classes(strata: Strata, class_count: int) -> Array:
    counts = np.zeros(class_count, np.int64)
    for chunk in strata():
        counts += np.bincount(chunk, minlength=class_count)
    return counts


def _rank_items(strata: Strata, class_count: int) -> Iterator[tuple[Array, Array]]:
    """Yield each chunk of class ids, with the number of earlier items of each item's class."""
    seen = np.zeros(class_count, np.int64)
    for chunk in strata():
        counts, ranks = np.bincount(chunk, minlength=class_count), np.empty_like(chunk)
        ranks[chunk.astype(np.min_scalar_type(class_count)).argsort(kind="stable")] = np.arange(len(chunk))
        yield chunk, ranks + (seen + counts - counts.cumsum())[chunk]
        seen += counts


def _compute_quotas(counts: Array, fraction: float, seed: int) -> Array:
    """How many of each class to hold out: shares rounded so that the total is right, and neither side empty."""
    total = min(max(1, round(fraction * counts.sum())), counts.sum() - 1)
    quotas: Array = np.floor(counts * fraction).astype(np.int64)
    ties = hash_bits(make_key(seed, "quota"), np.arange(len(counts)))
    # The largest remainders round up, but a class gives its last sample only when no other can give one.
    order = np.lexsort((ties, quotas - counts * fraction, counts - quotas <= 1, counts == 0))
    quotas[order[: max(0, total - quotas.sum())]] += 1
    return quotas


def draw_held_out(
    strata: Strata, class_count: int, fraction: float, seed: int, fold: Fold | None = None
) -> Iterator[Array]:
    """For each chunk of `strata`, yield whether each item is in a seeded `fraction` of its class, or in `fold`."""
    counts = _count_classes(strata, class_count)
    quotas = _compute_quotas(counts, fraction, seed)
    select = fold and fold.create_selector(counts, partial(_compute_quotas, fraction=fraction, seed=seed))
    for chunk, ranks in _rank_items(strata, class_count):
        is_present = np.bincount(chunk, minlength=class_count) > 0
        keys = make_key(seed, "split", np.flatnonzero(is_present).astype(np.uint64))
        ranks = permute(keys, counts[is_present], ranks, (is_present.cumsum() - 1)[chunk])
        yield select(chunk, ranks) if select else ranks < quotas[chunk]


def select_latest(strata: Strata, class_count: int, fraction: float) -> Iterator[Array]:
    """For each chunk of `strata`, yield whether each item is in the last `fraction` of its class.

    The cut moves to the nearest start of a run of the class, so that no run is on both sides, unless that would hold
    out more than twice `fraction` or, if it is more, half of the class.
    """
    counts = _count_classes(strata, class_count)
    targets = np.maximum(1, counts - np.rint(counts * fraction).astype(np.int64))
    earliest = np.maximum(1, counts * min(0.5, 1 - 2 * fraction))
    cuts, errors, previous = targets.copy(), counts.copy(), -1
    for chunk, ranks in _rank_items(strata, class_count):
        is_candidate = (np.diff(chunk, prepend=previous) != 0) & (ranks >= earliest[chunk])
        classes, ranks, previous = chunk[is_candidate], ranks[is_candidate], chunk[-1]
        distances = np.abs(ranks - targets[classes])
        np.minimum.at(errors, classes, distances)
        is_nearest = distances == errors[classes]
        cuts[classes[is_nearest]] = ranks[is_nearest]
    for chunk, ranks in _rank_items(strata, class_count):
        yield ranks >= cuts[chunk]
