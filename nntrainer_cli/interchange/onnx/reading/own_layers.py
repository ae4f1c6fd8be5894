"""Layers that `export` spells out in operators which no layer has alone. Each is recognised as a whole.

A match becomes one node, with a rule of its own. What differs from the export in any way is left as it
is, and rejected.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, Operand, UnsupportedError, Value, require
from nntrainer_cli.interchange.ir.recurrent import Cell, sweep
from nntrainer_cli.interchange.onnx.reading.batch import BatchAxis
from nntrainer_cli.interchange.onnx.reading.node import Node, Rule
from nntrainer_cli.interchange.onnx.writing.sequences import scan_attributes, scan_step
from nntrainer_cli.interchange.onnx.writing.writer import Writer, reachable
from nntrainer_cli.ops import recurrent_cells as cells
from nntrainer_cli.ops.activation import ACTIVATIONS
from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.tensor import Array

#: An operator, its attributes and its inputs. A word stands for any value, and for the same one wherever it recurs.
_Pattern = str | tuple[Any, ...]
_SHIFTED: _Pattern = ("Sub", {}, "x", ("ReduceMin", {}, "x"))
_RANGE: _Pattern = ("ReduceMax", {}, _SHIFTED)
_MIN_MAX: _Pattern = ("Div", {}, _SHIFTED, ("Where", {}, ("Equal", {}, _RANGE, "zero"), "one", _RANGE))
_SPECTRA = ("STFT", {"onesided": 1}, "x", "hop", "window", "size")
_POWERS = ("ReduceSumSquare", {"axes": [3], "keepdims": 0}, _SPECTRA)
_LOG_MEL: _Pattern = ("Log", {}, ("Add", {}, ("MatMul", {}, _POWERS, "filters"), "epsilon"))
#: By the number of gates: the layer's type, and its cells with the keys that choose them.
_CELLS: dict[int, tuple[str, dict[type[cells.Cell], dict[str, object]]]] = {
    1: ("rnn", {cells.RnnCell: {}}),
    3: ("gru", {cells.GruCell: {}, cells.EarlyResetGruCell: {"reset_after": False}}),
    4: ("lstm", {cells.LstmCell: {}}),
}
_MAX_STEP_NODES = 100


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _matches(name: str, pattern: _Pattern, producers: Mapping[str, NodeProto], found: dict[str, str]) -> bool:
    """`found` gains the value for each word, and for each operator."""
    if isinstance(pattern, str):
        return found.setdefault(pattern, name) == name
    node, (operator, attributes, *inputs) = producers.get(name), pattern
    found[operator] = name
    return (
        node is not None
        and (node.op_type, node.domain, len(node.input)) == (operator, "", len(inputs))
        and _attributes(node) == attributes
        and all(_matches(each, part, producers, found) for each, part in zip(node.input, inputs, strict=True))
    )


def _min_max(node: Node) -> Value:
    require(
        [node.array(1).tolist(), node.array(2).tolist()] == [0, 1], "it works across the samples of a batch"
    )
    return node.value().then(node.name, "input", normalization=True)


def _log_mel(description: str, node: Node) -> Value:
    """The description gives the frequencies in hertz, which the filters alone do not."""
    x, window, filters = node.value(), node.array(2), node.array(4)
    hop, size, epsilon = int(node.number(1, "", 0)), int(node.number(3, "", 0)), node.number(5, "", 0)
    rate, low, high = map(float, description.split())
    length, bands = np.count_nonzero(window) + 1, filters.shape[-1]
    ends = math.log1p(low / 700), math.log1p(high / 700)
    kernel = LogMel(size, int(length), hop, bands, *ends, 700 * size / rate, epsilon)
    require(window.shape == (size,) and filters.shape == (size // 2 + 1, bands), "an STFT of other sizes")
    ours = np.empty(filters.shape)
    kernel.fill_filters(ours)
    is_same = np.allclose(window, kernel.window(), 0, 1e-6) and np.allclose(filters, ours, 0, 1e-6)
    require(is_same and x.shape[2:] == (1,), "an STFT other than that of the layer log_mel")
    node.axis(1)
    rows, samples = x.shape[:2]
    keys: dict[str, object] = {"sample_rate": int(rate), "n_fft": size, "win_length": length}
    keys |= {"hop_length": hop, "n_mels": bands, "f_min": low, "f_max": high, "epsilon": epsilon}
    dims = Dims(rows, kernel.frames(samples), bands)
    return Value.of(IrNode(node.name, "log_mel", (x.layer_as(Dims(rows, 1, samples)),), dims, keys), dims)


def _spelling(
    nodes: Sequence[NodeProto], given: Sequence[str], constants: Mapping[str, Array]
) -> list[object]:
    """The nodes without their names."""
    numbers = {
        name: index for index, name in enumerate([*given, *(n for node in nodes for n in node.output)])
    }

    def operand(name: str) -> object:
        return numbers[name] if name in numbers else (constants[name].dtype, constants[name].tolist())

    return [(node.op_type, node.domain, _attributes(node), [*map(operand, node.input)]) for node in nodes]


def _cell_keys(body: GraphProto, outer: Sequence[str], node: Node) -> tuple[str, dict[str, object]]:
    """The type and keys of the layer whose step is written as this body."""
    unit, width = node.array(3).shape
    kind, variants = _CELLS.get(width // unit, ("", {}))
    constants = {name: node.array(position) for position, name in enumerate(outer, 3) if name}
    require(all(array.size < 8 for name, array in constants.items() if name not in outer[:2]), "")
    expected = _spelling(body.node, [*(each.name for each in body.input), *outer[:2]], constants)
    gates = ACTIVATIONS if kind != "rnn" else ("sigmoid",)
    for (variant, keys), hidden, gate in product(variants.items(), ACTIVATIONS, gates):
        writer, given = Writer({}, (), ()), ["h", "c", "a", "weight", "bias" * bool(outer[1])]
        scan_step(writer, variant(hidden, gate), unit, *given[3:], *given[:3])
        has_same_length = len(writer.nodes) == len(expected)
        if has_same_length and _spelling(writer.nodes, given, writer.initializers) == expected:
            more = {} if kind == "rnn" else {"recurrent_activation": gate}
            return kind, {"hidden_state_activation": hidden, **more, **keys}
    raise UnsupportedError


def _scan(body: GraphProto, outer: Sequence[str], reverse: bool, node: Node) -> list[Value]:
    """The inputs are the projected steps, h, c and `outer`: the matrix, the bias and the body's other constants."""
    kind, keys = _cell_keys(body, outer, node)
    sums, weight, bias = node.value(), node.array(3), node.optional(4)
    dense, (unit, width), steps = sums.layer.source, weight.shape, sums.shape[1]
    require(dense.type == "fully_connected" and sums.shape == (1, steps, dense.dims.width), "")
    require(set(node.batch_axes.values()) <= {BatchAxis()}, "")
    zeros = np.zeros(width, np.float32)
    weights = {"weight_ih": dense.weight("weight"), "weight_hh": weight}
    weights["bias_ih"] = dense.weight("bias") if "bias" in dense.weights else zeros
    weights["bias_hh"] = zeros if bias is None else bias
    needs_c = node.gives(1) or node.gives(3)
    require(not needs_c or (kind == "lstm" and (steps == 1 or not node.gives(3))), "")
    sample = sums.view((1, steps * width))
    state: list[Operand] = [
        node.aligned({0: sample, n: node.operand(n)})[1] for n in (1, 2)[: 1 + (kind == "lstm")]
    ]
    x = Value.of(dense.inputs[0], (steps, dense.inputs[0].dims.width))
    y, last = sweep(node.name, x, Cell(kind, keys, weights), state, reverse, needs_c)
    return [last[0], last[-1], y.view((1, steps, unit)), last[-1].view((1, 1, unit))]


def _whole(node: NodeProto, producers: Mapping[str, NodeProto]) -> tuple[list[str], Rule] | None:
    """The inputs and the rule of the layer that ends in this node."""
    found: dict[str, str] = {}
    if node.op_type == "Div" and _matches(node.output[0], _MIN_MAX, producers, found):
        return [found[word] for word in ("x", "zero", "one")], _min_max
    if node.op_type == "Log" and _matches(node.output[0], _LOG_MEL, producers, found):
        description = producers[found["STFT"]].doc_string
        words = ("x", "hop", "window", "size", "filters", "epsilon")
        return ([found[word] for word in words], partial(_log_mel, description)) if description else None
    if node.op_type != "Scan" or node.domain or (len(node.input), len(node.output)) != (3, 4):
        return None
    attributes = _attributes(node)
    body, reverse = attributes.pop("body"), attributes.get("scan_input_directions") == [1]
    ends = [each.output[0] for each in body.node[-4:]]
    if attributes != scan_attributes(reverse) or ends != [each.name for each in body.output]:
        return None
    if len(body.node) > _MAX_STEP_NODES or len(body.input) != 3 or body.initializer:
        return None
    inner = {"", *(each.name for each in body.input), *(name for each in body.node for name in each.output)}
    first = [*body.node[0].input[1:], ""][:2]
    others = dict.fromkeys(name for each in body.node for name in each.input if name not in {*inner, *first})
    outer = [*first, *others]
    return [node.input[2], *node.input[:2], *outer], partial(_scan, body, outer, reverse)


def whole_layers(graph: GraphProto) -> Iterator[tuple[NodeProto, Rule | None]]:
    """The nodes that the outputs need, each with its own rule if it stands for several."""
    producers = {name: node for node in graph.node for name in node.output}
    nodes, rules = list(graph.node), {}
    for index, node in enumerate(nodes):
        with suppress(ValueError, LookupError, AttributeError):  # a corrupt node is no match
            if whole := _whole(node, producers):
                nodes[index] = helper.make_node(node.op_type, whole[0], node.output, node.name)
                rules[id(nodes[index])] = whole[1]
    for node in reachable(nodes, {info.name for info in graph.output})[0]:
        yield node, rules.get(id(node))
