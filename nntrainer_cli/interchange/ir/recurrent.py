"""Recurrent layers. A sequence is [steps, features], and a state has `unit` values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.ir.node import IrNode, Operand, Value, layer_of, require
from nntrainer_cli.interchange.ir.shapes import cut, join, take
from nntrainer_cli.ops.tensor import Array


@dataclass(frozen=True)
class Cell:
    #: rnn, lstm or gru.
    type: str
    #: Of that layer, but for `unit`.
    keys: dict[str, object]
    weights: dict[str, Array]

    @property
    def unit(self) -> int:
        return len(self.weights["weight_hh"])


def is_zero(state: Sequence[Operand]) -> bool:
    return all(isinstance(part, np.ndarray) and not part.any() for part in state)


def _sequence(name: str, x: Value, cell: Cell, backward: Cell | None = None) -> Value:
    steps, features = x.shape
    keys, weights = {"unit": cell.unit, **cell.keys, "return_sequences": True}, cell.weights
    if backward:
        keys["bidirectional"] = True
        weights = weights | {f"reverse_{role}": array for role, array in backward.weights.items()}
    dims = Dims(1, steps, cell.unit * (2 if backward else 1))
    layer = IrNode(name, cell.type, (x.layer_as(Dims(1, steps, features)),), dims, keys, dict(weights))
    return Value.of(layer, dims[1:])


def both_ways(name: str, x: Value, forward: Cell, backward: Cell) -> Value | None:
    """[steps, 2 unit] from states of zero, if one layer can do that."""
    is_one_layer = forward.type == "lstm" and forward.keys == backward.keys
    return _sequence(name, x, forward, backward) if is_one_layer else None


def _unrolled(name: str, x: Value, cell: Cell, state: Sequence[Operand]) -> tuple[Value, list[Value]]:
    """A layer for each step. All have the first one's weights."""
    steps, features = x.shape
    require(4 * steps < MAX_LAYERS, "a state that enters or leaves so long a sequence")
    dims, keys = Dims(1, 1, cell.unit), {"unit": cell.unit, **cell.keys}
    parts = [layer_of(name, each, dims) for each in state]
    first, rows = None, []
    for step in range(steps):
        row = cut(f"{name}_step", x, 0, step, step + 1).layer_as(Dims(1, 1, features))
        weights = {} if first else cell.weights
        layer = IrNode(name, f"{cell.type}cell", (row, *parts), dims, keys, dict(weights), shares=first)
        first, parts = first or layer, [layer]
        if cell.type == "lstm":
            parts = [
                IrNode(f"{name}_{part}", "identity", (layer,), dims, reads=n) for n, part in enumerate("hc")
            ]
        rows.append(Value.of(parts[0], dims[1:]))
    return join(f"{name}_steps", rows, 0), [Value.of(part, dims[1:]) for part in parts]


def sweep(
    name: str, x: Value, cell: Cell, state: Sequence[Operand], reverse: bool, needs_c: bool
) -> tuple[Value, list[Value]]:
    """h for each step, and the last state: h and, if it `needs_c`, c. Those two are [1, unit]."""
    steps = x.shape[0]
    order = np.arange(steps)[:: -1 if reverse else 1]
    x = take(f"{name}_reversed", x, 0, order)
    if needs_c or not is_zero(state):
        y, last = _unrolled(name, x, cell, state)
    else:
        y = _sequence(name, x, cell)
        last = [cut(f"{name}_last", y, 0, steps - 1, steps)]
    return take(f"{name}_restored", y, 0, order), last
