"""Element-wise operators of several operands, which broadcast."""

import math

import numpy as np

from nntrainer_cli.interchange.ir.activations import extreme
from nntrainer_cli.interchange.ir.arithmetic import ONE, ZERO, combine, compare, expand, negation, where
from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.onnx.reading.batch import DIFFERS
from nntrainer_cli.interchange.onnx.reading.element_types import RELATIONS
from nntrainer_cli.interchange.onnx.reading.folding import require_makeable
from nntrainer_cli.interchange.onnx.reading.node import Node, converts

_LAYER_TYPES = {"Add": "addition", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}


def _pair(node: Node) -> list[Operand]:
    """Before opset 7, `axis` could say with which axis of the first operand the second one starts."""
    a, b, axis = node.operand(0), node.operand(1), node.get("axis")
    if node.get("broadcast") and axis is not None and math.prod(b.shape) > 1:
        behind = len(a.shape) - range(len(a.shape))[axis] - len(b.shape)
        if behind < 0:
            raise ValueError(f"{len(b.shape)} axes do not fit from axis {axis} on")
        shape = b.shape + (1,) * behind
        b = b.view(shape) if isinstance(b, Value) else b.reshape(shape)
    return node.aligned({0: a, 1: b})


@converts(*_LAYER_TYPES)
def _arithmetic(node: Node) -> Value:
    return combine(node.name, _LAYER_TYPES[node.operator], *_pair(node))


@converts("Sum", "Max", "Min")
def _of_many(node: Node) -> Operand:
    total, *terms = node.operands()
    for term in terms:
        if isinstance(total, np.ndarray) and isinstance(term, np.ndarray):
            require_makeable(np.broadcast_shapes(total.shape, term.shape))
            function = {"Sum": np.add, "Max": np.maximum, "Min": np.minimum}[node.operator]
            total = np.asarray(function(total, term))
        elif node.operator == "Sum":
            total = combine(node.name, "addition", total, term)
        else:
            total = extreme(node.name, node.operator == "Max", total, term)
    return total


@converts(*RELATIONS)
def _compare(node: Node) -> Value:
    return compare(node.name, RELATIONS[node.operator], *_pair(node))


@converts("Not")
def _not(node: Node) -> Value:
    return negation(node.name, node.value())


@converts("IsNaN")
def _is_nan(node: Node) -> Value:
    return negation(node.name, compare(f"{node.name}_not", "equal", node.value(), node.value()))


@converts("And", "Or")
def _logic(node: Node) -> Value:
    a, b = sorted(_pair(node), key=lambda each: isinstance(each, np.ndarray))
    is_and = node.operator == "And"
    if isinstance(a, Value) and isinstance(b, np.ndarray) and (b == is_and).all():
        return expand(node.name, a, np.broadcast_shapes(a.shape, b.shape))
    return where(node.name, a, *((b, ZERO) if is_and else (ONE, b)))


@converts("Where")
def _where(node: Node) -> Value:
    return where(node.name, *node.operands())


@converts("Expand")
def _expand(node: Node) -> Value:
    x, old = node.value(), node.full_shape()
    shape = np.broadcast_shapes(old, tuple(node.integers(1)))
    if node.batch_axes:
        batch_axis = node.batch_axes[0].shifted(len(shape) - len(old))
        require(shape[batch_axis.axis] == old[node.batch_axes[0].axis], DIFFERS)
        node.output_batch_axes, shape = [batch_axis], batch_axis.of_sample(shape, node.batch)
    return expand(node.name, x, shape)
