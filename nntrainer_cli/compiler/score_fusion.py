"""Lets the loss of a language model with a frozen token table work out its gradient on the way forward."""

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.vocabulary import Score, ScoreWithDerivatives


def fuse_scores(schedule: Schedule, options: CompileOptions) -> None:
    trainable = options.parameters.trainable()
    tables = [call.inputs[1].buffer for call in schedule.calls if isinstance(call.kernel, Score)]
    is_frozen = all(table.persistent and table not in trainable for table in tables)
    if not (is_frozen and options.engine.supports(ScoreWithDerivatives)):
        return
    derivatives: dict[Tensor | None, Tensor | None] = {None: None}  # by the scores that they belong to
    for call in schedule.restart():
        if not isinstance(call.kernel, Score):
            schedule.calls.append(call)
            continue
        with schedule.trace.at(call.layer, call.phase):
            kernel = ScoreWithDerivatives(
                call.kernel.first, call.kernel.encoding, softcap=call.kernel.softcap
            )
            fused: Call = schedule.trace.record(kernel, (*call.inputs, derivatives[call.inputs[3]]))
        fused.outputs = call.outputs[0], fused.outputs[1]
        derivatives[call.outputs[0]] = fused.outputs[1]
