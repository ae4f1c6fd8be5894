"""Reverse-mode differentiation of a schedule's forward calls."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from nntrainer_cli.ops.elementwise import Add
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor


def add_gradients(
    schedule: Schedule,
    seeds: Mapping[Buffer, Tensor],
    targets: Collection[Buffer],
    ready: Callable[[Buffer, Tensor], None],
) -> None:
    """Append the calls that carry `seeds`, the gradients of some values, back to the `targets`.

    `ready(target, gradient)` is called once a gradient is complete and no later call will read the target, so it may
    trace the target's update. A buffer with several readers, such as a shared weight, gets the sum of their
    gradients.
    """
    forward = list(schedule.calls)
    active, first_read = _dependents(forward, targets)
    gradients = dict(seeds)
    for call in reversed(forward):
        incoming = [y and gradients.get(y.buffer) for y in call.outputs]
        if any(incoming) and any(y.buffer in active for y in call.writes):
            start = len(schedule.calls)
            with schedule.trace.at(call.layer, "derivative"):
                shaped = [dy and dy.reshape(*y.shape) for dy, y in zip(incoming, call.outputs, strict=True)]
                outgoing = call.kernel.gradient(call, *shaped)
                for x, dx in zip(call.inputs, outgoing, strict=False):
                    if x is not None and dx is not None and x.buffer in active:
                        earlier = gradients.get(x.buffer)
                        gradients[x.buffer] = Add()(earlier.reshape(*dx.shape), dx) if earlier else dx
            of_weights = [
                dx for x, dx in zip(call.inputs, outgoing, strict=False) if x and dx and x.buffer.persistent
            ]
            _mark_weight_gradients(schedule.calls[start:], {dx.buffer for dx in of_weights})
        for target in first_read[call]:
            if target in gradients:
                ready(target, gradients[target])
    unread = set(targets).difference(*first_read.values())
    for target in targets:
        if target in unread and target in gradients:
            ready(target, gradients[target])


def _dependents(
    calls: list[Call], targets: Collection[Buffer]
) -> tuple[set[Buffer], defaultdict[Call, list[Buffer]]]:
    """The buffers whose values depend on a target, and for each call the targets that it is first to read."""
    active, unread = set(targets), set(targets)
    first_read = defaultdict(list)
    for call in calls:
        for x in call.reads:
            if x.buffer in unread:
                unread.remove(x.buffer)
                first_read[call].append(x.buffer)
        if call.kernel.differentiable and any(x.buffer in active for x in call.reads):
            active.update(y.buffer for y in call.writes if y.dtype.kind == "f")
    return active, first_read


def _mark_weight_gradients(calls: list[Call], buffers: set[Buffer]) -> None:
    """Label these buffers and their calls as gradients of weights. Those of activations are called derivatives."""
    for call in calls:
        made = [y.buffer for y in call.writes if y.buffer in buffers]
        for buffer in made:
            buffer.kind = "gradient"
        if made and call.writes[0].buffer in buffers:
            call.phase = "gradient"
