"""Counting the samples that a user's own sets share."""

from collections.abc import Iterator, Sequence

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.external_sort import sort_records
from nntrainer_cli.data.splitting.split import get_coincident_share, get_max_copies
from nntrainer_cli.ops.tensor import Array

#: The low bits of a sort key, which hold the index of the sample's set.
_SET_MASK = 3


def _create_keys(sets: Sequence[Dataset]) -> Iterator[Array]:
    for index, dataset in enumerate(sets):
        for hashes in dataset.hash_inputs():
            yield (hashes & ~_SET_MASK | index)[:, None]


def count_shared_samples(sets: Sequence[Dataset]) -> Array:
    """Return [i, j]: how many samples of `sets[j]` have an input that first occurs in `sets[i]`, for i < j.

    Rows that repeat by nature or by coincidence are not counted.
    """
    counts, distinct_count, last_leader = np.zeros((len(sets), len(sets)), np.int64), 0, -1
    for block, _ in sort_records(_create_keys(sets)):
        keys = np.concatenate([[last_leader], block[:, 0]])
        is_leader = np.diff(keys | _SET_MASK) != 0
        leaders = np.concatenate([[last_leader], block[is_leader, 0]])[is_leader.cumsum()]
        np.add.at(counts, (leaders & _SET_MASK, block[:, 0] & _SET_MASK), 1)
        distinct_count, last_leader = distinct_count + int(is_leader.sum()), leaders[-1]
    counts = np.triu(counts, 1)
    counts *= counts > [get_coincident_share(sets[0].inputs) * dataset.samples for dataset in sets]
    return counts * (counts.any() and get_max_copies(sets[0].inputs, distinct_count) > 1)
