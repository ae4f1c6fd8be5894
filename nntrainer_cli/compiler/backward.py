"""The second half of a training step: the gradients, and what is done with each."""

from collections.abc import Callable

from nntrainer_cli.compiler.gradients import add_gradients
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.compiler.updates import Updates
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.control import LossSeed
from nntrainer_cli.ops.kernel import NoGradientError
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.update import Accumulate


def add_backward(schedule: Schedule, options: CompileOptions) -> None:
    """Append the backward pass.

    Each weight's gradient goes straight into its update. If the batch is run in parts, it is added to the weight's
    total instead, and `apply_totals` makes the updates.
    """
    trace, parameters, rule = schedule.trace, options.parameters, options.model.optimizer
    _reject_quantised_training(options)
    # Forward calls that change state, such as the moving statistics of batch normalisation, go to the very end. A
    # step that stops on a NaN or an overflow has then changed nothing.
    calls = schedule.restart()
    trace.calls += [call for call in calls if call.phase != "apply"]

    def accumulate(weight: Weight, gradient: Tensor) -> None:
        total = parameters.total(weight)
        with trace.at(weight.owner, "apply"):
            Accumulate().emit(gradient.reshape(*total.shape), trace.step, total)

    if rule is not None:
        updates = Updates(trace, parameters, rule, options.scaled, shared=options.ranks > 1)
        _differentiate(schedule, options, accumulate if parameters.accumulates else updates.add)
        updates.finish()
    trace.calls += [call for call in calls if call.phase == "apply"]


def apply_totals(schedule: Schedule, options: CompileOptions, accumulating: Schedule) -> None:
    """Trace the updates that follow the last part of a batch. The totals are already summed over all processes."""
    parameters, rule = options.parameters, options.model.optimizer
    assert rule is not None
    updates = Updates(schedule.trace, parameters, rule, options.scaled, shared=False)
    accumulated = {tensor.buffer for call in accumulating.calls for tensor in call.mutated}
    for weight in reversed(parameters.trainable().values()):
        if parameters.total(weight).buffer in accumulated:
            updates.add(weight, parameters.total(weight))
    updates.finish()


def _differentiate(
    schedule: Schedule, options: CompileOptions, ready: Callable[[Weight, Tensor], None]
) -> None:
    with schedule.trace.at("", "derivative"):
        seeds = {total.buffer: LossSeed(divisor)(schedule.trace.step) for total, divisor in schedule.losses}
    weights = options.parameters.trainable()
    try:
        add_gradients(schedule, seeds, weights, lambda buffer, gradient: ready(weights[buffer], gradient))
    except NoGradientError as error:
        (call,) = error.args
        raise options.graph.by_name[call.layer].layer.error(
            "type",
            f"this layer has no gradient (its kernel {call.kernel.name} has no rule), but a trainable weight "
            "lies before it; set 'trainable = false' on the layers before it",
        ) from None


def _reject_quantised_training(options: CompileOptions) -> None:
    for weight in options.parameters.trainable().values():
        if encoding := options.parameters.encodings.get(weight.name):
            layer = options.graph.by_name[next(name for name, trains in weight.users.items() if trains)].layer
            lora = "add 'lora_rank' to train a correction on top, " if hasattr(layer, "lora_rank") else ""
            raise layer.error(
                "weight_dtype" if layer.weight_dtype else None,
                f"'{weight.name}' is stored as {encoding.storage}, which cannot be trained; {lora}"
                "freeze the layer with 'trainable = false', or give it 'weight_dtype = FP32'",
            )
