"""Layers compute in float32. This says where that gives what ONNX gives in a tensor's own type."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from nntrainer_cli.interchange.ir.arithmetic import negation
from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.onnx.reading.node import Node, converts

#: The `relation` of the `compare` layer, by operator.
RELATIONS = {
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
}
#: Operators that only move or pick elements, and so mean the same in every type.
_PICKING = {
    *("Identity", "Shape", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Concat", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Pad", "Where"),
    *("Relu", "Clip", "Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "Not", "And", "Or"),
}
#: Whole numbers stay whole under these, and as exact as a whole input is: up to 2^24.
_COUNTING = ("Add", "Sub", "ReduceSum", "CumSum")


def numpy_type(element_type: int) -> np.dtype[Any]:
    """Only NumPy's own types of numbers and bfloat16."""
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    is_plain = (dtype.kind in "fiub" and dtype.isbuiltin != 2) or dtype.name == "bfloat16"
    require(is_plain, f"the type {TensorProto.DataType.Name(element_type).lower()}")
    return dtype


def cast_type(node: Node) -> np.dtype[Any]:
    """The type that Cast or CastLike gives."""
    require(node.opset >= 6, "its form before opset 6")
    node.accept("saturate", "round_mode")  # of 8-bit floats
    return node.array(1).dtype if node.operator == "CastLike" else numpy_type(node.get("to"))


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    """One that neither cuts nor wraps a number, or whose rounding a layer can do."""
    x, target = node.value(), cast_type(node)
    require(target != np.float64 or x.dtype == target, "to float64, while layers compute in float32")
    if target == np.bool_ and x.dtype != target:
        return negation(node.name, negation(f"{node.name}_not", x))
    if target == np.float16 and x.dtype == np.float32:
        return x.then(node.name, "cast", tensor_dtype="FP16")
    # The lookup that follows truncates, with its key `truncate`.
    is_whole = x.dtype.kind in "iub" or (node.gives_index and target in (np.int32, np.int64))
    # int64 to int32 wraps only numbers that are far beyond those that float32 holds exactly.
    keeps = (
        is_whole and target.kind in "iu" and (np.can_cast(x.dtype, target) or target in (np.int32, np.int64))
    )
    require(keeps or target in (x.dtype, np.float32), f"from {x.dtype} to {target}, which changes values")
    if x.dtype.kind == "f" and target.kind == "i" and x.layer.source.type != "input":
        node.truncated_layers.add(x.layer.source)
    return x


def _is_switch(operand: Operand | None) -> bool:
    """Whether it is known to hold nothing but -1, 0 and 1."""
    if isinstance(operand, Value):
        return (operand.unexpanded or operand).layer.source.type == "compare"
    return operand is not None and bool(np.isin(operand, (-1, 0, 1)).all())


def result_type(node: Node) -> np.dtype[Any]:
    """Of a node that reads the model's input."""
    if node.operator in ("Cast", "CastLike"):
        return cast_type(node)
    if node.operator in (*RELATIONS, "IsNaN"):
        return np.dtype(np.bool_)
    dtype = node.operand(1 if node.operator == "Where" else 0).dtype
    # An offset to an index is added exactly, or else the sum is past the end of any table, which is an error.
    is_offset = node.gives_index and node.operator in ("Add", "Sub")
    counts = dtype in (np.int32, np.int64) and (
        node.operator in _COUNTING or (node.operator == "Mul" and any(map(_is_switch, node.inputs)))
    )
    require(
        dtype in (np.float32, np.float64) or node.operator in _PICKING or is_offset or counts,
        f"arithmetic in {dtype}, while layers compute in float32",
    )
    return dtype
