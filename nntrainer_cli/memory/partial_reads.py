"""Reading only the parts of a weight that the data selects, such as a token's experts or its embedding."""

from dataclasses import replace

from nntrainer_cli.ops.kernel import Call, Selection
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.swap import SwapIn, Transfer
from nntrainer_cli.ops.tensor import Buffer


def _get_selection_of(buffer: Buffer, reader: Call) -> Selection | None:
    selection = reader.kernel.get_selection(*reader.inputs)
    return selection if selection and selection.weight.buffer is buffer else None


def estimate_read_shares(schedule: Schedule) -> dict[Buffer, float]:
    """Return the fraction that is read of each weight that all its readers select from, if no index repeats."""
    selections = [each for call in schedule.calls if (each := call.kernel.get_selection(*call.inputs))]
    readers = schedule.readers() if selections else {}
    part_counts = {
        each.indices.buffer: each.parts.stop for each in sorted(selections, key=lambda s: s.parts.stop)
    }
    return {
        each.weight.buffer: min(1, each.indices.size / part_counts[each.indices.buffer])
        for each in selections
        if all(_get_selection_of(each.weight.buffer, reader) for reader in readers[each.weight.buffer])
    }


def restrict_reads(schedule: Schedule) -> None:
    """Give a `SwapIn` the selection of the calls that read its output, if they all have the same one.

    The weight keeps its whole size in the arena, so no offset changes.
    """
    if not any(call.kernel.get_selection(*call.inputs) for call in schedule.calls):
        return
    readers = schedule.readers()
    computed = {x.buffer for x in schedule.input_buffers}
    for call in schedule.restart():
        if isinstance(call.kernel, SwapIn):
            buffer = call.outputs[0].buffer
            selections = {_get_selection_of(buffer, reader) for reader in readers[buffer]}
            if (
                len(selections) == 1
                and (selection := selections.pop())
                and selection.indices.buffer in computed
            ):
                call = replace(
                    call, kernel=SwapIn(call.kernel.slot, selection.parts), inputs=(selection.indices,)
                )
        elif not isinstance(call.kernel, Transfer):
            computed.update(y.buffer for y in call.writes)
        schedule.calls.append(call)
