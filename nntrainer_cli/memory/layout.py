"""The arena as a whole: the place of every tensor of every schedule that a job runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.engines.memory_pool import Span
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.tensor_pool import TensorPool
from nntrainer_cli.ops.swap import SwapIn, SwapOut
from nntrainer_cli.ops.tensor import Buffer
from nntrainer_cli.system.memory_estimate import MemoryEstimate

#: A mode and a number of samples.
Key = tuple[Mode, int]


@dataclass(frozen=True)
class Strategy:
    """What may leave the arena. By default weights and optimizer state stay, and activations may only be recomputed."""

    #: The persistent buffers that live on storage, and are read in for each use.
    off_arena: frozenset[Buffer] = frozenset()
    #: Whether there is a swap file, to which any value may be written.
    may_store: bool = False


class Savings(NamedTuple):
    """What a step does in order to fit."""

    recomputed_calls: int
    swap_written_bytes_per_step: int
    swap_read_bytes_per_step: int
    estimated_slowdown: float


@dataclass(frozen=True, eq=False)
class Layout:
    """The arena has three parts, in this order.

    - The persistent pool holds what outlives a step, such as weights and optimizer state.
    - The transient pool holds the rest. All schedules share it, since only one runs at a time.
    - The read-ahead buffer, if there is one, receives the next batch during a step.
    """

    persistent: Sequence[Buffer]  # those in the arena
    pools: Mapping[Key, TensorPool]  # the first is the main one
    read_ahead_bytes: int
    estimate: MemoryEstimate
    strategy: Strategy
    #: The estimated time of the main schedule, relative to its time without a budget.
    slowdown: float = 1.0
    #: The threads that decode files, which `estimate` includes.
    worker_count: int = 0

    def persistent_offsets(self) -> Iterator[tuple[Buffer, int]]:
        starts = accumulate((aligned(buffer.size_bytes) for buffer in self.persistent), initial=0)
        return zip(self.persistent, starts, strict=False)

    def persistent_spans(self) -> Iterator[Span]:
        return ((offset, aligned(buffer.size_bytes)) for buffer, offset in self.persistent_offsets())

    def transient_spans(self, spare_bytes: int) -> Iterator[Span]:
        """The offset and size of every block of every schedule, and of the spare bytes behind them."""
        for pool in self.pools.values():
            yield from zip(pool.offsets, (block.size_bytes for block in pool.blocks), strict=True)
        yield self.transient_bytes, spare_bytes

    @property
    def main(self) -> TensorPool:
        return next(iter(self.pools.values()))

    @cached_property
    def persistent_bytes(self) -> int:
        return sum(aligned(buffer.size_bytes) for buffer in self.persistent)

    @cached_property
    def transient_bytes(self) -> int:
        return max(pool.size_bytes for pool in self.pools.values())

    @property
    def arena_bytes(self) -> int:
        return self.persistent_bytes + self.transient_bytes + self.read_ahead_bytes

    @property
    def predicted_peak_rss_bytes(self) -> int:
        return self.estimate.peak_bytes(self.arena_bytes)

    def savings(self) -> Savings:
        calls = self.main.schedule.calls
        return Savings(
            sum(call.phase == "recompute" for call in calls),
            sum(call.reads[0].buffer.size_bytes for call in calls if isinstance(call.kernel, SwapOut)),
            sum(call.writes[0].buffer.size_bytes for call in calls if isinstance(call.kernel, SwapIn)),
            round(self.slowdown, 2),
        )
