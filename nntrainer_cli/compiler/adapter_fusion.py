"""Makes one call of a `linear` layer that has a LoRA adapter on an FP16 or quantised weight."""

from collections.abc import Collection
from itertools import groupby

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.layers.dense import Projection
from nntrainer_cli.ops.adapted import AdaptedMatMul
from nntrainer_cli.ops.elementwise import Add, Affine
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer


def _joined(calls: list[Call], trainable: Collection[Buffer]) -> Call | None:
    """One call for a layer's calls, if they are x W + scale * (x A) B with W encoded and frozen. Else None."""
    base, kernels = calls[0], [type(call.kernel) for call in calls if not isinstance(call.kernel, Affine)]
    if kernels != [PackedMatMul, MatMul, MatMul, Add] or not base.is_float32:
        return None
    if any(x.buffer in trainable for x in base.reads):  # a bias that another layer shares and trains
        return None
    assert isinstance(base.kernel, PackedMatMul)
    scale = calls[2].kernel.scale if isinstance(calls[2].kernel, Affine) else 1.0
    (low, b, _), a = calls[-2].inputs, calls[1].inputs[1]
    outputs = calls[-1].outputs[0], low
    return Call(AdaptedMatMul(base.kernel, scale), (*base.inputs, a, b), outputs, base.layer, base.phase)


def fuse_adapters(schedule: Schedule, options: CompileOptions) -> None:
    adapted = {node.name: node.layer for node in options.graph.nodes if "loraA" in node.weights}
    trainable = options.parameters.trainable()
    for name, group in groupby(schedule.restart(), lambda call: call.layer):
        calls, layer = list(group), adapted.get(name)
        joined = _joined(calls, trainable) if isinstance(layer, Projection) and layer.transposed else None
        schedule.calls.extend([joined] if joined else calls)
