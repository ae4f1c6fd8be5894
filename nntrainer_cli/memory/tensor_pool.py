"""Placing the tensors of one schedule: lifespans are read off the calls, and a planner gives the offsets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from nntrainer_cli.memory.blocks import Block, aligned, extent, lower_bound
from nntrainer_cli.memory.planners import PLANNERS
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor

if TYPE_CHECKING:
    from nntrainer_cli.memory.overlaps import Overlap


@dataclass(frozen=True, eq=False)
class TensorPool:
    """The place of every buffer of a schedule that does not outlive a step."""

    schedule: Schedule
    blocks: list[Block]
    #: For each block, the buffers that hold it in turn, each overwriting the one before.
    tenants: list[list[Buffer]]
    offsets: list[int]
    #: The pairs of blocks that may share bytes during one call.
    overlaps: Sequence[Overlap] = ()

    @cached_property
    def size_bytes(self) -> int:
        return extent(self.blocks, self.offsets)

    @cached_property
    def lower_bound_bytes(self) -> int:
        if not self.overlaps:
            return lower_bound(self.blocks)
        from nntrainer_cli.memory.overlaps import compute_lower_bound

        return compute_lower_bound(self.blocks, self.overlaps)

    @property
    def no_reuse_bytes(self) -> int:
        return sum(aligned(buffer.size_bytes) for buffers in self.tenants for buffer in buffers)

    def offsets_by_buffer(self) -> dict[Buffer, int]:
        pairs = zip(self.tenants, self.offsets, strict=True)
        return {buffer: offset for buffers, offset in pairs for buffer in buffers}

    def ends(self) -> list[tuple[Tensor, int]]:
        """The tensors that the caller fills or reads (the input buffers and the results), with their offsets."""
        offsets = self.offsets_by_buffer()
        tensors = *self.schedule.input_buffers, *self.schedule.results.values()
        return [(tensor, offsets.get(tensor.buffer, 0)) for tensor in tensors]


@dataclass(frozen=True, eq=False)
class Placement:
    """A schedule that is ready to be bound. Its calls are at the same positions as those of `pool`."""

    pool: TensorPool
    schedule: Schedule
    #: From the start of the transient pool.
    offsets: Mapping[Buffer, int]
    #: By position: the offsets and sizes of the bytes to be set to zero before that call.
    zeroed: Mapping[int, list[tuple[int, int]]] = field(default_factory=dict)


class UnlikeError(Exception):
    """The smaller batch has other calls, as it may with a plug-in, and needs a plan of its own."""


def overwritable(call: Call) -> list[tuple[Buffer, Buffer]]:
    """The pairs (output, input) of a call that may share memory.

    If one buffer is passed as several inputs, the kernel must allow the sharing for each of them.
    """
    allowed = call.kernel.in_place
    pairs = []
    for output, position in allowed:
        y = call.outputs[output] if output < len(call.outputs) else None
        x = call.inputs[position] if position < len(call.inputs) else None
        if x is None or y is None or (x.size, x.dtype) != (y.size, y.dtype):
            continue
        positions = (i for i, other in enumerate(call.inputs) if other and other.buffer is x.buffer)
        if all((output, i) in allowed for i in positions):
            pairs.append((y.buffer, x.buffer))
    return pairs


def get_overlap_distances(call: Call) -> dict[tuple[Buffer, Buffer], int]:
    """Return, for each (output, input) of a call that may overlap, how far below the input the output must start.

    If one buffer is passed as several inputs, the launch must allow the overlap for each of them.
    """
    if not call.launches or not call.launches[0].overlaps:
        return {}
    declared, operands = call.launches[0].get_overlap_distances(), call.operands
    later_positions = {position for launch in call.launches[1:] for position in launch.get_positions()}
    declared = {
        (output, position): distance_bytes
        for (output, position), distance_bytes in declared.items()
        if operands[output] in call.outputs and position not in later_positions
    }
    distances = {}
    for output, position in declared:
        y, x = operands[output], operands[position]
        assert y and x
        pairs = [(output, i) for i, other in enumerate(call.inputs) if other and other.buffer is x.buffer]
        if all(pair in declared for pair in pairs):
            distances[y.buffer, x.buffer] = max(declared[pair] for pair in pairs)
    return distances


def lifespans(schedule: Schedule, in_place: bool = True) -> tuple[list[Block], list[list[Buffer]]]:
    """The blocks that a schedule needs and, for each, the buffers that use it in turn.

    An output takes over the block of an input that is read for the last time, if the kernel allows that. Results
    and preserved inputs stay alive to the end, since the caller reads them after the step.
    """
    end = max(len(schedule.calls) - 1, 0)
    last = {tensor.buffer: 0 for tensor in schedule.input_buffers}
    last.update(
        (t.buffer, position) for position, call in enumerate(schedule.calls) for t in call.operands if t
    )
    held = {tensor.buffer for tensor in schedule.get_final_tensors()}
    last |= dict.fromkeys(held, end)
    tenancy = {tensor.buffer: [tensor.buffer] for tensor in schedule.input_buffers}
    births = [(0, buffers) for buffers in tenancy.values()]
    for position, call in enumerate(schedule.calls):
        for y, x in overwritable(call) if in_place else ():
            if last[x] == position and x not in held and y not in tenancy and tenancy.get(x, [y])[-1] is x:
                tenancy[y] = tenancy[x]
                tenancy[y].append(y)
        for tensor in (*call.writes, *call.scratch):
            if tensor.buffer not in tenancy:
                tenancy[tensor.buffer] = [tensor.buffer]
                births.append((position, tenancy[tensor.buffer]))
    blocks = [Block(aligned(buffers[0].size_bytes), first, last[buffers[-1]]) for first, buffers in births]
    return blocks, [buffers for _, buffers in births]


def find_overlaps(schedule: Schedule, blocks: list[Block], tenants: list[list[Buffer]]) -> list[Overlap]:
    """Return the overlaps that the calls allow, where the output starts a block and the input ends one."""
    from nntrainer_cli.memory.overlaps import Overlap

    held = {tensor.buffer for tensor in schedule.get_final_tensors()}
    starts = {buffers[0]: index for index, buffers in enumerate(tenants)}
    ends = {buffers[-1]: index for index, buffers in enumerate(tenants) if buffers[-1] not in held}
    return [
        Overlap(starts[y], ends[x], aligned(distance_bytes))
        for position, call in enumerate(schedule.calls)
        for (y, x), distance_bytes in get_overlap_distances(call).items()
        if y in starts and x in ends and blocks[ends[x]].last == position
    ]


def place(schedule: Schedule, planner: str) -> TensorPool:
    blocks, tenants = lifespans(schedule, in_place=planner != "basic")
    offsets = PLANNERS[planner](blocks)
    if planner != "search" or not any(map(get_overlap_distances, schedule.calls)):
        return TensorPool(schedule, blocks, tenants, offsets)
    from nntrainer_cli.memory.overlaps import shrink_pool

    overlaps = find_overlaps(schedule, blocks, tenants)
    return TensorPool(schedule, blocks, tenants, shrink_pool(blocks, overlaps, offsets), overlaps)
