"""The one account of the memory that the process needs outside its arena."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class MemoryOverhead(NamedTuple):
    """A bound on what one part of the program keeps resident. Measured sizes come from `overheads`."""

    cause: str
    size_bytes: int
    #: Whether it is given back before the arena is first touched, so that the two can use the same memory.
    before_arena: bool = False
    #: Whether it is memory of the engine's device, if that has one.
    on_device: bool = False
    #: If set, it is the overlap of two pieces of at most this size, and is needed wherever the arena may be cut.
    chunk_bytes: int = 0


@dataclass(frozen=True)
class MemoryEstimate:
    memory_overheads: tuple[MemoryOverhead, ...] = ()

    def by_cause(self, arena_bytes: int) -> dict[str, int]:
        """What each cause adds to the peak of a process with this arena."""
        sizes: Counter[str] = Counter()
        whole_bytes = arena_bytes
        for cause, size_bytes, before_arena, _, chunk_bytes in self.memory_overheads:
            if chunk_bytes:
                size_bytes *= (
                    whole_bytes // max(chunk_bytes - size_bytes, 1) if whole_bytes > chunk_bytes else 0
                )
            shared_bytes = min(size_bytes, arena_bytes) if before_arena else 0
            arena_bytes -= shared_bytes
            sizes[cause] += size_bytes - shared_bytes
        return dict(sizes)

    def peak_bytes(self, arena_bytes: int) -> int:
        return arena_bytes + sum(self.by_cause(arena_bytes).values())

    def of_host(self) -> MemoryEstimate:
        return MemoryEstimate(tuple(overhead for overhead in self.memory_overheads if not overhead.on_device))
