"""One step of each recurrent cell, forward and backward, on a few rows.

`sums` [rows, gates * units] comes in as x @ weight_ih + bias and leaves as the gates before activation. The
backward step activates them again, which costs little and suits every activation function.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nntrainer_cli.ops.activation import FUNCTIONS, softmax
from nntrainer_cli.ops.tensor import Array

_Backward = tuple[Any, Any, Any, Any]


def _value(function: str, x: Array) -> Any:
    return softmax(x) if function == "softmax" else FUNCTIONS[function].value(x)


def _derivative(function: str, x: Array, dy: Array) -> Any:
    """The gradient of x, given that of function(x)."""
    y = _value(function, x)
    if function == "softmax":
        return y * (dy - (dy * y).sum(axis=-1, keepdims=True))
    derivative = FUNCTIONS[function].derivative(y if FUNCTIONS[function].derivative_takes_output else x)
    # Without the cast, a matmul would make a float64 copy of the weight.
    return (dy * derivative).astype(x.dtype, copy=False)


@dataclass(frozen=True)
class Cell:
    """`hidden` and `gate` name the activations. `inner` is one more vector kept for the gradient."""

    hidden: str = "tanh"
    gate: str = "sigmoid"

    gates: ClassVar[int] = 1
    keeps_inner: ClassVar[bool] = False
    #: The width, in units, of what the gradient of weight_hh needs beside that of the sums.
    extra_gates: ClassVar[int] = 0

    def forward(self, sums: Array, w: Array, bias: Any, h: Array, c: Array) -> tuple[Any, Any]:
        """Complete `sums` in place; return h' and `inner`. `c` is the step before's `inner`."""
        raise NotImplementedError

    def backward(self, sums: Array, inner: Any, w: Array, h: Any, c: Any, dh: Array, dc: Array) -> _Backward:
        """From the gradients of h' and c', those of the sums, of h and of c, and the extra values."""
        raise NotImplementedError


class RnnCell(Cell):
    """h' = hidden(a + h @ w)."""

    def forward(self, sums: Array, w: Array, bias: Any, h: Array, c: Array) -> tuple[Any, Any]:
        sums += h @ w
        return _value(self.hidden, sums), None

    def backward(self, sums: Array, inner: Any, w: Array, h: Any, c: Any, dh: Array, dc: Array) -> _Backward:
        dsums = _derivative(self.hidden, sums, dh)
        return dsums, dsums @ w.T, dc, None


class LstmCell(Cell):
    """i, f, g, o = a + h @ w; c' = gate(f) c + gate(i) hidden(g); h' = gate(o) hidden(c'). `inner` is c'."""

    gates = 4
    keeps_inner = True

    def forward(self, sums: Array, w: Array, bias: Any, h: Array, c: Array) -> tuple[Any, Any]:
        sums += h @ w
        i, f, g, o = np.split(sums, 4, axis=1)
        c = _value(self.gate, f) * c + _value(self.gate, i) * _value(self.hidden, g)
        return _value(self.gate, o) * _value(self.hidden, c), c

    def backward(self, sums: Array, inner: Any, w: Array, h: Any, c: Any, dh: Array, dc: Array) -> _Backward:
        i, f, g, o = np.split(sums, 4, axis=1)
        dc = dc + _derivative(self.hidden, inner, dh * _value(self.gate, o))
        di = _derivative(self.gate, i, dc * _value(self.hidden, g))
        df = _derivative(self.gate, f, dc * c)
        dg = _derivative(self.hidden, g, dc * _value(self.gate, i))
        do = _derivative(self.gate, o, dh * _value(self.hidden, inner))
        dsums = np.concatenate((di, df, dg, do), axis=1, dtype=w.dtype)
        return dsums, dsums @ w.T, dc * _value(self.gate, f), None


class GruCell(Cell):
    """With b = h @ w + bias: z, r = a + b; g = a_g + gate(r) b_g; h' = gate(z) h + (1 - gate(z)) hidden(g).

    `inner` is b_g, and the extra values are the gradient of b.
    """

    gates = 3
    keeps_inner = True
    extra_gates = 3

    def forward(self, sums: Array, w: Array, bias: Any, h: Array, c: Array) -> tuple[Any, Any]:
        z, r, g = np.split(sums, 3, axis=1)
        bz, br, bg = np.split(h @ w if bias is None else h @ w + bias, 3, axis=1)
        z += bz
        r += br
        g += _value(self.gate, r) * bg
        return _blend(self, z, g, h), bg

    def backward(self, sums: Array, inner: Any, w: Array, h: Any, c: Any, dh: Array, dc: Array) -> _Backward:
        z, r, g = np.split(sums, 3, axis=1)
        dz, dg, dh = _blend_gradient(self, z, g, h, dh)
        dr = _derivative(self.gate, r, dg * inner)
        db = np.concatenate((dz, dr, dg * _value(self.gate, r)), axis=1, dtype=w.dtype)
        return np.concatenate((dz, dr, dg), axis=1), dh + db @ w.T, dc, db


class EarlyResetGruCell(Cell):
    """As `GruCell`, but g = a_g + (gate(r) h) @ w_g. The extra values are gate(r) h."""

    gates = 3
    extra_gates = 1

    def forward(self, sums: Array, w: Array, bias: Any, h: Array, c: Array) -> tuple[Any, Any]:
        z, r, g = np.split(sums, 3, axis=1)
        cut = 2 * len(w)
        sums[:, :cut] += h @ w[:, :cut]
        g += (_value(self.gate, r) * h).astype(w.dtype, copy=False) @ w[:, cut:]
        return _blend(self, z, g, h), None

    def backward(self, sums: Array, inner: Any, w: Array, h: Any, c: Any, dh: Array, dc: Array) -> _Backward:
        z, r, g = np.split(sums, 3, axis=1)
        cut = 2 * len(w)
        dz, dg, dh = _blend_gradient(self, z, g, h, dh)
        reset, dreset_h = _value(self.gate, r), dg @ w[:, cut:].T
        dsums = np.concatenate((dz, _derivative(self.gate, r, dreset_h * h), dg), axis=1)
        return dsums, dh + dreset_h * reset + dsums[:, :cut] @ w[:, :cut].T, dc, reset * h


def _blend(cell: Cell, z: Array, g: Array, h: Array) -> Any:
    update = _value(cell.gate, z)
    return update * h + (1 - update) * _value(cell.hidden, g)


def _blend_gradient(cell: Cell, z: Array, g: Array, h: Array, dy: Array) -> tuple[Any, Any, Any]:
    """The gradients of z, g and h."""
    update = _value(cell.gate, z)
    dz = _derivative(cell.gate, z, dy * (h - _value(cell.hidden, g)))
    return dz, _derivative(cell.hidden, g, dy * (1 - update)), dy * update
