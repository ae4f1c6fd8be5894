"""Writing down eviction's decisions as a new schedule."""

from collections import defaultdict

from nntrainer_cli.memory.partial_reads import restrict_reads
from nntrainer_cli.memory.values import Operation, Values
from nntrainer_cli.ops.kernel import Call, Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.swap import SwapIn, SwapOut
from nntrainer_cli.ops.tensor import Buffer, Tensor


class Rewriter:
    """Builds the schedule that an eviction pass describes.

    Each time that a value comes back into the arena it gets a new buffer, so that a planner can put it elsewhere. A
    call whose buffers are all the original ones is reused as it is, which saves memory.
    """

    def __init__(self, value_table: Values) -> None:
        self._value_table = value_table
        self._calls: list[Call] = []
        self._stays = [0] * len(value_table.values)
        #: The buffer of each value that is in the arena now.
        self._copies = {index: value_table.values[index].buffer for index in value_table.input_buffers}
        #: For each value, the position of the last new call that names it.
        self._touched = [0] * len(value_table.values)
        self._writes: defaultdict[int, list[Call]] = defaultdict(list)  # by the call that they follow

    def call(self, operation: Operation, replay: bool) -> None:
        call, indices = operation.call, self._value_table.numbers
        for index in operation.inputs:
            self._touched[index] = len(self._calls)
        inputs = tuple([x and self._current(x) for x in call.inputs])
        outputs = tuple([y and _over(y, self._new_stay(indices[y.buffer])) for y in call.outputs])
        if replay:
            scratch = tuple([Tensor.new(t.buffer.name, "scratch", t.spec, call.layer) for t in call.scratch])
            call = Call(call.kernel, inputs, outputs, call.layer, "recompute", scratch, call.launches, call)
        elif inputs != call.inputs or outputs != call.outputs:
            call = Call(
                call.kernel, inputs, outputs, call.layer, call.phase, call.scratch, call.launches, call
            )
        self._calls.append(call)

    def load(self, index: int) -> None:
        original = self._value_table.values[index].buffer
        target = Tensor(self._new_stay(index), (original.size,))
        self._calls.append(Call(SwapIn(_slot(original)), (), (target,), original.layer, "swap"))

    def evict(self, index: int, writes: bool) -> None:
        """A write starts right after the value's last use, so that it has time to finish."""
        original, copy = self._value_table.values[index].buffer, self._copies.pop(index)
        if writes:
            write = Call(SwapOut(_slot(original)), (Tensor(copy, (copy.size,)),), (), original.layer, "swap")
            self._writes[self._touched[index]].append(write)

    def schedule(self) -> Schedule:
        """The new schedule. `overlap_transfers` has yet to add the calls that wait for its transfers."""
        source = self._value_table.schedule
        schedule = Schedule(Trace(source.trace.step), source.training, source.input_buffers)
        schedule.preserves_inputs = source.preserves_inputs
        schedule.results = {name: self._current(tensor) for name, tensor in source.results.items()}
        for position, call in enumerate(self._calls):
            schedule.calls.extend((call, *self._writes.get(position, ())))
        restrict_reads(schedule)
        return schedule

    def _current(self, tensor: Tensor) -> Tensor:
        return _over(
            tensor, self._copies.get(self._value_table.numbers.get(tensor.buffer, -1), tensor.buffer)
        )

    def _new_stay(self, index: int) -> Buffer:
        """A buffer for a value that the next call writes.

        A replay with several outputs may write one that never left the arena. Later calls then keep reading the old
        copy.
        """
        buffer = self._value_table.values[index].buffer
        self._stays[index] += 1
        if buffer.persistent or self._stays[index] > 1:
            name = f"{buffer.name}#{self._stays[index]}"
            buffer = Buffer(name, buffer.kind, buffer.size, buffer.dtype, buffer.layer, buffer.persistent)
        if index not in self._copies:
            self._copies[index], self._touched[index] = buffer, len(self._calls)
        return buffer


def _slot(buffer: Buffer) -> str:
    """The name of a buffer's place in the swap file.

    Activations get brackets, because one can have the name of a weight, as an embedding's output and its table do.
    """
    return buffer.name if buffer.persistent else f"({buffer.name})"


def _over(tensor: Tensor, buffer: Buffer) -> Tensor:
    return tensor if buffer is tensor.buffer else Tensor(buffer, tensor.shape)
