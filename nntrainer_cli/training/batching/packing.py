"""Bin packing of texts of different lengths into micro-batches, and the choice of their token capacities.

Each capacity needs its own bound calls, which take memory, so a data set gets only a few.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.training.batching.capacity import select_capacity

#: Capacities are multiples of this.
_ALIGNMENT = 8
#: A micro-batch of more tokens than this takes no less time for each token.
_EFFICIENT_CAPACITY = 256
#: The fixed cost of a micro-batch, in tokens: it has to read all the weights, however few tokens it has.
_MICRO_BATCH_COST = 24


class Bin(NamedTuple):
    """The indices of the samples of one micro-batch, and its token capacity."""

    indices: list[int]
    capacity: int


class Packing(NamedTuple):
    #: Ascending. The last is large enough for any sample.
    capacities: tuple[int, ...]
    max_samples: int

    def pack_bins(self, lengths: Sequence[int]) -> list[Bin]:
        """Pack samples of these `lengths`. Each capacity is tried as the limit, and the cheapest result is kept."""
        limits = (limit for limit in self.capacities if limit >= max(lengths, default=0))
        return min((self._pack_first_fit(lengths, limit) for limit in limits), key=_estimate_cost)

    def _pack_first_fit(self, lengths: Sequence[int], limit: int) -> list[Bin]:
        """First-fit decreasing, into bins of at most `limit` tokens."""
        members: list[list[int]] = []
        used: list[int] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            candidates = (
                n
                for n in range(len(used))
                if used[n] + lengths[index] <= limit and len(members[n]) < self.max_samples
            )
            if (bin_index := next(candidates, len(used))) == len(used):
                members.append([])
                used.append(0)
            members[bin_index].append(index)
            used[bin_index] += lengths[index]
        return [Bin(each, select_capacity(self.capacities, n)) for each, n in zip(members, used, strict=True)]


def _estimate_cost(bins: list[Bin]) -> int:
    return sum(each.capacity + _MICRO_BATCH_COST for each in bins)


def choose_packing(
    workload: Workload, batches: Sequence[Sequence[int]], max_length: int, max_samples: int
) -> Packing:
    """Choose the capacities from the lengths in some typical `batches`. No sample is longer than `max_length`.

    It starts with one capacity that holds any sample, and then keeps adding the one that saves most.
    """

    def align_length(length: int) -> int:
        return min(-(-length // _ALIGNMENT) * _ALIGNMENT, workload.rows)

    fullest = max(sum(sorted(batch)[-max_samples:]) for batch in batches)
    packing = Packing((align_length(max(max_length, min(fullest, _EFFICIENT_CAPACITY))),), max_samples)
    for _ in range(workload.token_capacity_count - (packing.capacities[0] < workload.rows)):
        used = sorted(
            sum(batch[n] for n in each.indices) for batch in batches for each in packing.pack_bins(batch)
        )
        candidates = sorted({align_length(length) for length in (*used[:: -(-len(used) // 12)], used[-1])})
        trials = [Packing(tuple(sorted({*packing.capacities, each})), max_samples) for each in candidates]
        packing = min(
            [packing, *trials],
            key=lambda trial: sum(_estimate_cost(trial.pack_bins(batch)) for batch in batches),
        )
    return packing
