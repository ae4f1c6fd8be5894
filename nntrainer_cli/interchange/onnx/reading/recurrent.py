"""RNN, LSTM and GRU."""

import numpy as np

from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.ir.recurrent import Cell, both_ways, is_zero, sweep
from nntrainer_cli.interchange.ir.shapes import cut, join
from nntrainer_cli.interchange.onnx.reading.batch import DIFFERS, BatchAxis, sample_of
from nntrainer_cli.interchange.onnx.reading.node import Node, converts
from nntrainer_cli.ops.tensor import Array

#: ONNX's gates in our order, and its usual activations.
_OPERATORS = {
    "RNN": ([0], [b"Tanh"]),
    "LSTM": ([0, 2, 3, 1], [b"Sigmoid", b"Tanh", b"Tanh"]),
    "GRU": ([0, 1, 2], [b"Sigmoid", b"Tanh"]),
}
#: Those that have no parameter.
_ACTIVATIONS = ("tanh", "sigmoid", "relu", "softplus")
_REVERSED = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}


def _keys(node: Node, direction: int) -> dict[str, object]:
    usual = _OPERATORS[node.operator][1]
    given = node.get("activations", usual * 2)[direction * len(usual) :][: len(usual)]
    names = [name.decode(errors="replace").lower() for name in given]
    if len(names) < len(usual):
        raise ValueError("it names too few activations")
    for name in names:
        require(name in _ACTIVATIONS, f"the activation {name}")
    require(len(set(names[1:])) < 2, "different activations for the candidate and the state")
    keys: dict[str, object] = {"hidden_state_activation": names[-1]} if names[-1] != "tanh" else {}
    if len(names) > 1 and names[0] != "sigmoid":
        keys["recurrent_activation"] = names[0]
    if node.operator == "GRU" and not node.get("linear_before_reset"):
        keys["reset_after"] = False
    return keys


def _cell(node: Node, direction: int, directions: int) -> Cell:
    order, inputs, hidden, bias = _OPERATORS[node.operator][0], node.array(1), node.array(2), node.optional(3)
    unit = node.get("hidden_size", hidden.shape[-1])
    rows = (directions, len(order) * unit)
    if inputs.shape != (*rows, node.value().shape[-1]) or hidden.shape != (*rows, unit):
        raise ValueError(f"weights of shapes {inputs.shape} and {hidden.shape} do not fit {unit} units")

    def ours(array: Array) -> Array:
        return np.asarray(array.reshape(len(order), unit, -1)[order].reshape(array.shape).T)

    keys = _keys(node, direction)
    weights = {"weight_ih": ours(inputs[direction]), "weight_hh": ours(hidden[direction])}
    if bias is None:
        keys["disable_bias"] = True
    else:
        weights["bias_ih"], weights["bias_hh"] = map(ours, bias.reshape(directions, 2, rows[1])[direction])
    return Cell(node.operator.lower(), keys, weights)


def _states(node: Node, batch_axis: BatchAxis, directions: int, unit: int) -> list[list[Operand]]:
    """For each direction: h and, for an LSTM, c."""
    states: list[list[Operand]] = [[] for _ in range(directions)]
    for position in (5, 6) if node.operator == "LSTM" else (5,):
        given = node.inputs[position] if position < len(node.inputs) else None
        if isinstance(given, Value):
            require(node.batch_axes.get(position, batch_axis) == batch_axis, DIFFERS)
            rows = given.view((directions, unit))
            parts: list[Operand] = [cut(f"{node.name}_state", rows, 0, n, n + 1) for n in range(directions)]
        else:
            array = (
                np.zeros((directions, unit)) if given is None else sample_of(given, batch_axis, node.batch)
            )
            parts = list(array.reshape(directions, unit))
        for state, part in zip(states, parts, strict=True):
            state.append(part)
    return states


def _steps(node: Node, batch_axis: BatchAxis) -> Value:
    """The input as [steps, features]."""
    x = node.value()
    if len(x.shape) != 3:
        raise ValueError(f"its input has {len(x.shape)} axes")
    is_batch = node.batch_axes.get(0, batch_axis) == batch_axis and x.shape[batch_axis.axis] == 1
    require(is_batch, "its sequences are not the samples; export the model with the batch first")
    steps, lengths = x.shape[1 - batch_axis.axis], node.optional(4)
    require(lengths is None or (lengths == steps).all(), "sequences of different lengths")
    return x.view((steps, x.shape[2]))


@converts(*_OPERATORS)
def _recurrence(node: Node) -> list[Value]:
    name, way, batch_first = node.name, node.get("direction"), bool(node.get("layout"))
    if way not in _REVERSED:
        raise ValueError(f"direction = {way.decode(errors='replace')}")
    node.accept("output_sequence")  # says only whether the first output may be left out
    peepholes, batch_axis, count = node.optional(7), BatchAxis(1 - batch_first), len(_REVERSED[way])
    require(peepholes is None or not peepholes.any(), "peepholes")
    x, cells = _steps(node, batch_axis), [_cell(node, direction, count) for direction in range(count)]
    steps, unit, needs_c = x.shape[0], cells[0].unit, node.gives(2)
    states = _states(node, batch_axis, count, unit)
    y = both_ways(name, x, *cells) if count == 2 and not needs_c and all(map(is_zero, states)) else None
    if y:
        ends = [cut(f"{name}_last", y, 0, step, step + 1) for step in (steps - 1, 0)]
        lasts = [[cut(f"{name}_last", end, 1, n * unit, (n + 1) * unit)] for n, end in enumerate(ends)]
    else:
        sweeps = [
            sweep(name + "_reverse" * reverse, x, cell, state, reverse, needs_c)
            for cell, state, reverse in zip(cells, states, _REVERSED[way], strict=True)
        ]
        y, lasts = join(f"{name}_both", [each[0] for each in sweeps], 1), [each[1] for each in sweeps]
    node.output_batch_axes = [BatchAxis(0 if batch_first else 2), batch_axis]
    shape = (1, count, unit) if batch_first else (count, 1, unit)
    finals = [
        join(f"{name}_state", [last[part] for last in lasts], 0).view(shape) for part in range(1 + needs_c)
    ]
    return [y.view((1, steps, count, unit) if batch_first else (steps, count, 1, unit)), *finals]
