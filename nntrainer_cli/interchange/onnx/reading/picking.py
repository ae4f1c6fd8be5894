"""Operators that pick by index."""

import math

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, Operand, Value, layer_of, natural_dims, require
from nntrainer_cli.interchange.ir.sections import in_order
from nntrainer_cli.interchange.ir.shapes import resized, take
from nntrainer_cli.interchange.onnx.reading.batch import picks_of_sample
from nntrainer_cli.interchange.onnx.reading.folding import require_makeable
from nntrainer_cli.interchange.onnx.reading.node import Node, converts
from nntrainer_cli.ops.tensor import Array, Shape


def _from_start(indices: Array, sizes: int | Shape) -> Array:
    limits = np.asarray(sizes)
    if indices.dtype.kind != "i" or ((indices < -limits) | (indices >= limits)).any():
        raise ValueError(f"an index is beyond {sizes}")
    return np.asarray(indices % limits, np.int64)


def _picked(node: Node, positions: Array) -> Value:
    """The elements at these positions in the whole first input. So masks are picked, each sample's for itself."""
    x = node.value()
    if node.batch_axes:
        positions, batch_axis = picks_of_sample(positions, x.shape, node.batch_axes[0], node.batch)
        node.output_batch_axes = [batch_axis]
    return take(node.name, x.view((math.prod(x.shape),)), 0, positions)


def _get_truncate_key(node: Node, indices: IrNode) -> dict[str, object]:
    """Return the key that makes a lookup truncate, if the graph casts computed floats to its indices."""
    is_cast = node.truncated_layers and not node.truncated_layers.isdisjoint(in_order([indices]))
    return {"truncate": "true"} if is_cast else {}


def _embedding(node: Node) -> Value:
    table, indices = node.array(0), node.value(1)
    require(table.ndim == 2 and node.get("axis") in (0, -2), "a look-up other than of the rows of a matrix")
    count = math.prod(indices.shape)
    keys: dict[str, object] = {"in_dim": len(table), "out_dim": table.shape[1]}
    source, dims = indices.layer_as(Dims(1, 1, count)), Dims(1, count, table.shape[1])
    layer = IrNode(
        node.name, "embedding", (source,), dims, keys | _get_truncate_key(node, source), {"Embedding": table}
    )
    return Value.of(layer, (*indices.shape, table.shape[1]))


@converts("Gather")
def _gather(node: Node) -> Value:
    if isinstance(node.inputs[1], Value):
        return _embedding(node)
    x, shape, batch_axis = node.value(), node.full_shape(), node.batch_axes.get(0)
    axis = range(len(shape))[node.get("axis")]
    indices = _from_start(node.array(1), shape[axis])
    if batch_axis and batch_axis.axis == axis:
        require_makeable(shape)
        require_makeable(resized(shape, axis, indices.size))
        return _picked(node, np.arange(math.prod(shape)).reshape(shape).take(indices, axis))
    if batch_axis and batch_axis.axis > axis:
        node.output_batch_axes = [batch_axis.shifted(indices.ndim - 1)]
    return take(node.name, x, axis, indices)


@converts("GatherND")
def _gather_points(node: Node) -> Value:
    shape, points = node.full_shape(), node.array(1)
    require(points.shape[-1] == len(shape), "anything but single elements")
    batch_axes = np.moveaxis(_from_start(points, shape), -1, 0)
    return _picked(node, np.asarray(np.ravel_multi_index(tuple(batch_axes), shape)))


@converts("GatherElements")
def _gather_elements(node: Node) -> Operand:
    data, axis = node.operand(), node.axis(node.axis(node.get("axis")), 1)
    if isinstance(data, np.ndarray) and (data == data.flat[0]).all():  # as RoBERTa picks its token types
        require_makeable(node.full_shape(1))
        return np.full(node.full_shape(1), data.flat[0])
    x, indices = node.operands()
    require(
        resized(x.shape, axis, 0) == resized(indices.shape, axis, 0), "indices for only a part of the data"
    )
    dims, number = natural_dims(x.shape), axis + 4 - len(x.shape)
    if number < 2:
        dims, number = Dims(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])), 2
    result = Dims(*resized(dims, number - 1, indices.shape[axis]))
    if isinstance(indices, np.ndarray):
        indices = _from_start(indices, x.shape[axis])
    inputs = layer_of(node.name, x, dims), layer_of(node.name, indices, result)
    keys = {"axis": number, **_get_truncate_key(node, inputs[1])}
    return Value.of(IrNode(node.name, "gather", inputs, result, keys), indices.shape)
