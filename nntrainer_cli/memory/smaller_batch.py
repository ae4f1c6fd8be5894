"""Runs a batch of fewer samples inside the plan of the full batch, with no new search.

The smaller batch is traced with the same choices as the full one, so its schedule has the same calls. It can then
take over the full plan's replays, transfers and offsets: each of its tensors starts where the full batch's does.

Only scratch can be larger for fewer samples, where a kernel then picks another method. It goes into the room that the
call's own tensors no longer fill, or into the workload's spare bytes. If both are too small, the call runs at full
size, with rows of zeros after the real ones. None of this depends on the budget, so no result does either.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.tensor_pool import (
    Placement,
    TensorPool,
    UnlikeError,
    get_overlap_distances,
    overwritable,
)
from nntrainer_cli.ops.kernel import Call, Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.swap import Transfer
from nntrainer_cli.ops.tensor import Buffer, Tensor


def place_inside(pool: TensorPool, full: Schedule, smaller: Schedule, spare: tuple[int, int]) -> Placement:
    """`pool` is the plan that was made of `full`. `spare` is the offset and the size of the spare bytes."""
    return _Shrinking(pool, full, smaller, spare).placement()


def _require(condition: object) -> None:
    if not condition:
        raise UnlikeError


class _Shrinking:
    def __init__(self, pool: TensorPool, full: Schedule, smaller: Schedule, spare: tuple[int, int]) -> None:
        _require(len(full.calls) == len(smaller.calls) and list(full.results) == list(smaller.results))
        self._pool, self._full, self._smaller, self._spare = pool, full, smaller, spare
        self._partners = dict(zip(full.calls, smaller.calls, strict=True))
        self._full_offsets = pool.offsets_by_buffer()
        self._offsets: dict[Buffer, int] = {}
        #: For each buffer of the plan, the one that takes its place.
        self._fronts: dict[Buffer, Buffer] = {}
        self._zeroed: dict[int, list[tuple[int, int]]] = {}

    def placement(self) -> Placement:
        planned, smaller = self._pool.schedule, self._smaller
        self._check_same_flow()
        schedule = Schedule(Trace(planned.trace.step), planned.training)
        schedule.input_buffers = list(self._placed(planned.input_buffers, smaller.input_buffers))
        for position, call in enumerate(planned.calls):
            is_transfer = isinstance(call.kernel, Transfer)
            schedule.calls.append(call if is_transfer else self._call(position, call))
        results = self._placed(planned.results.values(), smaller.results.values())
        schedule.results = dict(zip(planned.results, results, strict=True))
        schedule.trace.calls = [
            self._transfer(c) if isinstance(c.kernel, Transfer) else c for c in schedule.calls
        ]
        return Placement(self._pool, schedule, self._offsets, self._zeroed)

    def _check_same_flow(self) -> None:
        """Raise UnlikeError unless the two schedules have the same calls on the same buffers, sizes apart."""
        full, smaller = self._full, self._smaller
        pairs = [
            (full.input_buffers, smaller.input_buffers),
            (list(full.results.values()), list(smaller.results.values())),
        ]
        same: dict[Buffer, Buffer] = {}
        for large, small in self._partners.items():
            _require(type(large.kernel) is type(small.kernel))
            pairs += [(list(large.inputs), list(small.inputs)), (list(large.outputs), list(small.outputs))]
            for large_tensors, small_tensors in pairs:
                _require([bool(t) for t in large_tensors] == [bool(t) for t in small_tensors])
                for a, b in zip(filter(None, large_tensors), filter(None, small_tensors), strict=True):
                    _require(same.setdefault(a.buffer, b.buffer) is b.buffer)
                    _require(a.dtype == b.dtype and a.size >= b.size)
                    _require((a.buffer is b.buffer) == a.buffer.persistent)
            _require({(same[y], same[x]) for y, x in overwritable(large)} <= set(overwritable(small)))
            for (y, x), distance_bytes in get_overlap_distances(large).items():
                _require(get_overlap_distances(small).get((same[y], same[x]), math.inf) <= distance_bytes)
            pairs = []

    def _front(self, planned: Buffer, small: Buffer) -> Buffer:
        """What stands for `planned` in the smaller batch: a buffer with the same offset, and the size of `small`."""
        if planned.persistent:
            return planned
        if planned not in self._fronts:
            is_first = small not in self._offsets and not small.persistent
            self._fronts[planned] = front = small if is_first else replace(planned, size=small.size)
            self._offsets[front] = self._full_offsets[planned]
        return self._fronts[planned]

    def _placed(self, planned: Iterable[Tensor], small: Iterable[Tensor]) -> tuple[Tensor, ...]:
        def place(large: Tensor, tensor: Tensor) -> Tensor:
            front = self._front(large.buffer, tensor.buffer)
            return tensor if front is tensor.buffer else Tensor(front, tensor.shape)

        return tuple([a and place(a, b) for a, b in zip(planned, small, strict=True)])

    def _transfer(self, call: Call) -> Call:
        def front(tensor: Tensor) -> Tensor:
            buffer = self._fronts[tensor.buffer]
            return Tensor(buffer, (buffer.size,))

        return replace(call, inputs=tuple(map(front, call.inputs)), outputs=tuple(map(front, call.outputs)))

    def _call(self, position: int, planned: Call) -> Call:
        """The smaller batch's version of a planned call or, if its scratch finds no room, the full-size call."""
        small = self._partners[planned.origin or planned]
        inputs = self._placed(planned.inputs, small.inputs)
        outputs = self._placed(planned.outputs, small.outputs)
        scratch = self._scratch(planned, small)
        if scratch is not None:
            return Call(small.kernel, inputs, outputs, planned.layer, planned.phase, scratch, small.launches)
        pairs = [(a, b) for a, b in zip(planned.inputs + planned.outputs, inputs + outputs, strict=True) if a]
        _require(planned.kernel.ignores_zero_rows and all(a.shape[1:] == b.shape[1:] for a, b in pairs))
        self._offsets |= {
            t.buffer: self._full_offsets[t.buffer] for t in planned.operands if t and not t.buffer.persistent
        }
        self._zeroed[position] = [
            (self._offsets[b.buffer] + b.buffer.size_bytes, a.buffer.size_bytes - b.buffer.size_bytes)
            for a, b in pairs[: len(planned.reads)]
            if a.size > b.size
        ]
        return planned

    def _scratch(self, planned: Call, small: Call) -> tuple[Tensor, ...] | None:
        """Place the smaller call's scratch, or return None if it does not fit.

        The places tried are the full batch's scratch, the room behind the operand that has shrunk most, and the spare
        bytes.
        """
        if not small.scratch:
            return ()
        capacities = [[self._full_offsets[t.buffer], aligned(t.buffer.size_bytes)] for t in planned.scratch]
        tails = [
            [
                self._full_offsets[a.buffer] + aligned(b.buffer.size_bytes),
                aligned(a.buffer.size_bytes) - aligned(b.buffer.size_bytes),
            ]
            for a, b in zip(planned.inputs + planned.outputs, small.inputs + small.outputs, strict=True)
            if a and a.size > b.size
        ]
        capacities += [*sorted(tails, key=lambda capacity: capacity[1])[-1:], list(self._spare)]
        placed = []
        for tensor in small.scratch:
            size_bytes = aligned(tensor.buffer.size_bytes)
            capacity = next((capacity for capacity in capacities if capacity[1] >= size_bytes), None)
            if capacity is None:
                return None
            placed.append(
                tensor if tensor.buffer not in self._offsets else Tensor(replace(tensor.buffer), tensor.shape)
            )
            self._offsets[placed[-1].buffer] = capacity[0]
            capacity[:] = capacity[0] + size_bytes, capacity[1] - size_bytes
        return tuple(placed)
