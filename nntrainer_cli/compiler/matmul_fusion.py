"""Joins a matmul with the element-wise calls that follow it, or with the update that uses it as a gradient."""

from dataclasses import replace

from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.ops.activation import Activation, ActivationGradient
from nntrainer_cli.ops.elementwise import Add
from nntrainer_cli.ops.fused import FusedMatMul, UpdateFromMatMul
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer
from nntrainer_cli.ops.update import AdamUpdate, SgdUpdate

#: A joined update multiplies rounded copies at float32 speed. That pays only for sums of up to so many terms, where
#: moving the weight takes longer than the matmul.
_DEEPEST_BF16 = 64


def _absorb(call: Call, reader: Call) -> Call | None:
    """One call for the matmul `call` and the only reader of its result, if `FusedMatMul` can express the two."""
    if isinstance(call.kernel, FusedMatMul):
        kernel, (a, b, bias, residual, gate) = call.kernel, call.inputs
    else:
        assert isinstance(call.kernel, MatMul)
        kernel, (a, b, bias), residual, gate = FusedMatMul(call.kernel), call.inputs, None, None
    y = call.outputs[0]
    if gate is not None or kernel.activation != "none" or not reader.is_float32:
        return None
    if isinstance(reader.kernel, Activation):
        kernel = replace(kernel, activation=reader.kernel.function)
    elif reader.kernel == ActivationGradient("relu") and reader.inputs[0].buffer is y.buffer:
        gate = reader.inputs[1].reshape(*y.shape)
    elif isinstance(reader.kernel, Add) and residual is None:
        residual = next(term for term in reader.inputs if term.buffer is not y.buffer).reshape(*y.shape)
    else:
        return None
    # The result may overwrite the residual while the other operands are still being read, so it must not be one.
    if residual is not None and any(
        t is not None and t.buffer is residual.buffer for t in (a, b, bias, gate)
    ):
        return None
    output = reader.outputs[0].reshape(*y.shape)
    return replace(call, kernel=kernel, inputs=(a, b, bias, residual, gate), outputs=(output,))


def fuse_into_matmuls(schedule: Schedule) -> None:
    """Join matmuls with their readers. The joined call runs where the matmul did, as its weight may change next."""
    sole_readers = schedule.get_sole_readers()
    pending: set[Buffer] = set(schedule.producers())  # not yet written, at the call in hand
    absorbed: set[Call] = set()
    for call in schedule.restart():
        if call in absorbed:
            continue
        while type(call.kernel) in (MatMul, FusedMatMul) and call.is_float32:
            result = call.outputs[0].buffer
            if not (reader := sole_readers.get(result)):
                break
            others = [tensor.buffer for tensor in reader.reads if tensor.buffer is not result]
            fused = None if any(b in pending or b.persistent for b in others) else _absorb(call, reader)
            if fused is None:
                break
            absorbed.add(reader)
            call = fused
        pending.difference_update(tensor.buffer for tensor in call.writes)
        schedule.calls.append(call)


def _join(matmul: Call, update: Call, schedule: Schedule, engine: Engine) -> Call | None:
    if not (type(matmul.kernel) is MatMul and isinstance(update.kernel, SgdUpdate | AdamUpdate)):
        return None
    a, b, bias = matmul.inputs
    _, factor, step, weight, *state = update.inputs
    # A factor for clipping or loss scaling needs all the gradients first. The update then runs at the end of the
    # step, and joining would keep a and b alive until then.
    if factor is not None or bias is not None or a.buffer.persistent or b.buffer.persistent:
        return None
    m, n, k = matmul.kernel.sizes(a, b)
    pays = engine.joins_update(m, n, k, has_state=any(state)) and (
        k <= _DEEPEST_BF16 or not matmul.kernel.bf16
    )
    if not schedule.trace.choose(pays):
        return None
    inputs = (a, b, step, weight, *state, None)[:6]
    joined = replace(update, kernel=UpdateFromMatMul(matmul.kernel, update.kernel), inputs=inputs)
    return joined if joined.is_float32 else None


def fuse_updates(schedule: Schedule, engine: Engine) -> None:
    """Join a weight's update with the matmul that is its gradient, so that the gradient is never stored.

    The joined call runs where the update did, after the last use of the old weight.
    """
    sole_readers = schedule.get_sole_readers()
    joined: dict[Call, Call] = {}
    for call in schedule.restart():
        reader = sole_readers.get(call.writes[0].buffer) if call.writes else None
        if reader and (both := _join(call, reader, schedule, engine)):
            joined[reader] = both
        else:
            schedule.calls.append(joined.get(call, call))
