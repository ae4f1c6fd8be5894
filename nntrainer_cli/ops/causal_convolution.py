"""A short depthwise convolution over the earlier tokens of a stream (see `token_stream`)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.token_stream import get_position, get_slot_state


@dataclass(frozen=True)
class _Convolution(Kernel):
    """`weight` is [width, taps]. Its last tap multiplies the current token, as in PyTorch's `Conv1d`."""

    steps: int = 1

    def iterate_lags(self, positions: Array | None, row: int, weight: Array) -> Iterator[tuple[int, Array]]:
        """Yield the distance to each token that `row` reads, with that tap's column of `weight`."""
        for lag in range(min(weight.shape[1] - 1, get_position(positions, self.steps, row), row) + 1):
            yield lag, weight[:, -1 - lag]


class CausalConvolution(_Convolution):
    """(x [rows, width], weight, bias, positions) -> y, with y[t] = bias + sum of weight[:, -1 - lag] * x[t - lag].

    Tokens before the start of a sample count as zero, and padding gives zeros. `bias` may be None.
    """

    def run(self, x: Array, weight: Array, bias: Array | None, positions: Array | None, y: Array) -> None:
        for row in range(len(x)):
            y[row] = 0 if bias is None or get_position(positions, self.steps, row) < 0 else bias
            for lag, tap in self.iterate_lags(positions, row, weight):
                y[row] += tap * x[row - lag]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, weight, bias, positions = call.inputs
        dx = CausalConvolutionGradient(self.steps)(dy, weight, positions)
        weight_gradient = CausalConvolutionWeightGradient(self.steps, weight.shape[1], bias is not None)
        return [dx, *weight_gradient.emit(dy, x, positions)]


class CausalConvolutionGradient(_Convolution):
    """(dy, weight, positions) -> dx."""

    def run(self, dy: Array, weight: Array, positions: Array | None, dx: Array) -> None:
        dx.fill(0)
        for row in range(len(dy)):
            for lag, tap in self.iterate_lags(positions, row, weight):
                dx[row - lag] += tap * dy[row]


@dataclass(frozen=True)
class CausalConvolutionWeightGradient(_Convolution):
    """(dy, x, positions) -> (dweight, dbias)."""

    taps: int = 1
    has_bias: bool = False

    def outputs(self, dy: Tensor, x: Tensor, positions: Tensor | None) -> list[Spec | None]:
        return [x.like(x.shape[1], self.taps), x.like(x.shape[1]) if self.has_bias else None]

    def run(self, dy: Array, x: Array, positions: Array | None, dweight: Array, dbias: Array | None) -> None:
        dweight.fill(0)
        if dbias is not None:
            dbias.fill(0)
        for row in range(len(dy)):
            for lag, dtap in self.iterate_lags(positions, row, dweight):
                dtap += dy[row] * x[row - lag]
                if dbias is not None and not lag:
                    dbias += dy[row]


@dataclass(frozen=True)
class StatefulCausalConvolution(Kernel):
    """(x, weight, bias, positions, slots, states [slot count, taps - 1, width]) -> y, for generation.

    A slot's state is a ring buffer of its latest inputs: that of position p is in row p % (taps - 1).
    """

    mutates = (5,)

    def run(self, *arrays: Any) -> None:
        x, weight, bias, positions, slots, states, y = arrays
        for row, position in enumerate(positions):
            if position < 0 or (history := get_slot_state(states, slots, row)) is None:
                y[row] = 0
                continue
            np.multiply(weight[:, -1], x[row], out=y[row])
            y[row] += 0 if bias is None else bias
            for lag in range(1, min(len(history), position) + 1):
                y[row] += weight[:, -1 - lag] * history[(position - lag) % len(history)]
            history[position % len(history)] = x[row]
