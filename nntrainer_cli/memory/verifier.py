"""Checks a plan by playing its schedule on addresses alone.

It uses neither the computed lifespans nor the planner's logic, so it catches a mistake in either.
"""

import math
from bisect import bisect_left, bisect_right

from nntrainer_cli.errors import InternalError
from nntrainer_cli.memory.blocks import ALIGNMENT
from nntrainer_cli.memory.tensor_pool import TensorPool
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import Buffer


class _Memory:
    """The buffers whose values are intact, by address."""

    def __init__(self, offsets: dict[Buffer, int]) -> None:
        self.offsets = offsets
        self.starts: list[int] = []
        self.buffers: list[Buffer] = []
        self.intact: set[Buffer] = set()

    def write(self, buffer: Buffer) -> list[Buffer]:
        """Returns the buffers that this destroys."""
        start = self.offsets[buffer]
        if start < 0 or start % ALIGNMENT:
            raise InternalError(f"{buffer.name} is placed at {start}")
        self.intact.add(buffer)
        if not buffer.size:
            return []
        low = bisect_right(self.starts, start)
        if low and self.starts[low - 1] + self.buffers[low - 1].size_bytes > start:
            low -= 1
        high = bisect_left(self.starts, start + buffer.size_bytes)
        destroyed = self.buffers[low:high]
        self.intact.difference_update(destroyed)
        self.starts[low:high], self.buffers[low:high] = [start], [buffer]
        return destroyed

    def require(self, buffer: Buffer, when: str) -> None:
        if not buffer.persistent and buffer not in self.intact:
            raise InternalError(f"{buffer.name} is unwritten or overwritten {when}")


def _may_overwrite(call: Call, written: Buffer, read: Buffer) -> bool:
    outputs = [i for i, y in enumerate(call.outputs) if y and y.buffer is written]
    inputs = [i for i, x in enumerate(call.inputs) if x and x.buffer is read]
    same_layout = (written.size, written.dtype) == (read.size, read.dtype)
    is_allowed = bool(outputs and inputs) and all((outputs[0], i) in call.kernel.in_place for i in inputs)
    return same_layout and is_allowed


def _may_overlap(call: Call, written: Buffer, read: Buffer, distance_bytes: int) -> bool:
    """Whether the call allows `written` to start `distance_bytes` below `read`."""
    if not distance_bytes and _may_overwrite(call, written, read):
        return True
    if not call.launches:
        return False
    first, *later = call.launches
    declared = first.get_overlap_distances()
    [output, *_], inputs = (
        [i for i, tensor in enumerate(call.operands) if tensor and tensor.buffer is buffer]
        for buffer in (written, read)
    )
    if any(launch.get_positions().intersection(inputs) for launch in later):
        return False
    return all(distance_bytes >= declared.get((output, i), math.inf) for i in inputs)


def verify(pool: TensorPool) -> None:
    """Raise InternalError unless every call finds its inputs intact and writes only where it may."""
    schedule, offsets = pool.schedule, pool.offsets_by_buffer()
    memory = _Memory(offsets)
    for input_buffer in schedule.input_buffers:
        memory.write(input_buffer.buffer)
    for position, call in enumerate(schedule.calls):
        when = f"at call {position}, {call.kernel.name} of '{call.layer}'"
        for x in call.reads:
            memory.require(x.buffer, when)
        operands = {tensor.buffer for tensor in call.operands if tensor}
        for y in (tensor.buffer for tensor in (*call.writes, *call.scratch)):
            for lost in memory.write(y):
                if lost in operands and not _may_overlap(call, y, lost, offsets[lost] - offsets[y]):
                    raise InternalError(f"{y.name} overlaps {lost.name} {when}")
    for tensor in schedule.get_final_tensors():
        memory.require(tensor.buffer, "at the end of the step")
