"""Training each member of an ensemble on its own loss.

In training, a `member_mean` moves its members to the batch axis. The layers after it treat them as samples, up to
the losses, whose labels are repeated and whose outputs are averaged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nntrainer_cli.graph.context import RunContext
from nntrainer_cli.ops.arithmetic import Broadcast, mean_to
from nntrainer_cli.ops.kernel import Trace
from nntrainer_cli.ops.tensor import Shape, Tensor

if TYPE_CHECKING:
    from nntrainer_cli.graph.node import LayerNode


def _convert_members(x: Tensor, sample_count: int, member_count: int) -> Tensor:
    """Return `x` with `member_count` entries for each sample, by repeating it or by averaging its members."""
    grouped = x.reshape(sample_count, x.shape[0] // sample_count, 1, x.size // x.shape[0])
    if grouped.shape[1] == member_count:
        return x
    shape = sample_count, member_count, 1, grouped.shape[3]
    converted = Broadcast(shape)(grouped) if member_count > 1 else mean_to(grouped, shape)
    return converted.reshape(sample_count * member_count, *x.shape[1:])


def trace_members(
    node: LayerNode, trace: Trace, context: RunContext, inputs: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """As `node.trace_forward`, where some of `inputs` have several members for each sample.

    A layer that joins ensembles of different sizes reads their means.
    """
    sample_count = context.batch_size
    counts = {x.shape[0] // sample_count for x in inputs} - {1}
    member_count = counts.pop() if len(counts) == 1 else 1

    def repeat_label(shape: Shape) -> Tensor:
        return _convert_members(context.label((sample_count, *shape[1:])), sample_count, member_count)

    member_context = replace(
        context,
        batch_size=sample_count * member_count,
        text_count=context.text_count * member_count,
        losses=[],
        _label_for=repeat_label,
    )
    with trace.at(node.name, "forward"):
        inputs = [_convert_members(x, sample_count, member_count) for x in inputs]
    outputs = node.trace_forward(trace, member_context, inputs)
    context.losses += [(total, divisor * member_count) for total, divisor in member_context.losses]
    if not node.layer.takes_label:
        return outputs
    with trace.at(node.name, "forward"):
        return tuple(_convert_members(y, sample_count, 1) for y in outputs)
