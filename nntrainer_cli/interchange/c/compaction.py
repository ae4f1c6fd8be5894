"""Moves tensors up in the arena, so that a long chain of overlapping calls needs little more than its largest call."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from nntrainer_cli.interchange.c.calls import FILL
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.overlaps import place_within
from nntrainer_cli.memory.tensor_pool import find_overlaps, lifespans, place
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.launch import Launch, Operand
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor

#: The arena that a chain may take before it is moved, relative to the lower bound. Fewer moves take less time.
_MAX_DRIFT_FACTOR = 1.125


@dataclass(frozen=True)
class Move(Kernel):
    """A copy that may overlap its source in any way. Only the exported library runs it."""


def _insert_moves(calls: Sequence[Call], moved: Container[Buffer]) -> list[Call]:
    """Return `calls` with a move of each of the buffers `moved` before its last reader."""
    last_readers = {x.buffer: call for call in calls for x in call.reads if x.buffer in moved}
    rewritten = []
    for call in calls:
        inputs = call.inputs
        for buffer in (buffer for buffer, reader in last_readers.items() if reader is call):
            copy = replace(buffer, name=f"{buffer.name}#moved")
            arguments: dict[str, int | Operand] = {
                "bytes": buffer.size_bytes,
                "from": Operand(0),
                "to": Operand(1),
            }
            launch = Launch(FILL, **arguments).allow_overlap("to", "from", -aligned(buffer.size_bytes))
            source, target = (Tensor(each, (buffer.size,)) for each in (buffer, copy))
            rewritten.append(Call(Move(), (source,), (target,), call.layer, call.phase, (), (launch,)))
            inputs = tuple(Tensor(copy, x.shape) if x and x.buffer is buffer else x for x in inputs)
        rewritten.append(replace(call, inputs=inputs))
    return rewritten


def limit_drift(schedule: Schedule, planner: str) -> None:
    """Add moves to `schedule` if they lower its arena. One is offered before each overlap, and kept if used."""
    pool, calls = place(schedule, planner), schedule.calls
    capacity_bytes = aligned(int(pool.lower_bound_bytes * _MAX_DRIFT_FACTOR))
    if not pool.overlaps or pool.size_bytes <= capacity_bytes:
        return
    schedule.trace.calls = _insert_moves(calls, {pool.tenants[each.input][-1] for each in pool.overlaps})
    blocks, tenants = lifespans(schedule)
    if offsets := place_within(blocks, find_overlaps(schedule, blocks, tenants), capacity_bytes):
        addresses = {buffer: at for buffers, at in zip(tenants, offsets, strict=True) for buffer in buffers}
        moves = [
            (call.inputs[0].buffer, call.outputs[0].buffer)
            for call in schedule.calls
            if call.kernel == Move()
        ]
        schedule.trace.calls = _insert_moves(calls, {x for x, y in moves if addresses[x] != addresses[y]})
    if not offsets or place(schedule, planner).size_bytes >= pool.size_bytes:
        schedule.trace.calls = calls
