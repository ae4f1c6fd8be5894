"""One node of the ONNX graph, as the rule that converts it sees it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, defs, helper

from nntrainer_cli.interchange.ir.node import (
    IrNode,
    Operand,
    UnsupportedError,
    Value,
    require,
    require_fit,
    tidy,
)
from nntrainer_cli.interchange.onnx.reading.batch import DIFFERS, BatchAxis, sample_of
from nntrainer_cli.interchange.rules import RuleTable
from nntrainer_cli.ops.tensor import Array, Shape


@cache
def _defaults(operator: str, opset: int) -> dict[str, Any]:
    defaults = {
        name: each.default_value for name, each in defs.get_schema(operator, opset).attributes.items()
    }
    return {name: helper.get_attribute_value(value) for name, value in defaults.items() if value.type}


@dataclass
class Node:
    """It notes which attributes its rule has asked for, so that none is passed over in silence."""

    proto: NodeProto
    inputs: list[Operand | None]
    attributes: dict[str, Any]
    opset: int
    #: The batch size that the graph's own arithmetic on shapes is done with.
    batch: int
    #: Where the batch lies in each input that has one. None has if the size is 1: the model is then about one sample.
    batch_axes: dict[int, BatchAxis]
    #: The same for the outputs. A rule that moves the batch sets it; the last one also serves for all that follow.
    output_batch_axes: list[BatchAxis]
    #: For each value that is used: whether it only serves to look things up.
    uses: Mapping[str, bool]
    #: The layers whose floats a Cast converts to indices. All nodes of a graph share the set.
    truncated_layers: set[IrNode]
    #: `consumed_inputs` was a hint about memory in the first opsets.
    _heeded: set[str] = field(default_factory=lambda: {"consumed_inputs"})

    @property
    def operator(self) -> str:
        return str(self.proto.op_type)

    @cached_property
    def name(self) -> str:
        """The name for its layer."""
        return layer_name(self.proto)

    def get(self, attribute: str, otherwise: Any = None) -> Any:
        """As given, else the default of the model's opset, else `otherwise`."""
        self._heeded.add(attribute)
        return self.attributes.get(attribute, _defaults(self.operator, self.opset).get(attribute, otherwise))

    def accept(self, *attributes: str) -> None:
        """These need no look: any value of theirs gives the right result."""
        self._heeded.update(attributes)

    def require_all_heeded(self) -> None:
        defaults = _defaults(self.operator, self.opset)
        for name, value in self.attributes.items():
            heeded = name in self._heeded or (name in defaults and value == defaults[name])
            require(heeded, f"the attribute {name}")

    def operand(self, position: int = 0) -> Operand:
        operand = self.inputs[position]
        if operand is None:
            raise ValueError(f"its input {position + 1} is missing")
        return operand

    def full_shape(self, position: int = 0) -> Shape:
        """With the batch."""
        shape, batch_axis = self.operand(position).shape, self.batch_axes.get(position)
        return batch_axis.scaled(shape, self.batch) if batch_axis else shape

    def axis(self, number: int, position: int = 0) -> int:
        """An axis of an input, which may count from the end, as one from the start. It is not the batch's."""
        axis = range(len(self.operand(position).shape))[number]
        batch_axis = self.batch_axes.get(position)
        require(not batch_axis or batch_axis.axis != axis, "it works across the samples of a batch")
        return axis

    def batch_first(self) -> Value:
        """The first input, of an operator for which the first axis is the batch."""
        require(self.batch_axes.get(0, BatchAxis()) == BatchAxis(), "its first axis is not the batch")
        return self.value()

    def aligned(self, operands: Mapping[int, Operand]) -> list[Operand]:
        """One sample's share of inputs that broadcast or are joined, which are given by position."""
        rank = max(len(each.shape) for each in operands.values())
        found = {
            (batch_axis.shifted(rank - len(each.shape)), each.shape[batch_axis.axis])
            for position, each in operands.items()
            if (batch_axis := self.batch_axes.get(position))
        }
        if not found:
            return list(operands.values())
        require(len(found) == 1, DIFFERS)
        ((batch_axis, share),) = found
        self.output_batch_axes = [batch_axis]

        def of_sample(each: Operand) -> Operand:
            own = batch_axis.shifted(len(each.shape) - rank)
            if isinstance(each, Value) or own.axis < 0 or each.shape[own.axis] == 1:
                return each
            require(each.shape[own.axis] == share * self.batch, DIFFERS)
            return sample_of(each, own, self.batch)

        return [of_sample(each) for each in operands.values()]

    def operands(self) -> list[Operand]:
        """All inputs, aligned."""
        return self.aligned({position: self.operand(position) for position in range(len(self.inputs))})

    def gives(self, number: int) -> bool:
        """Whether that output is used."""
        return any(name in self.uses for name in self.proto.output[number : number + 1])

    @property
    def gives_index(self) -> bool:
        return self.uses.get(self.proto.output[0], False)

    def value(self, position: int = 0) -> Value:
        if not isinstance(operand := self.operand(position), Value):
            raise UnsupportedError(f"its input {position + 1} is a constant")
        return operand

    def optional(self, position: int, attribute: str = "") -> Array | None:
        """A constant input or, as older opsets have it, the attribute that it once was, if that is given."""
        self.accept(attribute)
        operand = self.inputs[position] if position < len(self.inputs) else None
        require(not isinstance(operand, Value), f"its input {position + 1} is not a constant")
        operand = self.attributes.get(attribute) if operand is None else operand
        return None if operand is None else np.asarray(operand)

    def number(self, position: int, attribute: str, otherwise: float) -> float:
        """A constant of one element."""
        array = self.optional(position, attribute)
        if array is None:
            return otherwise
        require(array.size == 1, f"more than one number in its input {position + 1}")
        require(not np.isnan(array).any(), f"a NaN in its input {position + 1}")
        require_fit(array)
        return float(array.item())

    def array(self, position: int) -> Array:
        array = self.optional(position)
        if array is None:
            raise ValueError(f"its input {position + 1} is missing")
        return array

    def integers(self, position: int, attribute: str = "") -> list[int]:
        """Empty if it is absent."""
        array = self.optional(position, attribute)
        if array is not None and array.size > 4096:
            raise ValueError(f"its input {position + 1} has {array.size} numbers where a few belong")
        return [] if array is None else [int(number) for number in array.flat]


Rule = Callable[[Node], Operand | Sequence[Operand]]
#: For nodes that read the model's input, and for those that read only constants.
RULES, FOLDS = RuleTable[str, Rule](), RuleTable[str, Rule]()
converts, folds = RULES.register, FOLDS.register


def require_inference(is_inference: object) -> None:
    require(is_inference, "training mode; export the model after model.eval()")


#: Operators that PyTorch code calls as functions, so that the module around them is not their name.
_FUNCTIONAL = ("Add", "Sub", "Mul", "Div", "Concat", "ReduceMean", "Transpose", "Pad", "Slice", "Split")
_SHORT_NAMES = {
    "Gemm": "fc",
    "MatMul": "fc",
    "BatchNormalization": "bn",
    "GlobalAveragePool": "pool",
    "ReduceMean": "mean",
}


def layer_name(node: NodeProto) -> str:
    """The path of the PyTorch module, such as `layer1.0.conv1`, as far as the exporter has left traces of it."""
    for name in node.input[: 1 if node.op_type == "Gather" else 2][-1:]:
        if match := re.fullmatch(r"(.+)[.:](?:weight|filter|gamma)", str(name)):
            return tidy(match[1]) or tidy(node.op_type)
    scopes = {entry.key: str(entry.value) for entry in node.metadata_props}.get("pkg.torch.onnx.name_scopes")
    label = str(node.name)[:1000]
    if scopes:
        path = "".join(re.findall("'([^']*)'", scopes)[-2:-1])
    elif label.startswith("/"):
        parts: list[str] = []
        for part in label.split("/")[1:-1]:  # a child of a Sequential repeats its parent's name
            parts[-1:] = [part] if parts and part.startswith(f"{parts[-1]}.") else [*parts[-1:], part]
        path = ".".join(parts)
    else:
        own = label.removesuffix(f":{node.op_type}").removeprefix("node_")
        return tidy(own) or _SHORT_NAMES.get(node.op_type, tidy(node.op_type))
    if (node.op_type in _FUNCTIONAL and not path.endswith("pool")) or not tidy(path):
        path += f".{_SHORT_NAMES.get(node.op_type, node.op_type)}"
    return tidy(path)
