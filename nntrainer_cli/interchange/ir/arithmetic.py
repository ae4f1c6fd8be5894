"""Element-wise operations on several operands, which broadcast."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from nntrainer_cli.interchange.ir import idioms, norms
from nntrainer_cli.interchange.ir.node import (
    MAX_MADE_ELEMENTS,
    IrNode,
    Operand,
    UnsupportedError,
    Value,
    grouped,
    layer_of,
    natural_dims,
    number_of,
    require,
)
from nntrainer_cli.ops.tensor import Shape

ZERO, ONE = np.zeros((), np.float32), np.ones((), np.float32)


def _layer(name: str, kind: str, operands: Sequence[Operand], keys: dict[str, object]) -> Value:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    shapes = [(1,) * (len(shape) - len(each.shape)) + each.shape for each in operands]
    # Where the sizes that are repeated allow it, stay in the shape of the larger operand's layer.
    # At worst, neighbouring axes along which the same operands are repeated become one.
    whole = [each.layer.dims for each in operands if isinstance(each, Value) and each.shape == shape]
    real = [axis for axis, size in enumerate(shape) if size > 1]
    runs = groupby(real, lambda axis: [own[axis] > 1 for own in shapes])
    joined = tuple(math.prod(shape[axis] for axis in run) for _, run in runs)
    for dims in (*whole, *map(natural_dims, (shape, tuple(shape[axis] for axis in real), joined))):
        parts = [part for own in shapes if (part := grouped(own, shape, dims))]
        if len(parts) == len(operands):
            inputs = tuple(layer_of(name, each, part) for each, part in zip(operands, parts, strict=True))
            return Value.of(IrNode(name, kind, inputs, dims, keys), shape)
    raise UnsupportedError(f"broadcasting over {len(shape)} axes")


def expand(name: str, x: Value, shape: Shape) -> Value:
    """x, repeated to fill `shape`. The result remembers x, as most of its readers can do the repeating themselves."""
    x = x.unexpanded or x
    x = x.view((1,) * (len(shape) - len(x.shape)) + x.shape)
    if x.shape == shape:
        return x
    repeated = [size if own == 1 else 1 for size, own in zip(shape, x.shape, strict=True)]
    require(math.prod(repeated) <= MAX_MADE_ELEMENTS, "so many repetitions")
    return replace(_layer(name, "multiply", (x, np.broadcast_to(ONE, repeated)), {}), unexpanded=x)


def broadcasting(name: str, kind: str, operands: Sequence[Operand], **keys: object) -> Value:
    """A layer that repeats its inputs along their axes of size 1."""
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    minimum = [each.unexpanded or each if isinstance(each, Value) else each for each in operands]
    return expand(name, _layer(name, kind, minimum, keys), shape)


def _idiom(kind: str, a: Operand, b: Operand) -> Value | None:
    if not isinstance(a, Value):
        return None
    if isinstance(b, Value):
        return (idioms.gated(a, b) or idioms.gated(b, a)) if kind == "multiply" else None
    number = float(b.item()) if b.size == 1 and b.ndim <= len(a.shape) else math.nan
    if kind == "addition":
        return idioms.biased(a, b) or norms.affine(a, "beta", b) or idioms.normal_cdf(a, number)
    if kind == "subtract" or number == 0:
        return None
    if kind == "divide":
        return idioms.rescaled(a, 1 / number)
    return idioms.rescaled(a, number) or norms.affine(a, "gamma", b)


def combine(name: str, kind: str, a: Operand, b: Operand) -> Value:
    """`kind` is addition, subtract, multiply or divide. At least one operand is no constant."""
    if kind in ("addition", "multiply") and not isinstance(a, Value):
        a, b = b, a
    if known := _idiom(kind, a, b):
        return known
    y = broadcasting(name, kind, (a, b))
    norm = norms.normalized(y.layer) if kind in ("multiply", "divide") else None
    return Value.of(norm, y.shape) if norm else y


def compare(name: str, relation: str, a: Operand, b: Operand) -> Value:
    return broadcasting(name, "compare", (a, b), relation=relation)


def negation(name: str, x: Value) -> Value:
    """1 where x is 0, else 0."""
    return compare(name, "equal", x, ZERO)


def _negated(layer: IrNode) -> IrNode | None:
    """What the layer is the `negation` of."""
    is_negation = layer.keys.get("relation") == "equal" and number_of(layer.inputs[1]) == 0
    return layer.inputs[0] if is_negation else None


def where(name: str, condition: Operand, a: Operand, b: Operand) -> Value:
    """a where the condition is not 0, else b."""
    values = [each for each in (condition, a, b) if isinstance(each, Value)]
    if len(values) == 3 and (curve := idioms.softplus(*values)):
        return curve
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    while isinstance(condition, Value):
        condition = condition.unexpanded or condition
        if not (inner := _negated(condition.layer.source)):
            break
        condition, a, b = Value.of(inner, condition.shape), b, a
    return expand(name, broadcasting(name, "where", (condition, _minimum(a), _minimum(b))), shape)


def _minimum(operand: Operand) -> Operand:
    """A constant that has one value throughout, as that value."""
    if isinstance(operand, np.ndarray) and operand.size and (operand == operand.flat[0]).all():
        return np.asarray(operand.flat[0])
    return operand
