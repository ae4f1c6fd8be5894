"""Keeping as float16 what the backward pass needs of the forward pass. The forward pass itself is unchanged."""

from dataclasses import replace
from itertools import accumulate

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.half import CastFromHalf, CastToHalf
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor

#: A widened value waits for a further reader that comes within this many calls, and else is widened again.
_NEARBY_CALLS = 8


def cast_saved_activations(schedule: Schedule, options: CompileOptions) -> None:
    """Convert each saved value to float16 after its last use in the forward pass, and back before each later use."""
    last_forward = _worth_narrowing(schedule, _saved(schedule, set(options.parameters.trainable())))
    trace = schedule.trace
    halves: dict[Buffer, Tensor] = {}
    upcast: dict[Buffer, tuple[Buffer, int]] = {}  # with the position of its latest reader

    def restored(x: Tensor, reader: Call, position: int) -> Tensor:
        buffer, latest = upcast.get(x.buffer, (None, 0))
        if buffer is None or position - latest > _NEARBY_CALLS:
            with trace.at(x.buffer.layer, reader.phase):
                buffer = CastFromHalf(x.dtype.name)(halves[x.buffer], None).buffer
            buffer.kind = "activation"
        upcast[x.buffer] = buffer, position
        return Tensor(buffer, x.shape)

    for position, call in enumerate(schedule.restart()):
        if call.phase != "forward":
            inputs = (
                restored(x, call, position) if x and x.buffer in last_forward else x for x in call.inputs
            )
            call = replace(call, inputs=tuple(inputs))
        # An input is narrowed before its last reader, which may then overwrite it.
        for tensors, after in ((call.reads, False), (call.writes, True)):
            if after:
                schedule.calls.append(call)
            for x in tensors:
                if last_forward.get(x.buffer) is call and x.buffer not in halves:
                    with trace.at(x.buffer.layer, "forward"):
                        halves[x.buffer] = CastToHalf()(x)


def _saved(schedule: Schedule, trainable: set[Buffer]) -> set[Buffer]:
    """The values that the backward pass reads from the forward pass, and that may be rounded.

    Masks, indices and other data that depend on no trainable weight stay exact. So do a kernel's statistics, which
    are recognised as outputs that are smaller than its first, or of another type.
    """
    learnt, exact, used = set(trainable), schedule.kept(), set()
    for call in schedule.calls:
        reads = {x.buffer for x in call.reads}
        if call.phase != "forward":
            used |= reads
            if call.kernel.needs_exact_inputs:
                exact |= reads
            continue
        exact.update(call.inputs[position].buffer for position in call.kernel.index_limits(*call.inputs))
        if call.kernel.differentiable and not learnt.isdisjoint(reads):
            first = call.writes[0] if call.writes else None
            for y in call.writes:
                learnt.add(y.buffer)
                if first is None or schedule.trace.choose(y.size < first.size) or y.dtype != "float32":
                    exact.add(y.buffer)
    return (learnt & used) - exact - trainable


def _worth_narrowing(schedule: Schedule, saved: set[Buffer]) -> dict[Buffer, Call]:
    """Those of the saved values for which float16 can lower the peak, each with its last forward call.

    While a value is converted, both copies exist. That pays only if the calls between its last forward use and its
    first backward use write more bytes than the float16 copy takes.
    """
    made = list(accumulate(sum(y.buffer.size_bytes for y in call.writes) for call in schedule.calls))
    begins: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for position, call in enumerate(schedule.calls):
        for x in (x for x in (*call.reads, *call.writes) if x.buffer in saved):
            if call.phase == "forward":
                begins[x.buffer] = position
            else:
                ends.setdefault(x.buffer, position)
    return {
        b: schedule.calls[begins[b]]
        for b in ends
        if schedule.trace.choose(2 * (made[ends[b] - 1] - made[begins[b]]) > b.size_bytes)
    }
