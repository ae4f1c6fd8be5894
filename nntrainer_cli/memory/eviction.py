"""Fits a schedule into fewer bytes, by simulating it once under a limit.

Whenever the next call does not fit, values are evicted from the arena. An evicted value is either written to storage,
or dropped and later computed again by a "replay" of the forward calls that made it. Replays run the same kernels on
the same inputs, so no bit changes.

Every later use is known, so each value has a price: the time that it takes to bring it back, divided by the bytes
that it frees and by the calls until its next use. The cheapest value is evicted first.

A pass only counts bytes and time, and touches no tensor. Its work is about proportional to the number of calls,
because replays are limited, and because a price is worked out again only when it comes up as the cheapest.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from heapq import heappop, heappush
from typing import NamedTuple

from nntrainer_cli.memory.costs import COPY_BYTES_PER_SECOND, transfer_seconds
from nntrainer_cli.memory.rewriter import Rewriter
from nntrainer_cli.memory.values import Operation, Values

#: A schedule that would cost more than this many steps' worth of replays counts as not fitting.
MAX_REPLAY_FACTOR = 3
#: How often a pass may use `_unlocked_victim`. Without a limit, two calls could take each other's inputs for ever.
_MAX_UNLOCKS = 32
#: A value is evicted even if its fresh price is this many times the last known price of the next cheapest.
_PRICE_TOLERANCE = 1.5


class Outcome(NamedTuple):
    fits: bool
    #: The most bytes that were in the arena. Any limit from here up to `next_bytes`, exclusive, would have led to the
    #: same decisions, so the search need not try those.
    peak_bytes: int
    next_bytes: float
    #: How many calls the new schedule has, with its replays and transfers.
    calls: int
    computing_seconds: float
    transfers: int
    #: The bytes that are moved, by the size that each transfer occupies in the arena.
    transferred_bytes: Counter[int]
    #: Calls played and prices worked out: the effort of the pass.
    work: int

    def estimate_seconds(self, storage_bytes_per_second: float, reserve_bytes: int) -> float:
        """Transfers that fit in `reserve_bytes` overlap with computing, and computing waits for the others."""
        total_bytes = self.transferred_bytes.total()
        overlapped_bytes = sum(
            moved for size, moved in self.transferred_bytes.items() if size <= reserve_bytes
        )
        waiting = transfer_seconds(total_bytes - overlapped_bytes, storage_bytes_per_second, self.transfers)
        copying = overlapped_bytes / max(COPY_BYTES_PER_SECOND, storage_bytes_per_second)
        # Transfers come in bursts, so the longer of the two times does not hide all of the shorter.
        return waiting + math.hypot(
            self.computing_seconds + copying, overlapped_bytes / storage_bytes_per_second
        )

    def get_large_transfer_bytes(self) -> int:
        """Return the smallest reserve in which nine tenths of the moved bytes overlap, or 0 without transfers."""
        remaining_bytes = 0.9 * self.transferred_bytes.total()
        for size_bytes, moved_bytes in sorted(self.transferred_bytes.items()):
            if (remaining_bytes := remaining_bytes - moved_bytes) <= 0:
                return size_bytes
        return 0


class _DoesNotFitError(Exception):
    pass


class _Dropped:
    """A group of dropped values that are computed from one another, with the time that recomputing them all takes.

    The groups are a union-find structure: they merge, and never split. When a value in the middle of a group comes
    back, the two sides stay one group, so their time is overestimated for a while.
    """

    __slots__ = ("joined", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.joined: _Dropped | None = None

    def root(self) -> _Dropped:
        group = self
        while group.joined:
            group = group.joined
        return group


class Eviction:
    """One simulated pass over a schedule. Values are known by their numbers in `value_table`.

    With `may_store`, any value may be written to storage. A `rewriter`, if given, is told each decision, and builds
    the new schedule from them. A value is "locked" while a call that needs it waits for its other inputs.
    """

    def __init__(
        self,
        value_table: Values,
        limit_bytes: float,
        may_store: bool,
        storage_bytes_per_second: float,
        rewriter: Rewriter | None = None,
    ) -> None:
        self._value_table, self._values, self._rewriter = value_table, value_table.values, rewriter
        self._limit_bytes, self._may_store, self._speed = limit_bytes, may_store, storage_bytes_per_second
        count = len(value_table.values)
        self._present, self._locks = [False] * count, [0] * count
        self._groups: list[_Dropped | None] = [None] * count
        self._stored = [value.persistent for value in value_table.values]  # whether storage has its contents
        # Values in the arena that only a replay could still need. They are evicted first. (Dicts serve as ordered
        # sets.)
        self._spent: dict[int, None] = {}
        # Values that arrived or were used since the last eviction, whose prices have yet to be worked out.
        self._unpriced: dict[int, None] = {}
        self._cheapest: list[tuple[float, int, int]] = []  # a heap of price, value and serial number
        # An entry of the heap counts only while its serial number is the value's current one.
        self._serials = [0] * count
        #: A stack of the calls that wait for inputs, each with the inputs that it has not locked yet.
        self._waiting: list[tuple[Operation, list[int]]] = []
        #: By position: the values that nothing needs after that call.
        self._expiring: defaultdict[int, list[int]] = defaultdict(list)
        self._now = self._used_bytes = self._peak_bytes = self._transfers = self._replays = self._prices = 0
        self._unlocks = 0
        self._next_bytes, self._replay_seconds, self._transferred_bytes = math.inf, 0.0, Counter[int]()

    def play(self) -> Outcome:
        value_table, fits = self._value_table, True
        try:
            self._free_capacity(sum(self._values[index].size_bytes for index in value_table.input_buffers))
            for index in value_table.input_buffers:
                self._admit(index)
            for self._now, operation in enumerate(value_table.operations):
                self._run(operation)
                for index in self._expiring.pop(self._now, ()):
                    if self._present[index]:
                        self._evict(index)
            for result in value_table.results:
                if not self._present[result]:
                    self._load(result)
        except _DoesNotFitError:
            fits = False
        calls = len(value_table.operations) + self._replays + 2 * self._transfers
        seconds = value_table.seconds + self._replay_seconds
        work = self._now + self._replays + self._transfers + self._prices
        moved = self._transfers, self._transferred_bytes
        return Outcome(fits, self._peak_bytes, self._next_bytes, calls, seconds, *moved, work)

    def _run(self, original: Operation) -> None:
        """Play a call of the schedule, after the reads and the replays that bring its evicted inputs back."""
        values, present, locks, stored = self._values, self._present, self._locks, self._stored
        stack = self._waiting
        stack.append((original, list(original.inputs)))
        while stack:
            operation, unlocked = stack[-1]
            missing = []
            for index in unlocked:
                if present[index]:
                    locks[index] += 1
                else:
                    missing.append(index)
            if not missing:
                unlocked.clear()
                self._emit(operation, replay=len(stack) > 1)
                stack.pop()
                continue
            unlocked[:] = missing
            # Recompute before reading, and the latest value first: its replay tends to bring earlier ones back too.
            index = (
                max(missing, key=lambda n: (not stored[n], values[n].uses[0])) if missing[1:] else missing[0]
            )
            if stored[index]:
                self._load(index)
            elif values[index].producer >= 0:
                producer = self._value_table.operations[values[index].producer]
                stack.append((producer, list(producer.inputs)))
            else:
                raise _DoesNotFitError

    def _emit(self, operation: Operation, replay: bool) -> None:
        """Play a call whose inputs are all present and locked: make room for its outputs, and unlock the inputs."""
        values, locks, value_table = self._values, self._locks, self._value_table
        if replay:
            self._replays += 1
            self._replay_seconds += operation.seconds
            too_many = self._replays > MAX_REPLAY_FACTOR * len(value_table.operations)
            if too_many or self._replay_seconds > MAX_REPLAY_FACTOR * value_table.seconds:
                raise _DoesNotFitError
        after, new_bytes, overwritten = self._now + (not replay), operation.new_bytes, []
        for index in operation.reusable:
            value = values[index]
            if value.last_use < after and locks[index] == 1 and not value.held:
                overwritten.append(index)
                new_bytes -= value.size_bytes
                if len(overwritten) == len(operation.outputs):
                    break
        self._free_capacity(new_bytes)
        if self._rewriter:
            self._rewriter.call(operation, replay)
        for index in operation.inputs:
            locks[index] -= 1
            self._file(index, after)
        for index in operation.mutated:
            self._stored[index] = False
        for index in operation.outputs:
            if not self._present[index]:
                self._admit(index)
        for index in overwritten:
            self._evict(index)

    def _file(self, index: int, after: int) -> None:
        """Make a value a candidate for eviction. If it has no use from position `after` on, it costs nothing."""
        value = self._values[index]
        if not value.held:
            (self._unpriced if value.last_use >= after else self._spent)[index] = None
            self._serials[index] += 1

    def _admit(self, index: int) -> None:
        """Count a value as present. The room for it has been made."""
        value = self._values[index]
        self._present[index] = True
        if group := self._groups[index]:
            group.root().seconds -= value.seconds
            self._groups[index] = None
        self._used_bytes += value.size_bytes
        self._file(index, self._now)
        last_position = value.last_use if value.persistent else value.needed_until
        self._expiring[max(last_position, self._now)].append(index)

    def _load(self, index: int) -> None:
        self._free_capacity(self._values[index].size_bytes)
        self._admit(index)
        self._count_transfer(index)
        if self._rewriter:
            self._rewriter.load(index)

    def _count_transfer(self, index: int) -> None:
        self._transfers += 1
        value = self._values[index]
        self._transferred_bytes[value.size_bytes] += value.transfer_bytes

    def _evict(self, index: int, store: bool = False) -> None:
        value = self._values[index]
        writes = (store or value.persistent) and not self._stored[index]
        if writes:
            self._stored[index] = True
            self._count_transfer(index)
        if self._rewriter:
            self._rewriter.evict(index, writes)
        self._present[index] = False
        if value.needed_until > self._now and not self._stored[index]:
            self._join_neighbours(index)
        self._used_bytes -= value.size_bytes
        self._serials[index] += 1
        self._spent.pop(index, None)
        self._unpriced.pop(index, None)

    def _free_capacity(self, size_bytes: int) -> None:
        while (needed := self._used_bytes + size_bytes) > self._limit_bytes:
            self._next_bytes = min(self._next_bytes, needed)
            for index in self._spent:
                if not self._locks[index]:
                    self._evict(index)
                    break
            else:
                self._evict(*self._victim())
        self._peak_bytes = max(self._peak_bytes, needed)

    def _victim(self) -> tuple[int, bool]:
        """The cheapest value that is not locked, and whether to store it rather than drop it.

        A price tends only to rise, as the next use comes nearer and as neighbours are dropped. So the heap keeps old
        prices as lower bounds, and only the value on top is priced afresh.
        """
        heap, serials, locks = self._cheapest, self._serials, self._locks
        just_priced = {}
        for index in self._unpriced:
            # A locked value becomes a candidate again once its call has been played.
            if not locks[index]:
                just_priced[index] = price, _ = self._price(index)
                heappush(heap, (price, index, serials[index]))
        self._unpriced.clear()
        while heap:
            _, index, serial = heappop(heap)
            if serial != serials[index] or locks[index]:
                continue
            is_new = index in just_priced
            just_priced[index] = price, store = just_priced[index] if is_new else self._price(index)
            if price == math.inf:
                continue
            if is_new or not heap or price <= heap[0][0] * _PRICE_TOLERANCE:
                return index, store
            heappush(heap, (price, index, serial))
        return self._unlocked_victim()

    def _unlocked_victim(self) -> tuple[int, bool]:
        """As a last resort, evict a locked input of the call that will wait longest. That call has to get it again."""
        self._unlocks += 1
        for operation, unlocked in self._waiting[:-1] if self._unlocks <= _MAX_UNLOCKS else ():
            for index in operation.inputs:
                if self._locks[index] == 1 and index not in unlocked and not self._values[index].held:
                    price, store = self._price(index)
                    if price < math.inf:
                        self._locks[index] = 0
                        unlocked.append(index)
                        return index, store
        raise _DoesNotFitError

    def _price(self, index: int) -> tuple[float, bool]:
        """The value's price, as the module's docstring defines it, and whether storing is cheaper than recomputing."""
        self._prices += 1
        value, stored = self._values[index], self._stored[index]
        storing = recomputing = math.inf
        if stored or value.persistent or self._may_store:
            storing = transfer_seconds(value.transfer_bytes, self._speed) * (1 if stored else 2)
        if value.producer >= 0 and not stored:
            recomputing = self._recomputing_seconds(index)
        upcoming = value.uses[min(bisect_left(value.uses, self._now), len(value.uses) - 1)]
        gain = (value.size_bytes or 1) * max(upcoming - self._now + 1, 1)
        return min(storing, recomputing) / gain, storing <= recomputing

    def _recomputing_seconds(self, index: int) -> float:
        """The time that dropping a value would cost.

        That is its own replay, the replays of dropped values that it is computed from, and those of dropped values
        that are computed from it, since these would then need it back first.
        """
        value, present, stored, groups = self._values[index], self._present, self._stored, self._groups
        seconds, seen = value.seconds, []
        for other in value.neighbours:
            if present[other]:
                continue
            if group := groups[other]:
                while group.joined:
                    groups[other] = group = group.joined
                if group not in seen:
                    seen.append(group)
                    seconds += group.seconds
            elif stored[other] and other < index:
                seconds += transfer_seconds(self._values[other].transfer_bytes, self._speed)
        return seconds

    def _join_neighbours(self, index: int) -> None:
        """Put a value that was just dropped into one group with its dropped neighbours."""
        value, groups = self._values[index], self._groups
        groups[index] = own = _Dropped(value.seconds)
        for other in value.neighbours:
            if (group := groups[other]) and (group := group.root()) is not own:
                own, smaller = (group, own) if group.seconds >= own.seconds else (own, group)
                own.seconds += smaller.seconds
                smaller.joined = own
