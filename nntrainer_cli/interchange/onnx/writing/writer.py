"""Collects the nodes of an ONNX graph while the calls of a trace are translated."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from nntrainer_cli.interchange.graph_export import fold_call
from nntrainer_cli.interchange.rules import RuleTable
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.tensor import Array, Buffer, Shape, Tensor

#: The batch size of the trace. A size on which a trace of one more sample disagrees depends on the batch.
BATCH = 2

#: `(writer, kernel, call)` to the name of the first output, or a name (or None) for each output.
Rule = Callable[["Writer", Any, Call], str | Sequence[str | None]]
RULES = RuleTable[type[Kernel], Rule]()
translates = RULES.register


class Writer:
    """A buffer is a constant or an ONNX value. A view of it becomes a `Reshape` only where one is read.

    `grown` gives each tensor's shape in a trace of BATCH + 1 samples.
    """

    def __init__(
        self, grown: Mapping[Tensor, Shape], calls: Sequence[Call], results: Sequence[Tensor]
    ) -> None:
        self._grown = grown
        self.producers = {tensor.buffer: call for call in calls for tensor in call.writes}
        self.needed = {t.buffer for call in calls for t in call.reads} | {t.buffer for t in results}
        self.nodes: list[NodeProto] = []
        self.initializers: dict[str, Array] = {}
        self.constants: dict[Buffer, Array] = {}
        #: Leads the names of new values.
        self.layer = ""
        self.inputs: list[str] = []
        self._views: dict[Buffer, dict[Shape, str]] = {}
        self._counts: dict[str, int] = {}

    def fresh(self, name: str) -> str:
        count = self._counts.get(name, 0)
        self._counts[name] = count + 1
        return self.fresh(f"{name}_{count}") if count else name

    def shape(self, tensor: Tensor) -> Shape:
        """With -1 for the size that depends on the batch."""
        return tuple(a if a == b else -1 for a, b in zip(tensor.shape, self._grown[tensor], strict=True))

    def define(self, tensor: Tensor, name: str) -> None:
        self._views[tensor.buffer] = {self.shape(tensor): name}

    def array(self, tensor: Tensor) -> Array:
        return self.constants[tensor.buffer].reshape(tensor.shape)

    def value(self, tensor: Tensor | None, shape: Shape | None = None) -> str:
        """The name of a tensor, in its own or another shape; empty, as in ONNX, for an absent one."""
        if tensor is None:
            return ""
        shape = self.shape(tensor) if shape is None else shape
        views = self._views.setdefault(tensor.buffer, {})
        if shape not in views:
            if tensor.buffer in self.constants:
                views[shape] = self.constant(self.array(tensor).reshape(shape), tensor.buffer.name)
            else:
                views[shape] = self.reshape(next(iter(views.values())), shape)
        return views[shape]

    def values(self, call: Call) -> list[str]:
        return [self.value(tensor) for tensor in call.inputs]

    def constant(self, values: Any, name: str = "", dtype: type = np.float32) -> str:
        name = self.fresh(name or f"{self.layer}:constant")
        self.initializers[name] = np.asarray(values, dtype)
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, dtype=np.int64)

    def emit(self, operator: str, count: int, *inputs: str | float, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. A number among the inputs becomes a float32 constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        while not names[-1]:
            names.pop()
        outputs = [self.fresh(f"{self.layer}:{operator}") for _ in range(count)]
        self.nodes.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return outputs

    def op(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        return self.emit(operator, 1, *inputs, **attributes)[0]

    def cast(self, name: str, element_type: int = TensorProto.FLOAT) -> str:
        return self.op("Cast", name, to=element_type)

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", name, self.integers(*shape))

    def split(self, name: str, axis: int, sizes: Sequence[int]) -> list[str]:
        return self.emit("Split", len(sizes), name, self.integers(*sizes), axis=axis)

    def sizes(self, tensor: Tensor) -> str:
        """The tensor's shape as a value that is worked out from the batch size at run time."""
        per_sample = [b - a for a, b in zip(tensor.shape, self._grown[tensor], strict=True)]
        fixed = [size - BATCH * share for size, share in zip(tensor.shape, per_sample, strict=True)]
        batch = self.op("Shape", self.inputs[0], end=1)
        return self.op("Add", self.op("Mul", batch, self.integers(*per_sample)), self.integers(*fixed))

    def fold(self, call: Call) -> bool:
        """Run a call on constants now, if that is what it is."""
        depends_on_batch = any(-1 in self.shape(t) for t in call.writes)
        return not depends_on_batch and fold_call(call, self.constants)


def around(shape: Shape, axis: int) -> Shape:
    """(all before, the axis, all after), where the first holds the batch."""
    return -1, shape[axis], math.prod(shape[axis + 1 :])


def reachable(nodes: list[NodeProto], needed: set[str]) -> tuple[list[NodeProto], set[str]]:
    """The nodes that the `needed` values depend on, and all values that those read."""
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            for reader in (node, *(inner for attribute in node.attribute for inner in attribute.g.node)):
                needed.update(reader.input)
    return kept[::-1], needed
