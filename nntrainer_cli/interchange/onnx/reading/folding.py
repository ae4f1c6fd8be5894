"""Operators on constants, which exporters use to work out shapes, paddings and masks.

`onnx.reference` runs them at once, after ONNX's shape inference has told how large the result will be.
"""

import math

import numpy as np
from onnx import NodeProto, defs, helper, numpy_helper, shape_inference

from nntrainer_cli.interchange.ir.node import MAX_MADE_ELEMENTS, require
from nntrainer_cli.interchange.onnx.reading.element_types import RELATIONS, cast_type
from nntrainer_cli.interchange.onnx.reading.node import Node, folds
from nntrainer_cli.ops.tensor import Array, Shape

#: Shape inference is shown the values of inputs up to this size, as those may be shapes or axes.
_FEW = 64
_MAX_PRODUCT_STEPS = 1 << 28


def _inferred_shape(node: Node, proto: NodeProto, inputs: dict[str, Array]) -> Shape:
    if node.operator in RELATIONS:  # some opsets give these no inference of their own
        return np.broadcast_shapes(*(x.shape for x in inputs.values()))
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    }
    values = {name: numpy_helper.from_array(x) for name, x in inputs.items() if x.size <= _FEW}
    schema, opsets = defs.get_schema(node.operator, node.opset), [helper.make_opsetid("", node.opset)]
    inferred = shape_inference.infer_node_outputs(schema, proto, types, values, opset_imports=opsets)
    result = inferred.get(proto.output[0])
    unknown = "a constant whose size ONNX cannot tell beforehand"
    require(result is not None and result.tensor_type.HasField("shape"), unknown)
    assert result is not None
    require(all(dim.HasField("dim_value") for dim in result.tensor_type.shape.dim), unknown)
    return tuple(dim.dim_value for dim in result.tensor_type.shape.dim)


def require_makeable(shape: Shape, limit: int = MAX_MADE_ELEMENTS) -> None:
    require(math.prod(shape) <= limit, f"it makes a constant of over {limit} values, of shape {list(shape)}")


@folds("Constant")
def _constant(node: Node) -> Array:
    ((kind, value),) = node.attributes.items()
    require(kind in ("value", "value_float", "value_floats", "value_int", "value_ints"), kind)
    node.accept(kind)
    return np.asarray(value, None if kind == "value" else np.float32 if "float" in kind else np.int64)


@folds("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Gather", "Slice", "Transpose", "Trilu")
@folds("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Floor", "Ceil", "Not", "Where", *RELATIONS)
@folds("And", "Or", "Max", "Min", "Mod", "Reciprocal", "Sin", "Cos", "Abs", "Log")
@folds("Range", "Tile", "CumSum", "ReduceProd", "MatMul")
def _evaluate(node: Node) -> Array:
    from onnx.reference import ReferenceEvaluator  # most graphs need none of its many modules

    proto = node.proto
    inputs = {name: node.array(position) for position, name in enumerate(proto.input) if name}
    if node.operator.startswith("Cast"):
        cast_type(node)  # rejects strings and 8-bit floats
    # The reference takes every attribute but the `axis` of the broadcasting before opset 7.
    node.accept(*(name for name in node.attributes if name != "axis" or not node.get("broadcast")))
    shape = _inferred_shape(node, proto, inputs)
    limit = max([MAX_MADE_ELEMENTS, *(x.size for x in inputs.values())])
    require_makeable(shape, limit)
    if node.operator == "MatMul":
        require(math.prod(shape) * node.array(0).shape[-1] <= _MAX_PRODUCT_STEPS, "of constants so large")
    graph = helper.make_graph([proto], "fold", [], [helper.make_empty_tensor_value_info(proto.output[0])])
    # An integer has no infinity to stand for a division by zero.
    with np.errstate(divide="raise" if all(x.dtype.kind in "iu" for x in inputs.values()) else "ignore"):
        try:
            (result,) = ReferenceEvaluator(graph, {proto.domain: node.opset}).run(None, inputs)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
    require(np.shape(result) == shape, "a constant on whose shape ONNX's own tools disagree")
    return np.asarray(result)


@folds("GatherElements")
def _elements(node: Node) -> Array:
    """onnx.reference takes only axes of a few positions."""
    x, indices = node.array(0), node.array(1)
    grid: list[Array] = [*np.indices(indices.shape, sparse=True)]
    grid[node.get("axis")] = indices
    if x.ndim != indices.ndim:
        raise ValueError(f"indices of {indices.ndim} axes for data of {x.ndim}")
    return np.asarray(x[tuple(grid)])
