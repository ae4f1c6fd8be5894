"""Accumulates the derivatives that the slices of a layer's experts give in one tensor."""

from dataclasses import replace

from nntrainer_cli.ops.elementwise import Add
from nntrainer_cli.ops.experts import ExpertMatMul
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule


def fuse_expert_sums(schedule: Schedule) -> None:
    """Replace `Add(earlier, ExpertMatMul(..., None))` by `ExpertMatMul(..., earlier)`, where the matmul was."""
    sole_readers = schedule.get_sole_readers()
    pending = set(schedule.producers())  # not yet written, at the current call
    absorbed: set[Call] = set()
    for call in schedule.restart():
        if call in absorbed:
            continue
        if isinstance(call.kernel, ExpertMatMul) and call.phase == "derivative":
            (y,) = call.outputs
            reader = sole_readers.get(y.buffer)
            if reader and isinstance(reader.kernel, Add):
                earlier = next(term for term in reader.inputs if term.buffer is not y.buffer)
                # The result may overwrite `earlier`, so that must not be the matmul's operand too.
                if earlier.buffer not in pending and earlier.buffer is not call.inputs[0].buffer:
                    absorbed.add(reader)
                    inputs = (*call.inputs[:3], earlier.reshape(*y.shape))
                    call = replace(call, inputs=inputs, outputs=(reader.outputs[0].reshape(*y.shape),))
        pending.difference_update(y.buffer for y in call.writes)
        schedule.calls.append(call)
