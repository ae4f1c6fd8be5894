"""Walking an ONNX graph: each node goes to its rule, and all that is rejected is listed at once."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.ir.converted import UnsupportedFeatures, finished
from nntrainer_cli.interchange.ir.idioms import ERF, NORMAL_CDF
from nntrainer_cli.interchange.ir.node import (
    MAX_MADE_ELEMENTS,
    IrNode,
    Operand,
    UnsupportedError,
    Value,
    require,
)
from nntrainer_cli.interchange.onnx.reading import (  # noqa: F401
    activations,
    arithmetic,
    picking,
    recurrent,
    resize,
    shapes,
    weighted,
)
from nntrainer_cli.interchange.onnx.reading.batch import MIXES, BatchAxis
from nntrainer_cli.interchange.onnx.reading.element_types import numpy_type, result_type
from nntrainer_cli.interchange.onnx.reading.node import FOLDS, RULES, Node, Rule
from nntrainer_cli.interchange.onnx.reading.own_layers import whole_layers
from nntrainer_cli.ops.tensor import Array

#: What Python, NumPy and onnx raise on meeting a corrupt node's shapes and attributes.
CORRUPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand")


def opset_of(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)


def _operator(node: NodeProto) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def is_supported(node: NodeProto) -> bool:
    return _operator(node) in RULES or _operator(node) in FOLDS


def _array(tensor: TensorProto) -> Array:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError("external data in an unexpected place")
    numpy_type(tensor.data_type)
    return numpy_helper.to_array(tensor)


def _attribute(attribute: AttributeProto) -> Any:
    is_tensor = attribute.type == AttributeProto.TENSOR
    return _array(attribute.t) if is_tensor else helper.get_attribute_value(attribute)


def _uses(graph: GraphProto) -> dict[str, bool]:
    """As `Node.uses`."""
    uses = {info.name: False for info in graph.output}
    for node in reversed(graph.node):
        passes_on = node.op_type in _VIEWS and all(uses.get(name, True) for name in node.output)
        for position, name in enumerate(node.input):
            looks_up = position == 1 and node.op_type in ("Gather", "GatherElements")
            uses[name] = uses.get(name, True) and (looks_up or (passes_on and position == 0))
    uses.pop("", None)
    return uses


class Stored(dict[str, Array]):
    """The initializers that have been read, which every walk over a model shares."""

    def __init__(self, model: ModelProto) -> None:
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}

    def __missing__(self, name: str) -> Array:
        return self.setdefault(name, _array(self.tensors[name]))


class _Walk:
    """A value that could not be converted is absent, and so is all that depends on it."""

    def __init__(
        self, model: ModelProto, path: Path, stored: Stored, inputs: Mapping[str, Value], batch: int
    ) -> None:
        self.path, self.stored, self.batch, self.opset = path, stored, batch, opset_of(model)
        self.values: dict[str, Operand] = dict(inputs)
        self.batch_axes = dict.fromkeys(inputs, BatchAxis()) if batch > 1 else {}
        self.unsupported_features = UnsupportedFeatures(path)
        self._made_elements = 0
        self._uses = _uses(model.graph)
        self._truncated_layers: set[IrNode] = set()

    def visit(self, proto: NodeProto, rule: Rule | None) -> None:
        """`rule`, if given, stands in for the operator's own."""
        operator, label = _operator(proto), proto.name or next(iter(proto.output), "")
        try:
            require(rule or is_supported(proto), "")
            if all(name in self.values or name in self.stored.tensors for name in filter(None, proto.input)):
                self._convert(self._node(proto), rule)
        except UnsupportedError as error:
            self.unsupported_features.add(operator, error, label)
        except CORRUPTION_ERRORS as error:
            raise InputError(f"{self.path}: the {operator} node '{label}' is not valid: {error}") from None

    def _node(self, proto: NodeProto) -> Node:
        inputs = [
            self.values[name] if name in self.values else self.stored[name] if name else None
            for name in proto.input
        ]
        batch_axes = {
            n: self.batch_axes[name] for n, name in enumerate(proto.input) if name in self.batch_axes
        }
        attributes = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        node = Node(
            proto,
            inputs,
            attributes,
            self.opset,
            self.batch,
            batch_axes,
            [*batch_axes.values()][:1],
            self._uses,
            self._truncated_layers,
        )
        if node.operator == "CastLike":  # only the type of its second input counts, and that is a constant
            inputs[1] = np.zeros(0, node.operand(1).dtype)
        return node

    def _convert(self, node: Node, rule: Rule | None) -> None:
        names, dtype = node.proto.output, None
        if any(isinstance(operand, Value) for operand in node.inputs):
            require(rule or node.operator in RULES, "on anything but constants")
            dtype = result_type(node)
            result = (rule or RULES[node.operator])(node)
        else:
            require(node.operator in FOLDS and not rule, "on constants alone")
            result = FOLDS[node.operator](node)
        node.require_all_heeded()
        outputs = [result] if isinstance(result, Value | np.ndarray) else list(result)
        require(not any(map(node.gives, range(len(outputs), len(names)))), "a use of its further outputs")
        for index, (name, each) in enumerate(zip(names, outputs, strict=False)):
            if dtype is not None and isinstance(each, Value):
                each = replace(each, dtype=dtype)
                if node.batch_axes:
                    self.batch_axes[name] = node.output_batch_axes[: index + 1][-1]
            self.values[name] = each
        self.batch_axes.pop("", None)
        self.values.pop("", None)
        if node.operator not in ("Constant", "Identity", "Transpose", "Cast"):
            self._made_elements += sum(each.size for each in outputs if isinstance(each, np.ndarray))
            if self._made_elements > 16 * MAX_MADE_ELEMENTS:
                raise ValueError(f"the graph computes more than {16 * MAX_MADE_ELEMENTS} constant values")

    def output(self, name: str) -> Value:
        value = self.values.get(name)
        if not isinstance(value, Value):
            raise InputError(f"{self.path}: the output '{name}' does not depend on the input")
        if (batch := self.batch_axes.get(name, BatchAxis())).axis or batch.runs > 1:
            raise InputError(f"{self.path}: the output '{name}' does not start with the batch, so {MIXES}")
        return value


def layers_of(
    model: ModelProto, path: Path, stored: Stored, inputs: Mapping[str, Value], batch: int
) -> tuple[list[IrNode], list[tuple[str, IrNode]]]:
    """As `finished`. The graph's arithmetic on shapes is done with `batch`."""
    walk = _Walk(model, path, stored, inputs, batch)
    with np.errstate(all="ignore"):
        for node, rule in whole_layers(model.graph):
            walk.visit(node, rule)
    walk.unsupported_features.report()
    layers, ends = finished([(info.name, walk.output(info.name)) for info in model.graph.output], path)
    for layer in layers:
        if layer.keys.get("activation") in (ERF, NORMAL_CDF):
            walk.unsupported_features.add("Erf", "outside a GELU", layer.name)
    walk.unsupported_features.report()
    return layers, ends
