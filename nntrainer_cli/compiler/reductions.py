"""Adding up, over the processes that share a batch, whatever a training step sums over its samples."""

from dataclasses import replace

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.collective import AllReduce
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor


def add_reductions(schedule: Schedule, options: CompileOptions) -> None:
    """Insert an `AllReduce` wherever a call needs a sum over the whole batch, and has only this process's share.

    That covers kernels' `batch_sums`, the losses, and gradients that are added to totals. `Updates` has already done
    it for gradients that go straight into an update.

    The pass tracks which values differ between processes. It rejects a call that would change state from such a
    value, so the weights of all processes are sure to stay equal.
    """
    reduce = AllReduce()
    used = schedule.readers().keys() | schedule.kept()
    # The buffers that hold other values in each process.
    own: set[Buffer] = {tensor.buffer for tensor in schedule.input_buffers}
    trace = schedule.trace

    def summed(tensor: Tensor) -> Tensor:
        return reduce(tensor) if tensor.buffer in own else tensor

    for call in schedule.restart():
        with trace.at(call.layer, call.phase):
            if call.kernel.needs_batch_totals:
                call = replace(call, inputs=tuple(x and summed(x) for x in call.inputs))
            schedule.calls.append(call)
            if isinstance(call.kernel, AllReduce) or not any(x.buffer in own for x in call.reads):
                continue
            if call.mutated:
                raise options.graph.by_name[call.layer].layer.error(
                    "type",
                    f"its kernel {call.kernel.name} changes the layer's state by this process's samples alone, so "
                    "ranks would drift apart; declare the sums that it reads in their kernel's 'batch_sums'",
                )
            outputs = list(call.outputs)
            for position in call.kernel.batch_sums:
                if (total := outputs[position]) and total.buffer in used:
                    outputs[position] = trace.tensor(
                        f"{call.kernel.name}.share", total.buffer.kind, total.spec
                    )
                    schedule.calls.append(
                        Call(reduce, (outputs[position],), (total,), call.layer, call.phase)
                    )
            call.outputs = tuple(outputs)
            own.update(y.buffer for y in call.writes)
