"""Comparisons, and the operators that select by a condition or by indices."""

import math
from dataclasses import replace

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.arithmetic import compare, negation, where
from nntrainer_cli.interchange.ir.node import IrNode, Value, require
from nntrainer_cli.interchange.ir.shapes import take
from nntrainer_cli.interchange.tflite.file import Graph, Operator, Tensor
from nntrainer_cli.interchange.tflite.node import Node, converts, held, plain

_RELATIONS = {
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), "equal"),
    **{kind: kind.lower() for kind in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")},
}


def is_condition(tensor: Tensor, operator: Operator) -> bool:
    """Whether `tensor` is the booleans that `operator` gives or selects by. Layers hold them as 0 and 1."""
    return tensor.type == "bool" and (operator.kind in _RELATIONS or operator.kind == "SELECT_V2")


def skip_index_casts(graph: Graph) -> Graph:
    """Make each GATHER read the float32 tensor that its indices are cast from, since layers have no integers."""
    sources = {
        y: x
        for operator in graph.operators
        for x, y in zip(operator.inputs, operator.outputs, strict=False)
        if operator.kind == "CAST" and x and (x.type, y.type) == ("float32", "int32")
    }
    operators = [
        replace(each, inputs=[x and sources.get(x, x) for x in each.inputs])
        if each.kind == "GATHER"
        else each
        for each in graph.operators
    ]
    return replace(graph, operators=operators)


@converts(*_RELATIONS)
def _convert_comparison(node: Node) -> Value:
    y = compare(node.name, _RELATIONS[node.kind], *node.operands())
    return negation(f"{node.name}_not", y) if node.kind == "NOT_EQUAL" else y


@converts("SELECT_V2")
def _convert_selection(node: Node) -> Value:
    return where(node.name, *node.operands())


@converts("GATHER")
def _convert_gather(node: Node) -> Value:
    """Indices that are computed are floats here, so they are truncated as their CAST does."""
    options, data = node.options("GatherOptions"), node.inputs[0]
    require(data is not None and not options.BatchDims(), "batch_dims")
    assert data is not None
    x = plain(data) if isinstance(data, Value) else np.asarray(data)
    axis = range(len(x.shape))[options.Axis()]
    if not isinstance(node.inputs[1], Value):
        assert isinstance(x, Value)  # The walk rejects an operator on constants alone.
        positions = node.stored(1).codes()
        if positions.dtype.kind != "i" or positions.min() < 0 or positions.max() >= x.shape[axis]:
            raise ValueError(f"an index is beyond {x.shape[axis]}")
        node.stays_within = True
        return held(node.name, take(node.name, x, axis, positions))
    indices = plain(node.value(1))
    count, keys = math.prod(indices.shape), dict[str, object](truncate="true")
    if isinstance(x, Value):
        dims = x.around(axis, axis)
        inputs = x.layer_as(dims), indices.layer_as(Dims(1, count, 1))
        layer = IrNode(node.name, "gather", inputs, dims._replace(height=count), keys | {"axis": 2})
    else:
        require(x.ndim == 2 and axis == 0, "a look-up other than of the rows of a matrix")
        keys |= {"in_dim": len(x), "out_dim": x.shape[1]}
        source, dims = indices.layer_as(Dims(1, 1, count)), Dims(1, count, x.shape[1])
        layer = IrNode(node.name, "embedding", (source,), dims, keys, {"Embedding": x})
    return held(node.name, Value.of(layer, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])))
