"""Derives from a layer's trace whether it treats each token on its own, so that it can run on packed tokens.

A buffer is per-token if it is one equal block for each token, in order, and each block depends on that token alone.
A layer's inputs are per-token. A call keeps that property if the tokens lie within its kernel's batch axes.
"""

import math
from collections.abc import Sequence

from nntrainer_cli.errors import InputError, InternalError
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import INDEX, Buffer, Spec, Tensor

#: More than one, because a trace omits a sum or a broadcast over an axis of size 1.
_SAMPLE_COUNT = 2


def _is_per_token(call: Call, per_token: set[Buffer], token_count: int) -> bool:
    """Whether the outputs of `call` are per-token, given the `per_token` buffers."""
    if call.mutated or not call.writes:
        return False
    batch_axes, shape = call.kernel.count_batch_axes(*call.inputs), call.writes[0].shape
    axis_counts = (count for count in range(len(shape) + 1) if math.prod(shape[:count]) % token_count == 0)
    if (token_axes := next(axis_counts, None)) is None:
        return False
    for index, x in enumerate(call.inputs):
        if x and x.buffer in per_token:
            if batch_axes.get(index, 0) < token_axes or x.shape[:token_axes] != shape[:token_axes]:
                return False
        elif x and index in batch_axes:
            broadcast_shape = (1,) * (len(shape) - len(x.shape)) + x.shape
            if math.prod(broadcast_shape[:token_axes]) > 1:  # it differs between positions
                return False
    return all(y.shape[:token_axes] == shape[:token_axes] for y in call.writes)


def _check_calls(calls: Sequence[Call], per_token: set[Buffer], token_count: int) -> None:
    """Add the outputs of `calls` to `per_token`. Raises InputError at a call that does not keep tokens apart."""
    for call in calls:
        if not any(x.buffer in per_token for x in call.reads):
            continue
        if _is_per_token(call, per_token, token_count):
            per_token.update(y.buffer for y in call.writes)
            continue
        kernel = call.kernel
        if kernel.count_batch_axes(*call.inputs) or type(kernel).__module__.startswith("nntrainer_cli."):
            raise InputError(f"its kernel {kernel.name} depends on a token's position or on other tokens")
        raise InputError(
            f"its kernel {kernel.name} may mix tokens (if it does not, declare 'row_wise = True' in that class)"
        )


def _get_numeric_settings(calls: Sequence[Call]) -> list[list[float]]:
    settings = (getattr(call.kernel, "__dict__", {}).values() for call in calls)
    return [[value for value in values if isinstance(value, int | float)] for values in settings]


def _trace_tokens(node: LayerNode, reads_ids: Sequence[bool], length: int, training: bool) -> list[Call]:
    """Trace and check `node` on `length` tokens for each sample. `reads_ids` marks its inputs of token ids."""
    specs = (
        Spec((_SAMPLE_COUNT, 1, 1, length), INDEX)
        if is_ids
        else Spec((_SAMPLE_COUNT, 1, length, dims.width), "float32")
        for is_ids, dims in zip(reads_ids, node.input_dims, strict=True)
    )
    inputs = [Tensor.new(node.name, "activation", spec) for spec in specs]
    try:
        trace, outputs = node.trace_alone(inputs, _SAMPLE_COUNT, training)
    except InternalError:
        raise InputError("it needs a fixed number of tokens") from None
    per_token = {x.buffer for x in inputs}
    _check_calls(trace.calls, per_token, _SAMPLE_COUNT * length)
    for y, dims in zip(outputs, node.output_dims, strict=True):
        expected = (1, 1, length) if y.dtype == INDEX else (1, length, dims.width)
        if y.buffer not in per_token or y.shape[1:] != expected:
            raise InputError("its output does not have one row for each token")
    return trace.calls


def check_token_independence(node: LayerNode, reads_ids: Sequence[bool], max_length: int) -> None:
    """Raises InputError with the reason, unless `node` computes the same for a token in any row of any stream."""
    for training in (False, True):
        full, shorter = (
            _get_numeric_settings(_trace_tokens(node, reads_ids, length, training))
            for length in (max_length, (max_length + 1) // 2)
        )
        if full != shorter:
            raise InputError("its result depends on the number of tokens")
