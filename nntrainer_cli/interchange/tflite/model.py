"""Walking a TFLite graph: each operator goes to its rule, and all that is rejected is listed at once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.interchange.ir.activations import clip
from nntrainer_cli.interchange.ir.converted import (
    Converted,
    GraphInput,
    UnsupportedFeatures,
    check_weights,
    finished,
)
from nntrainer_cli.interchange.ir.int8 import round_result
from nntrainer_cli.interchange.ir.node import UnsupportedError, Value, require
from nntrainer_cli.interchange.ir.sections import write_sections
from nntrainer_cli.interchange.tflite import elementwise, weighted  # noqa: F401
from nntrainer_cli.interchange.tflite.file import CORRUPTION_ERRORS, Graph, Operator, Stored, Tensor, reason
from nntrainer_cli.interchange.tflite.int8 import (
    SELECTING_KINDS,
    WEIGHTED_OPERANDS,
    find_obstacle,
    get_quantization,
    get_weight_scales,
    has_int8_results,
)
from nntrainer_cli.interchange.tflite.node import (
    ANY,
    CLAMPS,
    RULES,
    Bounds,
    Node,
    held,
    held_order,
    plain,
    plain_shape,
)
from nntrainer_cli.interchange.tflite.selection import is_condition, skip_index_casts
from nntrainer_cli.interchange.tflite.shapes import SHAPE_INPUTS
from nntrainer_cli.ops.tensor import Shape


def _read(operator: Operator) -> list[Tensor | None]:
    """Its inputs, less a shape that is computed."""
    return [
        None if each and not each.data[1] and position == SHAPE_INPUTS.get(operator.kind) else each
        for position, each in enumerate(operator.inputs)
    ]


def _needed(graph: Graph) -> list[Operator]:
    needed: set[Tensor | None] = set(graph.outputs)
    operators = []
    for operator in reversed(graph.operators):
        if needed.intersection(operator.outputs):
            operators.append(operator)
            needed.update(_read(operator))
    return operators[::-1]


def _constant_shapes(operators: list[Operator]) -> Iterator[Shape]:
    """One for each use of a constant."""
    decoded: dict[Tensor, Shape] = {}
    for operator in operators:
        inputs = [each for each in operator.inputs if each and (each.data[1] or each in decoded)]
        shapes = [decoded.get(each, each.shape) for each in inputs]
        if operator.kind == "DEQUANTIZE" and shapes:
            decoded[operator.outputs[0]] = shapes[0]
        else:
            yield from shapes


def _clamp(node: Node, known: Bounds, result: Tensor) -> Bounds:
    """What to clip a result to. A quantised one saturates, and converters drop an activation that this stands for."""
    low, high = node.clamp
    if not result.is_quantised:
        return low, high
    (minimum, maximum), step = result.bounds(), 1.01 * result.grid()[0]
    if minimum > max(low, known[0]) + step:
        low = minimum
    if maximum < min(high, known[1]) - step:
        # Clipping at 6 must not cost an int8 result its highest code.
        is_relu6 = low == 0 and -step < maximum - 6 < (0.49 if node.is_int8 else 1) * step
        high = 6 if is_relu6 else maximum
    return low, high


class _Walk:
    """A tensor that could not be converted is absent, and so is all that depends on it."""

    def __init__(self, graph: Graph, inputs: dict[Tensor, Value], keeps_roundings: bool) -> None:
        self.graph, self.unsupported_features = graph, UnsupportedFeatures(graph.file.path)
        self.inexact_operators = UnsupportedFeatures(graph.file.path)
        self._keeps_roundings = keeps_roundings
        self.values: dict[Tensor, Value | Stored] = {}
        for tensor, x in inputs.items():
            quantization = self._get_quantization(tensor)
            self.values[tensor] = round_result(x, quantization) if quantization else x
        self._bounds = {tensor: tensor.bounds() for tensor in inputs}
        self._made = set(inputs)

    def _get_quantization(self, tensor: Tensor) -> tuple[float, int] | None:
        return get_quantization(tensor) if self._keeps_roundings else None

    def visit(self, operator: Operator) -> None:
        label, inputs = operator.outputs[0].name.split(";")[0], _read(operator)
        try:
            require(operator.kind in RULES, "")
            for tensor in filter(None, inputs):
                require(not tensor.oddity, tensor.oddity)
                if tensor.data[1] and tensor not in self._made:
                    self.values[tensor] = tensor.stored(self.graph.file)
                elif tensor not in self._made:
                    raise ValueError(f"nothing before it gives its input '{tensor.name}'")
            if all(tensor in self.values for tensor in filter(None, inputs)):
                if obstacle := find_obstacle(operator):
                    self.inexact_operators.add(operator.kind, obstacle, label)
                operands = [self.values[tensor] if tensor else None for tensor in inputs]
                self._convert(Node(operator, operands, self._keeps_roundings and not obstacle))
        except UnsupportedError as error:
            self.unsupported_features.add(operator.kind, error, label)
        except CORRUPTION_ERRORS as error:
            about = f"the {operator.kind} operator '{label}' is not valid"
            raise InputError(f"{about}: {reason(error)}", location=self.graph.file.path) from None
        self._made.update(operator.outputs)

    def _convert(self, node: Node) -> None:
        operator = node.operator
        if node.kind == "DEQUANTIZE" and isinstance(node.inputs[0], Stored):
            self.values[operator.outputs[0]] = node.inputs[0]
            return
        sources = [
            t for t, each in zip(operator.inputs, node.inputs, strict=True) if t and isinstance(each, Value)
        ]
        require(sources, "on constants alone")
        for tensor in operator.outputs + sources * (node.kind != "CAST"):
            is_real = tensor.dtype == np.float32 or tensor.is_quantised or is_condition(tensor, operator)
            require(is_real, f"arithmetic in {tensor.type}, while layers compute in float32")
        result = RULES[node.kind](node)
        lows, highs = zip(*(self._bounds[tensor] for tensor in sources), strict=True)
        known = (min(lows), max(highs)) if node.stays_within else node.bounds
        results = [result] if isinstance(result, Value) else result
        for tensor, y in zip(operator.outputs, results, strict=True):
            shape, stated = plain_shape(y.shape), tensor.signature
            if stated and (
                len(stated) != len(shape) or any(0 <= a != b for a, b in zip(stated, shape, strict=True))
            ):
                raise ValueError(f"it gives the shape {shape}, and the file says {tensor.shape}")
            low, high = _clamp(node, known, tensor)
            self.values[tensor] = self._finish(node, y, (low, high), tensor)
            self._bounds[tensor] = min(max(low, known[0]), high), max(min(high, known[1]), low)

    def _finish(self, node: Node, y: Value, clamp: Bounds, tensor: Tensor) -> Value:
        """Return the result `y` of a rule, clamped and, if `tensor` has 8-bit codes, rounded to them."""
        quantization = self._get_quantization(tensor)
        is_selection = node.is_int8 and node.kind in SELECTING_KINDS
        is_clamp = node.is_int8 and node.kind in CLAMPS and clamp != ANY
        if quantization and not (is_selection or is_clamp):
            scales = None
            if node.kind in WEIGHTED_OPERANDS and node.is_int8:
                # The values of a channel whose scale is 0 are all 0, at any scale.
                scales = np.where((scales := get_weight_scales(node.operator)) > 0, scales, np.float32(1))
            y = round_result(y, quantization, scales)
        if clamp == ANY:
            return y
        y = clip(f"{node.name}_range", y, *clamp)
        return round_result(y, quantization) if quantization else y

    def output(self, tensor: Tensor) -> Value:
        value = self.values.get(tensor)
        if not isinstance(value, Value):
            raise InputError(
                f"the output '{tensor.name}' does not depend on the input", location=self.graph.file.path
            )
        return value


def _make_graph_input(graph: Graph, tensor: Tensor, channels_first: bool) -> GraphInput:
    path, sizes = graph.file.path, tensor.shape
    about = f"the input '{tensor.name}'"
    is_batch = len(sizes) > 1 and sizes[0] != 1
    if not 1 <= len(sizes) <= 4 or min(tensor.signature[1:], default=1) < 1 or is_batch:
        raise InputError(
            f"{about} has the shape {list(tensor.signature)}; convert the model for one sample of a fixed size, "
            "with at most three axes",
            location=path,
        )
    try:
        dtype, bounds = np.dtype(np.float32) if tensor.is_quantised else tensor.dtype, tensor.bounds()
    except (UnsupportedError, ValueError) as error:
        raise InputError(f"{about} is not supported: {error}", location=path) from None
    name = tensor.name.removeprefix("serving_default_").removesuffix(":0")
    shape = tuple(held_order(sizes)) if channels_first else sizes
    graph_input = GraphInput.of(name, shape[len(shape) > 1 :], dtype, path)
    return replace(graph_input, bounds=bounds) if tensor.is_quantised else graph_input


def warn_of_codes(graph: Graph) -> list[str]:
    """That a quantised input is not fed as it is in LiteRT. Returns the same as lines of a comment."""
    notes = []
    for tensor in (tensor for tensor in graph.inputs if tensor.is_quantised):
        (scale, zero), (low, high) = tensor.grid(), tensor.bounds()
        notes.append(
            f"'{tensor.name}' takes the numbers that its {tensor.type} codes stand for: "
            f"(code {-zero:+}) * {scale:.8g}, from {low:.4g} to {high:.4g}"
        )
        warn(f"{graph.file.path}: the input {notes[-1]}; scale arrays of floats to that")
    return [f"The input {note}." for note in notes]


def convert(graph: Graph, channels_first: bool, keeps_roundings: bool) -> Converted:
    """Images enter and leave with their `channels_first`, as layers have them, or else as in the file.

    With `keeps_roundings`, the layers of int8 operators get the keys and the weights that `compute_type = INT8` needs.
    """
    path = graph.file.path
    feeds = {tensor: _make_graph_input(graph, tensor, channels_first) for tensor in graph.inputs}
    inputs = {}
    for tensor, graph_input in feeds.items():
        x = Value.of(graph_input.layer, (1, *graph_input.shape)[-len(tensor.shape) :])
        inputs[tensor] = x if channels_first else held(graph_input.layer.name, x)
    if graph.is_exported:
        from nntrainer_cli.interchange.tflite.own_layers import merge_own_layers

        graph = merge_own_layers(graph)
    operators = _needed(skip_index_casts(graph))
    walk = _Walk(graph, inputs, keeps_roundings and has_int8_results(operators))
    check_weights(_constant_shapes(operators), path)
    with np.errstate(all="ignore"):
        for operator in operators:
            walk.visit(operator)
    walk.unsupported_features.report()
    ends = [(tensor.name, walk.output(tensor)) for tensor in graph.outputs]
    layers, outputs = finished([(name, y if channels_first else plain(y)) for name, y in ends], path)
    by_name = {tensor.name: graph_input for tensor, graph_input in feeds.items()}
    if len(by_name) < len(feeds):
        by_name = {f"{tensor.name}#{index}": feeds[tensor] for index, tensor in enumerate(feeds, 1)}
    is_quantized = any(t.is_quantised for operator in operators for t in operator.outputs)
    inexact_operators = walk.inexact_operators.format_lines() if is_quantized else []
    return Converted(write_sections(layers), by_name, outputs, 1, inexact_operators=inexact_operators)
