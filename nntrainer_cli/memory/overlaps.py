"""Places blocks where a call's output may overlap the part of its input that the call has already consumed.

Such an output starts below its input, so a chain of these calls moves down through the pool. The search keeps the
chain inside a capacity: where that allows, it puts an output clear of its input, at a higher offset.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nntrainer_cli.memory.blocks import ALIGNMENT, Block, extent, live_bytes

#: The placements that one capacity may try, for each block.
_ATTEMPTS_PER_BLOCK = 100

#: The indices and offsets of the placed blocks that are alive.
_LiveBlocks = tuple[tuple[int, int], ...]


class Overlap(NamedTuple):
    """Block `output` is born at the position where block `input` dies.

    They may share bytes if `output` starts at least `distance_bytes` below `input`.
    """

    output: int
    input: int
    distance_bytes: int


def compute_lower_bound(blocks: Sequence[Block], overlaps: Sequence[Overlap]) -> int:
    """Return the most bytes alive at once, counting those that two blocks may share only once."""
    shared_bytes = [0] * len(blocks)
    for output, source, distance_bytes in overlaps:
        capacity_bytes = blocks[output].size_bytes - max(distance_bytes, shared_bytes[output])
        shared_bytes[output] += max(0, min(capacity_bytes, blocks[source].size_bytes))
    live = live_bytes(blocks)
    for block, size_bytes in zip(blocks, shared_bytes, strict=True):
        live[block.first] -= size_bytes
    return max(*live, *(block.size_bytes for block in blocks))


def _iterate_offsets(
    blocks: Sequence[Block],
    size_bytes: int,
    live: _LiveBlocks,
    distances: dict[int, int],
    capacity_bytes: int,
) -> Iterator[int]:
    """Yield the ends of the gaps for a new block, the highest first. `distances` are by the index of an input.

    A block that may lie anywhere over its input is a moved copy of it, and first tries not to move.
    """
    highest = capacity_bytes - size_bytes
    # Both ends of each range are excluded.
    forbidden = [(at - distances.get(index, size_bytes), at + blocks[index].size_bytes) for index, at in live]
    unmoved = [at for index, at in live if distances.get(index, 0) <= -blocks[index].size_bytes]
    edges = {0, highest, *(edge for low, high in forbidden if low < high for edge in (low, high))}
    for offset in (*unmoved, *sorted(edges, reverse=True)):
        if 0 <= offset <= highest and not any(low < offset < high for low, high in forbidden):
            yield offset


def place_within(
    blocks: Sequence[Block], overlaps: Sequence[Overlap], capacity_bytes: int
) -> list[int] | None:
    """Return offsets below `capacity_bytes`, or None if a bounded depth-first search in birth order finds none."""
    distances: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for output, source, distance_bytes in overlaps:
        distances[output][source] = distance_bytes
    order = sorted((i for i, block in enumerate(blocks) if block.size_bytes), key=lambda i: blocks[i].first)
    offsets = [0] * len(blocks)
    # The rest of the search depends only on the depth and the live blocks, so no such state is expanded twice.
    visited: set[tuple[int, _LiveBlocks]] = set()
    stack: list[tuple[_LiveBlocks, Iterator[int]]] = []
    live: _LiveBlocks = ()
    for _ in range(_ATTEMPTS_PER_BLOCK * len(order) + 1):
        if len(stack) == len(order):
            return offsets
        index = order[len(stack)]
        live = tuple((other, at) for other, at in live if blocks[other].last >= blocks[index].first)
        if (len(stack), live) not in visited:
            visited.add((len(stack), live))
            candidates = _iterate_offsets(
                blocks, blocks[index].size_bytes, live, distances[index], capacity_bytes
            )
            stack.append((live, candidates))
        while (offset := next(stack[-1][1], None)) is None:
            stack.pop()
            if not stack:
                return None
        index = order[len(stack) - 1]
        offsets[index] = offset
        live = (*stack[-1][0], (index, offset))
    return None


def shrink_pool(blocks: Sequence[Block], overlaps: Sequence[Overlap], offsets: list[int]) -> list[int]:
    """Return offsets for a smaller pool than that of `offsets`, or those if bisecting the capacity finds none."""
    low = capacity_bytes = compute_lower_bound(blocks, overlaps)
    while low < extent(blocks, offsets):
        if (smaller := place_within(blocks, overlaps, capacity_bytes)) is None:
            low = capacity_bytes + ALIGNMENT
        else:
            offsets = smaller
        capacity_bytes = (low + extent(blocks, offsets)) // (2 * ALIGNMENT) * ALIGNMENT
    return offsets
