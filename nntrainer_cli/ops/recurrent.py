"""A recurrent cell run over a whole sequence, and zoneout.

The products that do not depend on the step before (with the input, and for the gradients of the weights) are
ordinary `MatMul` calls over all steps at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK, row_blocks
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.linear import ColumnSum, MatMul
from nntrainer_cli.ops.random import Noise
from nntrainer_cli.ops.recurrent_cells import Cell, EarlyResetGruCell, LstmCell
from nntrainer_cli.ops.shape import concat, split
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class _Sweep(Kernel):
    """The settings of both directions. `dropout` acts on each h', as output and as the next state."""

    cell: Cell
    reverse: bool = False
    dropout: Dropout | None = None
    ignores_zero_rows = True

    def times(self, steps: int) -> range:
        return range(steps)[:: -1 if self.reverse else 1]

    def groups(self, sums: Array) -> Iterator[slice]:
        """Samples do not meet, so they go a few at a time and the temporaries stay small."""
        count = max(1, BLOCK // sums.shape[2])
        return (slice(start, min(start + count, len(sums))) for start in range(0, len(sums), count))

    def drop(self, values: Array, step: Any, sums: Array, rows: slice, time: int) -> Any:
        if self.dropout is None:
            return values
        samples, steps, units = len(sums), sums.shape[1], values.shape[1]
        starts = ((sample * steps + time) * units for sample in range(samples)[rows])
        masks = np.array([self.dropout.get_mask(step, samples * steps * units, at, units) for at in starts])
        return values * (masks * self.dropout.scale).astype(values.dtype)


@dataclass(frozen=True)
class Recurrence(_Sweep):
    """(a, w, bias, h0, c0, step) -> (h, inner, sums); see `Cell`. For an LSTM, `inner` is c.

    a and sums are [samples, steps, gates * units], w [units, gates * units], h and inner [samples, steps,
    units]. h0 and c0 are [samples, units], or None for zeros. Only a `GruCell` takes a bias, and only
    dropout needs `step`.
    """

    #: If not 0, w is stored in panels of so many columns.
    panel: int = 0
    in_place = ((2, 0),)

    @property
    def panel_axis(self) -> int | None:
        return None if isinstance(self.cell, EarlyResetGruCell) else 1

    def outputs(self, a: Tensor, w: Tensor, *_: Tensor | None) -> list[Spec | None]:
        states = a.like(*a.shape[:2], w.shape[0])
        return [states, states if self.cell.keeps_inner else None, a.spec]

    def flops(self, a: Tensor, w: Tensor, *_: Tensor | None) -> int:
        return 2 * a.size * w.shape[0]

    def run(
        self, a: Array, w: Array, bias: Any, h0: Any, c0: Any, step: Any, h: Array, inner: Any, sums: Array
    ) -> None:
        np.copyto(sums, a)
        for rows in self.groups(a):
            zeros = np.zeros_like(h[rows, 0])
            state, c = (zeros if given is None else given[rows] for given in (h0, c0))
            for time in self.times(a.shape[1]):
                state, c = self.cell.forward(sums[rows, time], w, bias, state, c)
                h[rows, time] = self.drop(state, step, a, rows, time)
                state = h[rows, time]
                if inner is not None:
                    inner[rows, time] = c

    def gradient(self, call: Call, dh: Tensor | None, dc: Tensor | None, _: None) -> Gradients:
        _, w, bias, h0, c0, step = call.inputs
        h, inner, sums = call.outputs
        units = w.shape[0]
        before = h0.reshape(*h.shape) if h0 and h.shape[1] == 1 else Delay(self.reverse)(h, h0)
        backward = RecurrenceGradient(self.cell, self.reverse, self.dropout, starts=h0 is not None)
        blends = self.cell.extra_gates > 0
        da, extra, dh0, dc0 = backward.emit(dh, dc, sums, inner, w, before if blends else None, c0, step)

        def weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
            return MatMul(transpose_a=True)(x.reshape(-1, units), dy.reshape(-1, dy.shape[2]), None)

        if isinstance(self.cell, EarlyResetGruCell):
            gates, candidate = split(da, 2, (2 * units, units))
            dw = concat([weight_gradient(before, gates), weight_gradient(extra, candidate)], 1)
            return da, dw, None, dh0, dc0
        db = extra or da
        dbias = bias and ColumnSum()(db.reshape(-1, w.shape[1]))
        return da, weight_gradient(before, db), dbias, dh0, dc0


@dataclass(frozen=True)
class RecurrenceGradient(_Sweep):
    """(dh, dc, sums, inner, w, before, c0, step) -> (da, extra, dh0, dc0), from the last step to the first.

    dh or dc may be None for zeros. `before` holds the h that each step started from; only a GRU needs it.
    """

    #: Whether the sequence starts from a given state, which then gets its gradient.
    starts: bool = False
    in_place = ((0, 2),)

    def outputs(self, dh: Any, dc: Any, sums: Tensor, inner: Any, w: Tensor, *_: Any) -> list[Spec | None]:
        samples, steps, units = *sums.shape[:2], w.shape[0]
        extra = sums.like(samples, steps, self.cell.extra_gates * units) if self.cell.extra_gates else None
        start = sums.like(samples, units) if self.starts else None
        return [sums.spec, extra, start, start if isinstance(self.cell, LstmCell) else None]

    def flops(self, dh: Any, dc: Any, sums: Tensor, inner: Any, w: Tensor, *_: Any) -> int:
        return 2 * sums.size * w.shape[0]

    def run(self, *arrays: Any) -> None:
        dh, dc, sums, inner, w, before, c0, step, da, extra, dh0, dc0 = arrays
        times = self.times(sums.shape[1])
        for rows in self.groups(sums):
            dstate = dcell = zeros = np.zeros_like(sums[rows, 0, : len(w)])
            for time in reversed(times):
                dstate = self.drop(dstate + _at(dh, rows, time, zeros), step, sums, rows, time)
                dcell = dcell + _at(dc, rows, time, zeros)
                if time != times[0]:
                    c = _at(inner, rows, time - times.step, zeros)
                else:
                    c = zeros if c0 is None else c0[rows]
                kept, h = _at(inner, rows, time, zeros), _at(before, rows, time, zeros)
                da[rows, time], dstate, dcell, more = self.cell.backward(
                    sums[rows, time], kept, w, h, c, dstate, dcell
                )
                if extra is not None:
                    extra[rows, time] = more
            for start, gradient in ((dh0, dstate), (dc0, dcell)):
                if start is not None:
                    start[rows] = gradient


def _at(sequence: Array | None, rows: slice, time: int, otherwise: Array) -> Array:
    return otherwise if sequence is None else sequence[rows, time]


@dataclass(frozen=True)
class Delay(Kernel):
    """y[:, t] = h[:, t - 1] (t + 1 in reverse), and h0 or zeros where there is no such step."""

    reverse: bool = False
    in_place = ((0, 0),)

    def run(self, h: Array, h0: Array | None, y: Array) -> None:
        if self.reverse:
            h, y = h[:, ::-1], y[:, ::-1]
        for time in range(h.shape[1] - 1, 0, -1):
            for sample in range(len(h)):  # row by row, or NumPy would copy what might overlap
                y[sample, time] = h[sample, time - 1]
        y[:, 0] = 0 if h0 is None else h0


@dataclass(frozen=True)
class Zoneout(Kernel):
    """y = m * new + (1 - m) * old, where None stands for zeros.

    m is row `row` of `masks` for every sample. Without `masks`, each element's m is 0 with probability
    `rate`.
    """

    rate: float
    noise: Noise
    row: int = 0
    in_place = ((0, 0), (0, 1))

    def outputs(self, new: Any, old: Any, masks: Tensor | None, step: Tensor) -> list[Spec]:
        return [(new or old).spec]

    def run(self, new: Array | None, old: Array | None, masks: Array | None, step: Array, y: Array) -> None:
        start = 0
        for ys, news, olds in row_blocks(y, new, old):
            if masks is None:
                drawn = self.noise.uniform(step, y.size, start, ys.size).reshape(ys.shape)
                mask = (drawn >= np.float32(self.rate)).astype(y.dtype)
            else:
                mask = masks[self.row]
            ys[...] = (0 if news is None else mask * news) + (0 if olds is None else (1 - mask) * olds)
            start += ys.size

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return self(dy, None, *call.inputs[2:]), self(None, dy, *call.inputs[2:])
