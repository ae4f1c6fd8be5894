"""Planners give each block an offset, so that two blocks that are alive at the same time never overlap.

A position is the number of a call in the schedule. The same blocks always get the same offsets: a planner limits its
effort by counting attempts, never by the clock.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

from nntrainer_cli.memory.blocks import Block, extent, lower_bound

Planner = Callable[[Sequence[Block]], list[int]]

#: `search` stops once its pool is at most this many times the lower bound.
_CLOSE_ENOUGH = 1.004
#: About how many blocks `search` places over all its attempts, so that a large model gets fewer attempts.
_SEARCH_EFFORT = 4000
#: A block that lives for more calls than this outlasts a layer and its transfers.
_LONG_LIFE = 64


class _Occupancy:
    """Records which addresses are taken at which positions, so that a block finds a gap without looking at all
    others.

    It is a segment tree over the positions. Node 1 covers them all, nodes 2n and 2n + 1 cover the two halves of node
    n, and position p is node `leaves + p`. A block's life is cut into "tiles", the fewest nodes that cover it
    exactly. Each node has two sets of addresses:

    - `whole[n]`: those of the blocks that have n as a tile, and so are alive at all of its positions.
    - `some[n]`: those of the blocks that have a tile at n or anywhere below it.

    A set is a sorted tuple (start, end, start, end, ...) of ranges that do not touch. A range excludes its end.
    """

    def __init__(self, positions: int) -> None:
        self.leaves = 1 << positions.bit_length()
        self.whole: list[tuple[int, ...]] = [()] * (2 * self.leaves)
        self.some: list[tuple[int, ...]] = [()] * (2 * self.leaves)

    def place(self, block: Block) -> int:
        """Find the lowest offset that is free for the block's whole life, mark it as taken, and return it."""
        size, whole, some = block.size_bytes, self.whole, self.some
        first, last = block.first + self.leaves, block.last + self.leaves
        tiles, low, high = [], first, last + 1
        while low < high:
            if low & 1:
                tiles.append(low)
            if high & 1:
                tiles.append(high - 1)
            low, high = (low + 1) >> 1, high >> 1
        # Another block is in the way if it has a tile at or below one of ours, or a tile above one of ours.
        taken = [edges for node in tiles if (edges := some[node])]
        # Every node above one of our tiles is an ancestor of our first or our last position.
        while first := first >> 1:
            last >>= 1
            if whole[first]:
                taken.append(whole[first])
            if last != first and whole[last]:
                taken.append(whole[last])
        # Move past each range that the block would overlap, until a round over all the sets moves it no further.
        offset, settled = 0, -1
        while offset != settled:
            settled = offset
            for edges in taken:
                # Starts have even indices. This is the start of the first range that ends after `offset`.
                index = bisect_right(edges, offset) & ~1
                while index < len(edges) and edges[index] < offset + size:
                    offset = edges[index + 1]
                    index += 2
        for node in tiles:
            whole[node] = _with_range(whole[node], offset, offset + size)
            # Tell the nodes above. If one has the range already, then so have all those above it.
            while node and (edges := _with_range(some[node], offset, offset + size)) is not some[node]:
                some[node], node = edges, node >> 1
        return offset


def _with_range(edges: tuple[int, ...], start: int, end: int) -> tuple[int, ...]:
    """The set `edges` with a range added. If the set held it already, the very same tuple is returned."""
    # An odd index means that the address lies inside a range, which the new one then merges with.
    inside = bisect_right(edges, start)
    if inside & 1 and end <= edges[inside]:
        return edges
    left, right = bisect_left(edges, start), bisect_right(edges, end)
    return edges[:left] + (start,)[left & 1 :] + (end,)[right & 1 :] + edges[right:]


def _place_in_order(blocks: Sequence[Block], order: Iterable[int]) -> list[int]:
    occupancy = _Occupancy(max((block.last for block in blocks), default=0))
    offsets = [0] * len(blocks)
    for index in order:
        if blocks[index].size_bytes:
            offsets[index] = occupancy.place(blocks[index])
    return offsets


def _sorted(blocks: Sequence[Block], key: Callable[[Block], tuple[int, ...]]) -> list[int]:
    return sorted(range(len(blocks)), key=lambda index: key(blocks[index]))


def _by_size(block: Block) -> tuple[int, ...]:
    """The largest first and, among equals, the one that lives longest."""
    return -block.size_bytes, block.first - block.last


def _by_size_and_end(block: Block) -> tuple[int, ...]:
    return -block.size_bytes, -block.last


def _by_long_life(block: Block) -> tuple[int, ...]:
    """Checkpoints first, so that they form a stack, and then the others by size."""
    length = block.last - block.first
    return (0, -length) if length > _LONG_LIFE else (1, -block.size_bytes, block.first)


def basic(blocks: Sequence[Block]) -> list[int]:
    """End to end: nothing is reused."""
    return list(accumulate((block.size_bytes for block in blocks), initial=0))[:-1]


def first_fit(blocks: Sequence[Block]) -> list[int]:
    """In order of birth, each into the lowest gap: what an allocator at run time would do."""
    return _place_in_order(blocks, _sorted(blocks, lambda block: (block.first, -block.last)))


def greedy(blocks: Sequence[Block]) -> list[int]:
    """The largest first, each into the lowest gap."""
    return _place_in_order(blocks, _sorted(blocks, _by_size))


def search(blocks: Sequence[Block]) -> list[int]:
    """Place the blocks in several orders, each into the lowest gap, and keep the smallest result.

    Four orders take turns. After an attempt, the blocks that ended above the lower bound move halfway to the front of
    that order, so that they choose their offsets earlier the next time. Two more orders are tried once, which suit
    a schedule whose weights pass through the pool.
    """
    bound = lower_bound(blocks)
    # First come: the longest life; the largest size; the largest size times life; the latest end.
    keys: list[Callable[[Block], tuple[int, ...]]] = [
        lambda block: (block.first - block.last, -block.size_bytes),
        _by_size,
        lambda block: (block.size_bytes * (block.first - block.last - 1),),
        lambda block: (-block.last, block.first),
    ]
    orders: dict[int, list[int]] = {}
    best, minimum = basic(blocks), sum(block.size_bytes for block in blocks)
    for attempt in range(min(64, max(len(keys), _SEARCH_EFFORT // max(1, len(blocks))))):
        if minimum <= bound * _CLOSE_ENOUGH:
            break
        kind = attempt % len(keys)
        order = orders.get(kind) or _sorted(blocks, keys[kind])
        offsets = _place_in_order(blocks, order)
        if (size_bytes := extent(blocks, offsets)) < minimum:
            best, minimum = offsets, size_bytes
        if minimum > bound * _CLOSE_ENOUGH:
            rank = {
                i: n / 2 - 1 if offsets[i] + blocks[i].size_bytes > bound else n for n, i in enumerate(order)
            }
            orders[kind] = sorted(order, key=rank.__getitem__)
    for key in (_by_size_and_end, _by_long_life):
        if minimum > bound * _CLOSE_ENOUGH:
            offsets = _place_in_order(blocks, _sorted(blocks, key))
            if (size_bytes := extent(blocks, offsets)) < minimum:
                best, minimum = offsets, size_bytes
    return best


PLANNERS: dict[str, Planner] = {"search": search, "greedy": greedy, "first_fit": first_fit, "basic": basic}
DEFAULT_PLANNER = "search"
