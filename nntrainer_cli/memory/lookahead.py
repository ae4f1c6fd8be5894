"""Overlapping transfers with computation, as far as the bytes allow."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from nntrainer_cli.memory.blocks import aligned, live_bytes
from nntrainer_cli.memory.costs import call_seconds, transfer_seconds
from nntrainer_cli.memory.tensor_pool import lifespans
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.swap import Await, SwapIn, SwapOut, Transfer
from nntrainer_cli.ops.tensor import Buffer

#: The most calls that a transfer may overlap.
MAX_LOOKAHEAD = 16
#: A transfer is given this many times its estimated duration, since both its speed and that of computing are guesses.
_TIME_MARGIN = 3


def _find_goals(calls: Sequence[Call], storage_bytes_per_second: float) -> dict[int, int]:
    """Return, by the position of each transfer, where a read should start or where a write should be awaited.

    Storage serves requests in order, so a read also leaves time for those that follow it, and a write for those before.
    """
    is_computing = [not isinstance(call.kernel, Transfer) for call in calls]
    pairs = zip(calls, is_computing, strict=True)
    times = list(accumulate((call_seconds(call) if computes else 0 for call, computes in pairs), initial=0.0))
    counts = list(accumulate(is_computing, initial=0))
    durations = {
        position: _TIME_MARGIN * transfer_seconds(_get_buffer(call).size_bytes, storage_bytes_per_second)
        for position, call in enumerate(calls)
        if not is_computing[position]
    }
    goals, start, end = {}, math.inf, 0.0
    for position, seconds in reversed(durations.items()):
        if isinstance(calls[position].kernel, SwapIn):
            start = min(start, times[position]) - seconds
            earliest = bisect_right(counts, counts[position] - MAX_LOOKAHEAD) - 1
            goals[position] = max(bisect_right(times, start) - 1, earliest, 0)
            start = max(start, times[goals[position]])
    for position, seconds in durations.items():
        if isinstance(calls[position].kernel, SwapOut):
            end = max(end, times[position]) + seconds
            latest = bisect_left(counts, counts[position] + MAX_LOOKAHEAD)
            goals[position] = min(bisect_left(times, end), latest, len(calls)) - 1
            end = min(end, times[goals[position] + 1])
    return goals


def _get_buffer(transfer: Call) -> Buffer:
    return (transfer.writes or transfer.reads)[0].buffer


def overlap_transfers(schedule: Schedule, limit_bytes: float, storage_bytes_per_second: float) -> None:
    """Give each transfer an `Await`, the call that waits for it to finish.

    Computing goes on between the two. So a read is started some calls early, and a write is awaited some calls late,
    as far as `limit_bytes` leaves room for the tensor to stay that much longer.
    """
    if not any(isinstance(call.kernel, Transfer) for call in schedule.calls):
        return
    calls = schedule.calls
    goals = _find_goals(calls, storage_bytes_per_second)
    live = live_bytes(lifespans(schedule)[0]) + [0] * len(calls)
    before: defaultdict[int, list[Call]] = defaultdict(list)
    after: defaultdict[int, list[Call]] = defaultdict(list)
    write_ends: dict[str, int] = {}
    selectors = {x.buffer for call in calls if isinstance(call.kernel, SwapIn) for x in call.reads}
    producers = {
        y.buffer: position
        for position, call in enumerate(calls)
        for y in call.writes
        if y.buffer in selectors
    }

    def stretch(position: int, further_positions: range, size_bytes: int) -> int:
        """Keep a tensor alive over `further_positions`, while it fits. Returns the last position."""
        for further in further_positions:
            if live[further] + size_bytes > limit_bytes:
                break
            live[further] += size_bytes
            position = further
        return position

    for position, call in enumerate(calls):
        if not isinstance(call.kernel, Transfer):
            continue
        wait = Call(Await(call.kernel.slot), ((call.writes or call.reads)[0],), (), call.layer, "swap")
        size_bytes = aligned(_get_buffer(call).size_bytes)
        if isinstance(call.kernel, SwapOut):
            write_ends[call.kernel.slot] = position
            after[stretch(position, range(position + 1, goals[position] + 1), size_bytes)].append(wait)
        else:
            # Storage serves requests in order, so a read need only start after the write of its slot, and after the
            # call that selects its parts.
            selection_ends = (producers.get(x.buffer, -1) for x in call.reads)
            floor = max(goals[position] - 1, write_ends.get(call.kernel.slot, -1), *selection_ends)
            before[stretch(position, range(position - 1, floor, -1), size_bytes)].append(call)
            after[position].append(wait)
    for position, call in enumerate(schedule.restart()):
        own = () if isinstance(call.kernel, SwapIn) else (call,)
        schedule.calls.extend((*before[position], *own, *after[position]))
