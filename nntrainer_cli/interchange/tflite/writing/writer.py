"""Holds the node of each tensor while the calls of a trace are translated.

Layers declare images channels-first, and TFLite's operators take them channels-last. A tensor therefore stays in the
layout that its operator gave it, and is transposed only for a reader that needs another.
"""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.compiler.layout import Layout
from nntrainer_cli.interchange.rules import RuleTable
from nntrainer_cli.interchange.tflite.writing.node import (
    FLOAT32,
    INT8,
    Node,
    create_constant,
    replace_size,
    reshape,
    sort_nodes,
    transpose,
)
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array, Buffer, Shape, Tensor, split_shape

type Order = tuple[int, ...]
CHANNELS_LAST = (0, 2, 3, 1)


class Placed(NamedTuple):
    """A node, and where the elements of a buffer lie in it."""

    node: Node
    layout: Layout

    @staticmethod
    def create(node: Node, tensor: Tensor, order: Order | None = None) -> Placed:
        """`node` holds `tensor` with its axes in `order`, by default as declared."""
        return Placed(node, Layout.create(tensor.shape, order))

    def with_node(self, node: Node) -> Placed:
        return Placed(node, self.layout)

    def arrange(self, values: Array) -> Array:
        """Return `values`, one for each element in declared order, in the node's order and shape."""
        stored = values.reshape(self.layout.get_shape()).transpose(self.layout.get_stored_order())
        return stored.reshape(self.node.shape)

    def arrange_operand(self, values: Array, shape: Shape) -> Array:
        """Return the smallest array that broadcasts against the node as `values` does against the declared `shape`."""
        if values.size == 1:
            return values.reshape(())
        values = self.arrange(np.broadcast_to(values, shape))
        for axis in range(values.ndim):
            first = values.take([0], axis)
            values = first if (values == first).all() else values
        return values


#: A `Node` is in declared order. An output that no call reads in inference may be None or left out.
type Result = Node | Placed | None
#: `(writer, kernel, call)` to the first output, or to a list of outputs.
type Rule = Callable[[Writer, Any, Call], Node | Placed | list[Result]]
RULES = RuleTable[type[Kernel], Rule]()
translates = RULES.register


class UntranslatableError(Exception):
    """A call has no TFLite form. The argument is the reason."""


def get_dtype(values: Array) -> np.dtype[Any]:
    """Indices are float32 too, since TFLite Micro has few operators on int32."""
    return INT8 if values.dtype == INT8 else FLOAT32


def make_contiguous(placed: Placed) -> Node:
    """Return a node, of any shape, that has the elements in declared order."""
    node, layout = placed
    if layout.is_contiguous:
        return node
    for axes in permutations(range(len(node.shape))):
        if Layout.create(node.shape).permute(node.shape, axes) == layout:
            return transpose(node, axes)
    order, sizes = layout.get_stored_order(), layout.get_shape()
    stored = reshape(node, (1, *(sizes[axis] for axis in order)))
    return transpose(stored, (0, *(1 + order.index(axis) for axis in range(len(order)))))


class Writer:
    """The trace is of one sample. A buffer is among `constants`, or has been given a node with `define`."""

    def __init__(self, schedule: Schedule, constants: dict[Buffer, Array]) -> None:
        self.constants = constants
        self.producers = schedule.producers()
        self._sole_readers = schedule.get_sole_readers()
        self._placements: dict[Buffer, Placed] = {}
        self._contiguous: dict[Placed, Node] = {}

    def define(self, tensor: Tensor, result: Node | Placed, layer: str) -> None:
        """Record what holds `tensor`, and attribute the nodes that are new to `layer`."""
        placed = result if isinstance(result, Placed) else Placed.create(result, tensor)
        self._placements[tensor.buffer] = placed
        for node in sort_nodes([placed.node], skip_named=True):
            node.layer = layer

    def find_input_quantization(self, x: Tensor) -> tuple[float, int] | None:
        """Return the quantization of the model input `x`, if calls read only its codes."""
        return None

    def find_output_codes(self, y: Tensor) -> Tensor:
        """Return the int8 tensor that the model output `y` is dequantized from, or else `y`."""
        return y

    def has_one_reader(self, tensor: Tensor) -> bool:
        return tensor.buffer in self._sole_readers

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.buffer in self.constants

    def get_array(self, tensor: Tensor) -> Array:
        if not self.is_constant(tensor):
            raise UntranslatableError("TFLite needs its weights to be constants")
        return self.constants[tensor.buffer].reshape(tensor.shape)

    def get_placed(self, tensor: Tensor) -> Placed:
        if self.is_constant(tensor):
            values = self.get_array(tensor)
            return Placed.create(create_constant(values, get_dtype(values)), tensor)
        return self._placements[tensor.buffer]

    def _make_contiguous(self, placed: Placed) -> Node:
        if placed not in self._contiguous:
            self._contiguous[placed] = make_contiguous(placed)
        return self._contiguous[placed]

    def permute(self, tensor: Tensor, order: Order) -> Placed:
        """Return `tensor` with its axes in `order`, if possible without an operator."""
        placed = self.get_placed(tensor)
        if layout := placed.layout.permute(tensor.shape, order):
            return Placed(placed.node, layout)
        permuted = Layout.create(tensor.shape).permute(tensor.shape, order)
        assert permuted is not None
        return Placed(self._make_contiguous(placed), permuted)

    def read(self, tensor: Tensor, order: Order | None = None, shape: Sequence[int] | None = None) -> Node:
        """Return `tensor` with its axes in `order`, by default as declared, and then reshaped to `shape`."""
        order = order or tuple(range(len(tensor.shape)))
        node = self._make_contiguous(self.permute(tensor, order))
        return reshape(node, shape or [tensor.shape[axis] for axis in order])

    def read_rows(self, tensor: Tensor) -> Node:
        """Return `tensor` in declared order, in any shape that has its last axis."""
        node = self._make_contiguous(self.get_placed(tensor))
        return node if node.shape[-1:] == tensor.shape[-1:] else reshape(node, (-1, tensor.shape[-1]))

    def find_order(self, *tensors: Tensor) -> Order:
        """Return the order of axes in which the largest of `tensors` that is no constant is stored."""
        tensor = max(tensors, key=lambda each: (not self.is_constant(each), each.size))
        node, layout = self.get_placed(tensor)
        orders = list(permutations(range(len(tensor.shape))))
        preferred = [CHANNELS_LAST] if len(tensor.shape) == 4 else []
        matching = [order for order in (*preferred, *orders) if Layout.create(tensor.shape, order) == layout]
        exact = [order for order in matching if tuple(tensor.shape[axis] for axis in order) == node.shape]
        return (*exact, *[orders[0]] * layout.is_contiguous, *matching, orders[0])[0]

    def read_aligned(self, tensors: Sequence[Tensor], axis: int) -> tuple[list[Node], Order, int]:
        """Return `tensors` in one order of axes, that order, and the index of the declared `axis` in the nodes.

        The nodes have the rank of one that is stored, if that one has `axis` on its own too.
        """
        order = self.find_order(*tensors)
        lead = next(each for each in tensors if not self.is_constant(each))
        shape, index = tuple(lead.shape[each] for each in order), order.index(axis)
        stored = self._make_contiguous(self.permute(lead, order)).shape
        if stored != shape:
            candidates = [
                each for each in range(len(stored)) if split_shape(stored, each) == split_shape(shape, index)
            ]
            shape, index = (stored, candidates[-1]) if candidates else (shape, index)
        return [self.read(x, order, replace_size(shape, index, x.shape[axis])) for x in tensors], order, index

    def map_elements(self, call: Call, function: Callable[..., Node], count: int | None = None) -> Placed:
        """Apply the element-wise `function` to the first `count` inputs of `call`, in the largest one's layout."""
        tensors, y = [x for x in call.inputs[:count] if x], call.outputs[0]
        variables = [self.get_placed(x) for x in tensors if not self.is_constant(x)]
        if any(each.node.size != y.size or each.layout != variables[0].layout for each in variables):
            order = self.find_order(*tensors)
            return Placed.create(function(*(self.read(x, order) for x in tensors)), y, order)

        def read_operand(x: Tensor) -> Node:
            if not self.is_constant(x):
                return reshape(self.get_placed(x).node, variables[0].node.shape)
            values = variables[0].arrange_operand(self.get_array(x), y.shape)
            return create_constant(values, get_dtype(values))

        return variables[0].with_node(function(*map(read_operand, tensors)))
