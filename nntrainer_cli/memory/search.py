"""The search for the fastest layout that fits a budget, and for the smallest layout there is.

It tries eviction passes under various limits. Each gives a `Sketch`, which is cheap because it only counts bytes.
Only a promising sketch is turned into a `Layout`, with calls and offsets.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from nntrainer_cli.memory.blocks import aligned, lower_bound
from nntrainer_cli.memory.costs import STORAGE_BYTES_PER_SECOND
from nntrainer_cli.memory.layout import Key, Layout, Strategy
from nntrainer_cli.memory.tensor_pool import lifespans, place
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer
from nntrainer_cli.system.memory_estimate import MemoryEstimate

if TYPE_CHECKING:
    from nntrainer_cli.memory.values import Values

#: Writing to swap is not considered while recomputing and reading weights are estimated to cost no more than this.
_ACCEPTABLE_SLOWDOWN = 1.5
#: Most steps of generation are of this schedule, so the slowdown is its own and not that of reading the prompt.
_ONE_TOKEN: Key = ("generate", 1)
#: Persistent tensors this many times smaller than the largest always stay in the arena.
_SMALL_FACTOR = 128
#: With swap and no budget, the step gets this many times the least memory that it can run in.
_UNBUDGETED_CAPACITY = 1.25
#: The search for the minimum stops within this share of the whole peak.
_PRECISION = 0.004
#: Gaps between tensors are not expected to make a pool larger than this many times its live bytes.
_GAP_FACTOR = 1.15
#: For each attempt at placing a sketch without a reserve: the share of its limit up to which transfers overlap.
_OVERLAP_SHARES = (1, 1, 0.8, 1, 0.8, 0)
_ATTEMPTS = len(_OVERLAP_SHARES)
#: The range of resident bytes that a budget allows is tried in this many steps.
_STEPS = 4
#: Estimates of time that differ by less than this factor count as equal.
_SLOWDOWN_TOLERANCE = 1.02
#: A reserve holds one large transfer, and up to this many while it takes no more than this share of the pool.
_MAX_PREFETCHED, _CHEAP_RESERVE = 3, 1 / 16
#: The search for the minimum takes storage to be infinitely fast, so that it always reads a value back rather than
#: recomputing it. Reading needs less memory, since recomputing needs the value's inputs in the arena too.
_FAST_STORAGE = math.inf


class Sketch(NamedTuple):
    """What eviction makes of all schedules under one limit: figures alone, without calls or offsets."""

    strategy: Strategy
    limit_bytes: float
    storage_bytes_per_second: float
    fits: bool
    #: The most bytes alive at once, and the next limit that would change a decision, as in `Outcome`.
    live_bytes: int
    next_bytes: float
    calls: Mapping[Key, int]
    slowdown: float
    #: The bytes above the limit that are left for transfers in flight, and how many one of the large ones needs.
    reserve_bytes: int
    large_transfer_bytes: int


class LayoutSearch:
    """Finds layouts for the schedules of one job.

    `estimate` gives the memory outside the arena, from a strategy and the number of calls in each schedule.
    `may_store` says that there is a swap file. The `streamable` buffers never change, so even without a swap file
    they can leave the arena and be read again from their weight file.
    """

    def __init__(
        self,
        schedules: Mapping[Key, Schedule],
        persistent: Sequence[Buffer],
        planner: str,
        estimate: Callable[[Strategy, Mapping[Key, int]], MemoryEstimate],
        read_ahead_bytes: int = 0,
        may_store: bool = False,
        streamable: Collection[Buffer] = (),
        storage_bytes_per_second: float = STORAGE_BYTES_PER_SECOND,
    ) -> None:
        self._schedules, self._persistent, self._planner = schedules, persistent, planner
        self._estimate, self._prefetch_bytes = estimate, read_ahead_bytes
        self._may_store, self._streamable, self._speed = may_store, streamable, storage_bytes_per_second
        self._timed_key = _ONE_TOKEN if _ONE_TOKEN in schedules else next(iter(schedules))
        self._sketches: dict[tuple[Strategy, float, float, int], Sketch] = {}
        self._value_table: dict[tuple[Key, frozenset[Buffer]], Values] = {}
        #: Calls played, prices worked out and blocks placed so far.
        self.work = 0

    def choose(self, budget_bytes: int | None) -> Layout:
        """The fastest layout within the budget or, if there is none, the smallest."""
        if self._planner == "basic":
            return self.unconstrained
        if budget_bytes is None:
            return self._swapped() if self._may_store else self.unconstrained
        if self._unconstrained_within(budget_bytes):
            return self.unconstrained
        if not self._is_well_above_minimum(budget_bytes) and self.minimum_bytes > budget_bytes:
            return self.smallest
        sketches = self._list_sketches(budget_bytes, may_store=False)
        if self._may_store and all(sketch.slowdown > _ACCEPTABLE_SLOWDOWN for sketch in sketches):
            sketches += self._list_sketches(budget_bytes, may_store=True)
        return self._layout_within(sketches, budget_bytes) or self.smallest

    @cached_property
    def unconstrained(self) -> Layout:
        return self._layout(Strategy(), self._schedules, self._prefetch_bytes)

    @cached_property
    def smallest(self) -> Layout:
        if self._planner == "basic":
            return self.unconstrained
        floors = [
            min(self._descent(strategy), key=self._peak_bytes) for strategy in reversed(self.strategies())
        ]
        layout = self._realise(min(floors, key=self._peak_bytes))
        return self.unconstrained if self._unconstrained_within(layout.predicted_peak_rss_bytes) else layout

    @property
    def minimum_bytes(self) -> int:
        return self.smallest.predicted_peak_rss_bytes

    def strategies(self) -> list[Strategy]:
        """The strategy that keeps most in the arena and, if another exists, the one that keeps least."""
        movable = self._list_movable(self._may_store)
        return [Strategy(), Strategy(frozenset(movable), self._may_store)] if movable else [Strategy()]

    def within(self, strategy: Strategy, budget_bytes: int) -> Layout | None:
        return self._layout_within(self._sketch_reserves(strategy, budget_bytes), budget_bytes)

    def _list_movable(self, may_store: bool) -> list[Buffer]:
        """Return the persistent buffers that may live on storage, those that cost least there first.

        A step uses optimizer state only once, and reads little of a weight from which the data selects.
        """
        if not (may_store or self._streamable):
            return []
        from nntrainer_cli.memory.partial_reads import estimate_read_shares

        named = {
            x.buffer for schedule in self._schedules.values() for call in schedule.calls for x in call.reads
        }
        largest = max(buffer.size_bytes for buffer in self._persistent)
        movable = [
            buffer
            for buffer in self._persistent
            if buffer in named and buffer.name != "step" and buffer.size_bytes * _SMALL_FACTOR > largest
            if may_store or buffer in self._streamable
        ]
        shares = estimate_read_shares(self._schedules[self._timed_key])
        return sorted(
            movable, key=lambda each: (shares.get(each, 1), each.kind == "weight", -each.size_bytes)
        )

    def _list_strategies(self, budget_bytes: int, may_store: bool) -> list[Strategy]:
        """Return the strategies to try, by rising resident bytes.

        The first leaves the transient pool all that it can use, and the last only what its largest call needs.
        """
        if not (movable := self._list_movable(may_store)):
            return [Strategy()]
        calls, sizes = _counts(self._schedules), [aligned(buffer.size_bytes) for buffer in movable]
        least_bytes = self._largest_call_bytes - self._capacity_bytes(Strategy(), calls, budget_bytes)
        with_transfers = {key: 3 * count for key, count in calls.items()}
        most_bytes = max(self._live_bytes.values()) + (1 + _MAX_PREFETCHED) * max(sizes)
        most_bytes -= self._capacity_bytes(Strategy(), with_transfers, budget_bytes)
        totals = list(accumulate(sizes, initial=0))
        least_bytes, most_bytes = (min(max(each, 0), totals[-1]) for each in (least_bytes, most_bytes))
        goals = (most_bytes + (least_bytes - most_bytes) * step / _STEPS for step in range(_STEPS + 1))
        counts = dict.fromkeys(bisect_left(totals, goal) for goal in goals)
        return [Strategy(frozenset(movable[:count]), may_store) for count in counts]

    def _list_sketches(self, budget_bytes: int, may_store: bool) -> list[Sketch]:
        """The time is about convex in the resident bytes, so this stops at the first strategy that is much slower."""
        sketches: list[Sketch] = []
        for strategy in self._list_strategies(budget_bytes, may_store):
            best = min((sketch.slowdown for sketch in sketches), default=math.inf)
            latest = self._sketch_reserves(strategy, budget_bytes)
            sketches += latest
            if all(sketch.slowdown > best * _SLOWDOWN_TOLERANCE for sketch in latest) and sketches:
                break
        return sketches

    def _sketch_reserves(self, strategy: Strategy, budget_bytes: int) -> list[Sketch]:
        """Return the sketches that fit: without a reserve for transfers in flight, and with one."""
        if not (plain := self._sketch_within(strategy, budget_bytes)):
            return []
        if not (size_bytes := plain.large_transfer_bytes):
            return [plain]
        count = min(max(int(plain.limit_bytes * _CHEAP_RESERVE / size_bytes), 1), _MAX_PREFETCHED)
        reserved = self._sketch_within(strategy, budget_bytes, count * size_bytes, plain.calls)
        return [plain, reserved] if reserved else [plain]

    def _swapped(self) -> Layout:
        """Swap that was asked for without a budget: keep everything on storage that is worth it."""
        strategy = self.strategies()[-1]
        floor = min(self._descent(strategy), key=self._peak_bytes)
        budget_bytes = self._peak_bytes(floor) + int(floor.live_bytes * (_UNBUDGETED_CAPACITY - 1))
        return self.within(strategy, budget_bytes) or self._realise(floor)

    @cached_property
    def _largest_call_bytes(self) -> int:
        """The most bytes of transient tensors that one call uses."""
        sizes = (
            sum(aligned(t.buffer.size_bytes) for t in call.operands if t and not t.buffer.persistent)
            for schedule in self._schedules.values()
            for call in schedule.calls
        )
        return max(sizes, default=0)

    @cached_property
    def _live_bytes(self) -> dict[Key, int]:
        """The most that each schedule has alive at once, without eviction."""
        return {key: lower_bound(lifespans(schedule)[0]) for key, schedule in self._schedules.items()}

    def _unconstrained_within(self, budget_bytes: int) -> bool:
        """Whether the budget suffices without eviction. The lower bound is tried first, since placing takes time."""
        arena_bytes = self._resident_bytes(Strategy()) + max(self._live_bytes.values()) + self._prefetch_bytes
        min_bytes = self._estimate(Strategy(), _counts(self._schedules)).peak_bytes(arena_bytes)
        return min_bytes <= budget_bytes and self.unconstrained.predicted_peak_rss_bytes <= budget_bytes

    def _is_well_above_minimum(self, budget_bytes: int) -> bool:
        """Whether the budget is clearly enough. This stops the search for the minimum early, mostly after one step."""
        return any(
            self._peak_bytes(sketch, _GAP_FACTOR) <= budget_bytes
            for strategy in reversed(self.strategies())
            for sketch in self._descent(strategy)
        )

    def _descent(self, strategy: Strategy) -> Iterator[Sketch]:
        """Yields ever smaller sketches that fit, found by bisecting the limit. It yields at least one."""
        # No limit can be below half of the largest call's tensors: at best its outputs overwrite its inputs.
        low: float = self._largest_call_bytes // 2 + 1
        high = max(self._live_bytes.values()) + sum(
            aligned(buffer.size_bytes) for buffer in strategy.off_arena
        )
        fixed_bytes = self._estimate(strategy, _counts(self._schedules)).peak_bytes(
            self._resident_bytes(strategy)
        )
        best = None
        while high - low > _PRECISION * (fixed_bytes + high):
            sketch = self._sketch(strategy, math.isqrt(int(low) * high), _FAST_STORAGE)
            # The objects for added calls take memory too, so below some limit the whole process grows again.
            if sketch.fits and not (best and self._peak_bytes(sketch) > self._peak_bytes(best)):
                best, high = sketch, sketch.live_bytes
                yield best
            else:
                low = min(max(sketch.next_bytes, sketch.limit_bytes + 1), high)
        if best is None:
            tight = self._sketch(strategy, high, _FAST_STORAGE)
            yield tight if tight.fits else self._sketch(strategy, math.inf, _FAST_STORAGE)

    def _sketch_within(
        self,
        strategy: Strategy,
        budget_bytes: int,
        reserve_bytes: int = 0,
        expected_calls: Mapping[Key, int] | None = None,
    ) -> Sketch | None:
        """A sketch whose process fits the budget, with `reserve_bytes` to spare, if one is found.

        On slow storage, eviction prefers to recompute, and may then not fit. So it is tried again as if storage were
        faster, which makes it write more.
        """
        for speed in dict.fromkeys((self._speed, max(self._speed, STORAGE_BYTES_PER_SECOND), _FAST_STORAGE)):
            calls = expected_calls or _counts(self._schedules)
            for _ in range(_ATTEMPTS):
                limit_bytes = self._capacity_bytes(strategy, calls, budget_bytes) - reserve_bytes
                if limit_bytes <= 0:
                    break
                if not (sketch := self._sketch(strategy, limit_bytes, speed, reserve_bytes)).fits:
                    break
                if self._peak_bytes(sketch) <= budget_bytes:
                    return sketch
                # The added calls took more memory than was set aside. Try again with room for a few more.
                calls = {key: count + count // 16 for key, count in sketch.calls.items()}
        return None

    def _layout_within(self, sketches: Sequence[Sketch], budget_bytes: int) -> Layout | None:
        """Turn the fastest sketch that allows it into a layout within the budget.

        A sketch ignores the gaps between placed tensors. If they make the layout too large, it competes again with a
        lower limit. One without a reserve is also tried with less overlap of its transfers.
        """
        queue = [(sketch.slowdown, index, 0, sketch) for index, sketch in enumerate(sketches)]
        heapify(queue)
        while queue:
            _, index, attempt, sketch = heappop(queue)
            layout = self._realise(sketch, 1 if sketch.reserve_bytes else _OVERLAP_SHARES[attempt])
            excess_bytes = layout.predicted_peak_rss_bytes - budget_bytes
            if excess_bytes <= 0:
                return layout
            if sketch.reserve_bytes or attempt % 3 != 1:
                live_bytes = max(pool.lower_bound_bytes for pool in layout.pools.values())
                limit_bytes = min(
                    sketch.live_bytes if sketch.reserve_bytes else sketch.limit_bytes, live_bytes
                )
                limit_bytes -= (excess_bytes if sketch.reserve_bytes else excess_bytes // 2) + 1
                speed = sketch.storage_bytes_per_second
                sketch = self._sketch(sketch.strategy, limit_bytes, speed, sketch.reserve_bytes)
            del layout  # before the next is made
            if sketch.fits and (attempt := attempt + 1) < _ATTEMPTS:
                # The others would have gaps too, so one that has been corrected is preferred.
                heappush(queue, (sketch.slowdown / _SLOWDOWN_TOLERANCE**attempt, index, attempt, sketch))
        return None

    def _resident_bytes(self, strategy: Strategy) -> int:
        return sum(
            aligned(buffer.size_bytes) for buffer in self._persistent if buffer not in strategy.off_arena
        )

    def _capacity_bytes(self, strategy: Strategy, calls: Mapping[Key, int], budget_bytes: int) -> int:
        """What the budget leaves for the transient pool."""
        outside_bytes = self._estimate(strategy, calls).peak_bytes(budget_bytes) - budget_bytes
        return budget_bytes - outside_bytes - self._resident_bytes(strategy)

    def _peak_bytes(self, sketch: Sketch, gap_factor: float = 1.0) -> int:
        arena_bytes = self._resident_bytes(sketch.strategy) + int(sketch.live_bytes * gap_factor)
        arena_bytes += sketch.reserve_bytes
        return self._estimate(sketch.strategy, sketch.calls).peak_bytes(arena_bytes)

    def _to_evict(self, strategy: Strategy, limit_bytes: float) -> Iterator[tuple[Key, Values]]:
        """The schedules that need eviction under this limit, each with its `Values`.

        Those take much memory, so they are cached for one strategy at a time.
        """
        from nntrainer_cli.memory.values import Values

        self._value_table = {
            key: value_table for key, value_table in self._value_table.items() if key[1] == strategy.off_arena
        }
        for key, schedule in self._schedules.items():
            if strategy.off_arena or self._live_bytes[key] > limit_bytes:
                if (key, strategy.off_arena) not in self._value_table:
                    self._value_table[key, strategy.off_arena] = Values(schedule, strategy.off_arena)
                yield key, self._value_table[key, strategy.off_arena]

    def _sketch(self, strategy: Strategy, limit_bytes: float, speed: float, reserve_bytes: int = 0) -> Sketch:
        from nntrainer_cli.memory.eviction import Eviction

        if known := self._sketches.get((strategy, limit_bytes, speed, reserve_bytes)):
            return known
        live, calls = dict(self._live_bytes), _counts(self._schedules)
        fits, next_bytes, slowdown, large_transfer_bytes = True, math.inf, 1.0, 0
        for key, value_table in self._to_evict(strategy, limit_bytes):
            outcome = Eviction(value_table, limit_bytes, strategy.may_store, speed).play()
            self.work += outcome.work
            live[key], calls[key] = outcome.peak_bytes, outcome.calls
            if key == self._timed_key and value_table.seconds:
                slowdown = outcome.estimate_seconds(self._speed, reserve_bytes) / value_table.seconds
                large_transfer_bytes = outcome.get_large_transfer_bytes()
            fits, next_bytes = outcome.fits, min(next_bytes, outcome.next_bytes)
            if not fits:
                break
        sketch = Sketch(
            strategy,
            limit_bytes,
            speed,
            fits,
            max(live.values()),
            next_bytes,
            calls,
            slowdown,
            reserve_bytes,
            large_transfer_bytes,
        )
        return self._sketches.setdefault((strategy, limit_bytes, speed, reserve_bytes), sketch)

    def _realise(self, sketch: Sketch, overlap_share: float = 0) -> Layout:
        """Play the sketch again, this time writing down the calls, and place their tensors."""
        from nntrainer_cli.memory.lookahead import overlap_transfers

        schedules = dict(self._schedules) | {
            key: self._rewrite(value_table, sketch)
            for key, value_table in self._to_evict(sketch.strategy, sketch.limit_bytes)
        }
        # Free the cache first, because placing takes about as much memory as it holds.
        self._value_table.clear()
        limit_bytes = overlap_share and overlap_share * (sketch.limit_bytes + sketch.reserve_bytes)
        for schedule in schedules.values():
            overlap_transfers(schedule, limit_bytes, self._speed)
        return self._layout(sketch.strategy, schedules, 0, sketch.slowdown)

    def _rewrite(self, value_table: Values, sketch: Sketch) -> Schedule:
        from nntrainer_cli.memory.eviction import Eviction
        from nntrainer_cli.memory.rewriter import Rewriter

        rewriter, speed = Rewriter(value_table), sketch.storage_bytes_per_second
        self.work += (
            Eviction(value_table, sketch.limit_bytes, sketch.strategy.may_store, speed, rewriter).play().work
        )
        return rewriter.schedule()

    def _layout(
        self,
        strategy: Strategy,
        schedules: Mapping[Key, Schedule],
        read_ahead_bytes: int,
        slowdown: float = 1.0,
    ) -> Layout:
        pools = {key: place(schedule, self._planner) for key, schedule in schedules.items()}
        self.work += sum(len(pool.blocks) for pool in pools.values())
        resident = [buffer for buffer in self._persistent if buffer not in strategy.off_arena]
        estimate = self._estimate(strategy, _counts(schedules))
        return Layout(resident, pools, read_ahead_bytes, estimate, strategy, slowdown)


def _counts(schedules: Mapping[Key, Schedule]) -> dict[Key, int]:
    return {key: len(schedule.calls) for key, schedule in schedules.items()}
