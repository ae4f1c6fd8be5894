"""The values of an input that reach an embedding or a gather through slices, so that they can be checked early."""

import numpy as np

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.embedding import ToIndices
from nntrainer_cli.ops.kernel import STEP, Call, Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.shape import Slice, Split
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


def index_parts(graph: NetworkGraph) -> dict[str, list[tuple[Array, ToIndices]]]:
    """By input: the flat positions in a sample, with each use. They are found by slicing the positions' numbers."""
    trace = Trace(Tensor.new("step", "state", STEP))
    graph.trace(
        trace, 1, False, np.float32, lambda w: Tensor.new(w.name, "weight", Spec(w.shape, np.float32))
    )
    producers = Schedule(trace, training=False).producers()
    parts: dict[str, list[tuple[Array, ToIndices]]] = {}
    for call in trace.calls:
        if not isinstance(call.kernel, ToIndices):
            continue
        x, moves = call.reads[0], list[tuple[Call, int]]()
        while (move := producers.get(x.buffer)) and isinstance(move.kernel, Slice | Split | Permute):
            x, moves = move.reads[0], [(move, [y.buffer for y in move.writes].index(x.buffer)), *moves]
        if x.buffer.kind == "input":
            positions: Array = np.arange(x.size, dtype=np.int32)
            for move, number in moves:
                outputs = [np.empty(y.shape, np.int32) for y in move.writes]
                move.kernel.run(positions.reshape(move.reads[0].shape), *outputs)
                positions = outputs[number]
            parts.setdefault(x.buffer.layer, []).append((positions.reshape(-1), call.kernel))
    return parts
