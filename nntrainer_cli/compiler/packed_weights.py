"""Passes that keep the float32 copy of an FP16 or quantised weight short-lived, or avoid it altogether."""

from dataclasses import replace

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.packed import Expand
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor


def read_packed(schedule: Schedule, options: CompileOptions) -> None:
    """Let the kernels that can do so take the encoded matrix itself. It runs before gradients are derived."""
    expansions = {
        c.outputs[0]: (c.kernel.encoding, c.inputs[0]) for c in schedule.calls if isinstance(c.kernel, Expand)
    }
    for call in schedule.calls:
        if len(call.inputs) > 1 and call.inputs[1] in expansions:
            encoding, packed = expansions[call.inputs[1]]
            if kernel := call.kernel.reading_packed(encoding):
                call.kernel, call.inputs = kernel, (call.inputs[0], packed, *call.inputs[2:])


def expand_for_each_use(schedule: Schedule, options: CompileOptions) -> None:
    """Convert a stored weight anew before each call that reads it, so that no float32 copy lives through the step.

    Once the stored weight has been updated, a later reader keeps the first copy, which has the old values.
    """
    expansions: dict[Buffer, list[Call]] = {}  # the calls that lead from a stored weight to the buffer
    changed: set[Buffer] = set()
    for call in schedule.restart():
        source = call.reads[0].buffer if call.reads else None
        if call.kernel.converts and source and source.persistent:
            expansions[call.outputs[0].buffer] = [call]
        elif isinstance(call.kernel, Permute) and source in expansions:
            expansions[call.outputs[0].buffer] = [*expansions[source], call]
        else:
            fresh = {
                buffer: _replay(schedule, expansions[buffer], call)
                for buffer in dict.fromkeys(x.buffer for x in call.reads)
                if buffer in expansions and expansions[buffer][0].inputs[0].buffer not in changed
            }
            inputs = tuple(x and Tensor(fresh.get(x.buffer, x.buffer), x.shape) for x in call.inputs)
            call = replace(call, inputs=inputs)
            changed.update(tensor.buffer for tensor in call.mutated)
        schedule.calls.append(call)


def _replay(schedule: Schedule, expansion: list[Call], reader: Call) -> Buffer:
    value: Tensor = expansion[0].inputs[0]
    with schedule.trace.at(reader.layer, reader.phase):
        for step in expansion:
            value = step.kernel(value.reshape(*step.inputs[0].shape))
            value.buffer.kind = "scratch"
    return value.buffer
