"""What eviction needs to know of a schedule: its values, who makes and uses each, and what that costs."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.costs import call_seconds
from nntrainer_cli.memory.partial_reads import estimate_read_shares
from nntrainer_cli.memory.tensor_pool import overwritable
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer

#: Values this many times smaller than the largest activation are not worth evicting.
_SMALL_FACTOR = 128


@dataclass(eq=False, slots=True)
class Value:
    """A buffer that may be evicted and brought back.

    Values refer to each other by number. They then form no reference cycles, and are freed without the collector.
    """

    buffer: Buffer
    size_bytes: int
    #: Whether it is a persistent tensor, which storage has at the start and must have at the end.
    persistent: bool
    #: What a transfer moves, which is less than `size_bytes` if only selected parts are read.
    transfer_bytes: int
    #: The positions of the calls that read it.
    uses: tuple[int, ...] = ()
    last_use: int = -1
    #: The last use of it, or of anything that is computed from it.
    needed_until: int = -1
    #: Whether it is never evicted.
    held: bool = False
    #: The position of the call that makes it, if that can be run again for each use; else -1.
    producer: int = -1
    seconds: float = 0.0
    #: The values that its replay reads, which have lower numbers, and those whose replays read it.
    neighbours: tuple[int, ...] = ()


@dataclass(eq=False, slots=True)
class Operation:
    """A call, with the numbers of its values."""

    call: Call
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    mutated: tuple[int, ...]
    #: The inputs that an output may overwrite, each with a different output.
    reusable: tuple[int, ...]
    #: Of its outputs and its scratch.
    new_bytes: int
    seconds: float


class Values:
    """The values and the operations of one schedule.

    `off_arena` are the persistent buffers that live on storage between steps. Other persistent buffers never leave
    the arena, so they get no `Value`.
    """

    def __init__(self, schedule: Schedule, off_arena: Collection[Buffer]) -> None:
        self.schedule, self._off_arena = schedule, off_arena
        self._read_shares = estimate_read_shares(schedule) if off_arena else {}
        self.numbers: dict[Buffer, int] = {}
        self.values: list[Value] = []
        self.operations = [self._operation(call) for call in schedule.calls]
        self.input_buffers = self._number([input_buffer.buffer for input_buffer in schedule.input_buffers])
        self.results = self._number([result.buffer for result in schedule.results.values()])
        self.seconds = sum(operation.seconds for operation in self.operations)
        uses: list[list[int]] = [[] for _ in self.values]
        for position, operation in enumerate(self.operations):
            for index in operation.inputs:
                uses[index].append(position)
        for index in {*self.input_buffers, *self.results}:
            uses[index].append(len(self.operations))
            self.values[index].held = True
        for value, positions in zip(self.values, uses, strict=True):
            value.uses, value.last_use = tuple(positions), positions[-1] if positions else -1
        self._link_forward_calls()

    def _number(self, buffers: list[Buffer]) -> tuple[int, ...]:
        found = {}
        for buffer in buffers:
            if buffer not in self.numbers:
                if buffer.persistent and buffer not in self._off_arena:
                    continue
                self.numbers[buffer] = len(self.values)
                size_bytes = aligned(buffer.size_bytes)
                transfer_bytes = int(size_bytes * self._read_shares.get(buffer, 1))
                self.values.append(Value(buffer, size_bytes, buffer.persistent, transfer_bytes))
            found[self.numbers[buffer]] = True
        return tuple(found)

    def _operation(self, call: Call) -> Operation:
        inputs = self._number([x.buffer for x in call.inputs if x])
        outputs = self._number([y.buffer for y in call.outputs if y])
        mutated = self._number([x.buffer for x in call.mutated]) if call.kernel.mutates else ()
        pairs = overwritable(call)
        reusable = self._number([x for _, x in pairs if not x.persistent]) if pairs else ()
        new_bytes = sum([aligned(t.buffer.size_bytes) for t in call.outputs + call.scratch if t])
        return Operation(call, inputs, outputs, mutated, reusable, new_bytes, call_seconds(call))

    def _link_forward_calls(self) -> None:
        """Work out which outputs of forward calls can be recomputed, at what cost, and from what."""
        values, first_mutation = self.values, {}
        for position, operation in reversed(list(enumerate(self.operations))):
            for tensor in operation.call.mutated:
                first_mutation[tensor.buffer] = position
        forward = [each for each in enumerate(self.operations) if each[1].call.phase == "forward"]
        largest = max(
            (values[y].size_bytes for _, operation in forward for y in operation.outputs), default=0
        )
        #: By value: the first position that changes something it is computed from, such as a weight. After that, a
        #: replay would give other numbers.
        valid_until: dict[int, float] = {}
        for position, operation in forward:
            deadlines = [first_mutation.get(x.buffer, math.inf) for x in operation.call.inputs if x]
            deadline = min([math.inf, *deadlines, *(valid_until.get(x, math.inf) for x in operation.inputs)])
            for index in operation.outputs:
                value = values[index]
                value.held |= not operation.call.pure or value.size_bytes * _SMALL_FACTOR < largest
                if value.held:
                    continue
                value.neighbours, value.seconds = operation.inputs, operation.seconds
                valid_until[index] = deadline
                value.producer = position if value.last_use <= deadline else -1
                for parent in operation.inputs:
                    values[parent].neighbours += (index,)
        for index, value in reversed(list(enumerate(values))):
            value.needed_until = max(
                [value.last_use, *(values[n].needed_until for n in value.neighbours if n > index)]
            )
