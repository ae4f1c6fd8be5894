"""The tensors of a TFLite graph, each with the operator that computes it, and the operators that work on any shape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np
from tflite import ActivationFunctionType

from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.tensor import Array, Shape

FLOAT32, INT8, INT32, BOOL = map(np.dtype, ("float32", "int8", "int32", "bool"))
LOWEST_FLOAT = float(np.finfo(np.float32).min)
#: The option of an operator that clamps its result, and the range of each of its values.
FUSED_ACTIVATION = "FusedActivationFunction"
FUSED_RANGES = {
    ActivationFunctionType.RELU: (0.0, math.inf),
    ActivationFunctionType.RELU6: (0.0, 6.0),
    ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
}
_FUSING_KINDS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"),
    *("ADD", "SUB", "MUL", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
}
#: TFLite Micro's limit.
_MAX_CONCATENATED_COUNT = 10

type Operand = Node | Array | float


@dataclass(eq=False)
class Node:
    """A graph input, a constant, or the only output of an operator. Arithmetic on nodes broadcasts."""

    shape: Shape
    dtype: np.dtype[Any] = FLOAT32
    #: The name of the builtin operator, or "".
    kind: str = ""
    inputs: tuple[Node, ...] = ()
    #: The operator's options, by their names in the package `tflite`.
    options: Mapping[str, Any] = field(default_factory=dict)
    data: Array | None = None
    #: The scale and the zero point of codes.
    quantization: tuple[float, int] | None = None
    #: Instead of that: a scale for each index of `scale_axis`, or one for all, with the zero point 0.
    scales: Array | None = None
    scale_axis: int = 0
    layer: str = ""
    #: On the last node of a layer that takes several operators: the text by which the importer recognises that layer.
    description: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def can_fuse_activation(self) -> bool:
        return self.kind in _FUSING_KINDS and not (self.description or FUSED_ACTIVATION in self.options)

    def apply(self, kind: str, *others: Operand, shape: Sequence[int] | None = None, **options: Any) -> Node:
        """Return the operator `kind` on this node and `others`. It keeps the type, and by default the shape."""
        shape = self.shape if shape is None else tuple(shape)
        inputs = self, *map(as_node, others)
        return Node(shape, self.dtype, kind, inputs, options, quantization=self.quantization)

    def __add__(self, other: Operand) -> Node:
        return combine("ADD", self, other)

    def __sub__(self, other: Operand) -> Node:
        return combine("SUB", self, other)

    def __mul__(self, other: Operand) -> Node:
        return combine("MUL", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return combine("DIV", self, other)


def create_constant(values: Any, dtype: np.dtype[Any] = FLOAT32, **fields: Any) -> Node:
    data = np.asarray(values, dtype)
    return Node(data.shape, dtype, data=data, **fields)


def create_integers(values: Any) -> Node:
    return create_constant(values, INT32)


def as_node(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else create_constant(operand)


def sort_nodes(outputs: Iterable[Node], skip_named: bool = False) -> list[Node]:
    """Return `outputs` and all that they depend on, each after its inputs; with `skip_named`, up to nodes with a layer.

    The order is depth first, so few tensors are alive at once.
    """
    ordered, visited = [], set()
    stack = [(node, False) for node in reversed([*outputs])]
    while stack:
        node, has_inputs = stack.pop()
        if has_inputs:
            ordered.append(node)
        elif node not in visited and not (skip_named and node.layer):
            visited.add(node)
            stack += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return ordered


def combine(kind: str, a: Operand, b: Operand) -> Node:
    """Return an element-wise operator on two operands, which broadcast as in NumPy."""
    a, b = as_node(a), as_node(b)
    return a.apply(kind, b, shape=np.broadcast_shapes(a.shape, b.shape))


def compare(kind: str, a: Operand, b: Operand) -> Node:
    return replace(combine(kind, a, b), dtype=BOOL)


def select(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    inputs = condition, as_node(if_true), as_node(if_false)
    return Node(np.broadcast_shapes(*(each.shape for each in inputs)), FLOAT32, "SELECT_V2", inputs)


def cast(x: Node, dtype: np.dtype[Any] = FLOAT32) -> Node:
    return Node(x.shape, dtype, "CAST", (x,))


def clip(x: Node, low: float, high: float, may_fuse: bool = True) -> Node:
    """Clamp float32 values. With `may_fuse`, which suits a node without other readers, its operator may do it."""
    fused = next((option for option, limits in FUSED_RANGES.items() if limits == (low, high)), None)
    if fused and may_fuse and x.can_fuse_activation:
        return replace(x, options={**x.options, FUSED_ACTIVATION: fused})
    if low == 0 and high in (6, math.inf):
        return x.apply("RELU6" if high == 6 else "RELU")
    x = x.apply("MAXIMUM", low) if low > -math.inf else x
    return x.apply("MINIMUM", high) if high < math.inf else x


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One size may be -1."""
    shape = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
    if x.kind == "RESHAPE" and not x.description and shape != x.shape:
        x = x.inputs[0]
    if shape == x.shape:
        return x
    if x.data is not None:
        return replace(x, shape=shape, data=x.data.reshape(shape))
    return x.apply("RESHAPE", create_integers(shape), shape=shape)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in axes)
    if Permute(tuple(axes)).is_reshape(x.shape):
        return reshape(x, shape)
    if x.data is not None:
        return replace(x, shape=shape, data=x.data.transpose(axes))
    return x.apply("TRANSPOSE", create_integers(axes), shape=shape)


def replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if index == axis % len(shape) else old for index, old in enumerate(shape))


def crop(x: Node, starts: Sequence[int], shape: Sequence[int]) -> Node:
    """Return the block of `shape` that begins at `starts`."""
    if tuple(shape) == x.shape:
        return x
    return x.apply("SLICE", create_integers(starts), create_integers(shape), shape=shape)


def cut(x: Node, axis: int, start: int, stop: int) -> Node:
    """Return the indices from `start` up to but not including `stop` of one axis."""
    return crop(x, replace_size((0,) * len(x.shape), axis, start), replace_size(x.shape, axis, stop - start))


def split(x: Node, axis: int, count: int) -> list[Node]:
    size = x.shape[axis] // count
    return [cut(x, axis, index * size, (index + 1) * size) for index in range(count)]


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """Constant parts get the quantization of the others."""
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MAX_CONCATENATED_COUNT:
        groups = batched(parts, _MAX_CONCATENATED_COUNT, strict=False)
        return concatenate([concatenate(group, axis) for group in groups], axis)
    quantization = next((part.quantization for part in parts if part.quantization), None)
    first, *others = (
        part if part.data is None else replace(part, quantization=quantization) for part in parts
    )
    shape = replace_size(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.apply("CONCATENATION", *others, shape=shape, Axis=axis % len(shape))


def pad(x: Node, widths: Sequence[Sequence[int]], fill: float | None = None) -> Node:
    """`widths` has the counts before and after, for each axis. `fill` is a code if `x` has codes; None stands for 0."""
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    if shape == x.shape:
        return x
    if fill is None:
        return x.apply("PAD", create_integers(widths), shape=shape)
    value = create_constant([fill], x.dtype, quantization=x.quantization)
    return x.apply("PADV2", create_integers(widths), value, shape=shape)


def gather(x: Node, axis: int, indices: Node | Array | Sequence[int]) -> Node:
    """As `numpy.take`. A node of `indices` is int32."""
    if not isinstance(indices, Node):
        if np.array_equal(indices, np.arange(x.shape[axis])):
            return x
        indices = create_integers(indices)
    return x.apply(
        "GATHER", indices, shape=(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), Axis=axis
    )


def reduce(kind: str, x: Node, *axes: int) -> Node:
    """The `axes` keep the size 1."""
    axes = tuple(axis % len(x.shape) for axis in axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x.apply(kind, create_integers(axes), shape=shape, KeepDims=True)


def multiply_matrices(a: Node, b: Node, transpose_a: bool = False, transpose_b: bool = False) -> Node:
    """The last two axes are the matrices, and the others broadcast."""
    sizes = a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *sizes
    return a.apply("BATCH_MATMUL", b, shape=shape, AdjX=transpose_a, AdjY=transpose_b)


def apply_dense(x: Node, matrix: Node, bias: Node | None = None) -> Node:
    """Return [rows, units] for a `matrix` [units, inputs]."""
    unit_count, input_count = matrix.shape
    rows = reshape(x, (-1, input_count))
    bias = bias or create_constant(np.zeros(unit_count))
    return rows.apply("FULLY_CONNECTED", matrix, bias, shape=(rows.shape[0], unit_count))
