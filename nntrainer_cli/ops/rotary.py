"""Rotary position embeddings, on a stream of tokens as in `ops.causal_attention`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Tensor

#: Rows that the NumPy body takes at once.
_TILE = 16


def compute_base_frequencies(theta: float, rotary_width: int) -> Array:
    frequencies: Array = theta ** (-np.arange(0, rotary_width, 2) / rotary_width)
    return frequencies


@dataclass(frozen=True)
class RotaryEmbedding(Kernel):
    """(x, positions, frequencies, lengths) -> y. Rotates the first R = `rotary_width` columns of each head.

    Columns i and i + R/2 rotate by position * frequency(i), a float32 product as in Transformers, and are multiplied
    by `amplitude`. frequency(i) is frequencies[i] or, if that operand is None, theta ** (-2 i / R).

    With a `short_length`, a text of more tokens takes frequencies[R/2 + i]. `lengths` [rows] has the length of each
    row's text. Without it, a text that has `positions` is one token longer than its rows, since its last token is
    only a label.
    """

    depth: int
    rotary_width: int
    theta: float
    steps: int = 1
    amplitude: float = 1.0
    short_length: int = 0
    #: The whole head is also multiplied by 1 + growth * log(1 + position // growth_span).
    growth: float = 0.0
    growth_span: int = 1
    inverse: bool = False
    in_place = ((0, 0),)

    def _mark_long_texts(self, rows: Array, positions: Array | None, lengths: Array | None) -> Any:
        if not self.short_length:
            return np.zeros(len(rows), bool)
        if lengths is not None:
            return lengths[rows] > self.short_length
        if positions is None:
            return np.full(len(rows), self.steps > self.short_length)
        probes = rows - positions[rows] + self.short_length - 1
        return (probes < len(positions)) & (positions.take(probes, mode="clip") == self.short_length - 1)

    def run(self, *arrays: Any) -> None:
        x, positions, frequencies, lengths, y = arrays
        half = self.rotary_width // 2
        if frequencies is None:
            frequencies = compute_base_frequencies(self.theta, self.rotary_width)
        tables = frequencies.astype(np.float32).reshape(-1, 1, half) * (-1 if self.inverse else 1)
        for start in range(0, len(x), _TILE):
            rows = np.arange(start, min(start + _TILE, len(x)))
            own_positions = (rows % self.steps if positions is None else positions[rows]).reshape(-1, 1, 1)
            own_tables = tables[self._mark_long_texts(rows, positions, lengths).astype(int)]
            angles = (own_positions.astype(np.float32) * own_tables).astype(x.dtype)
            gains = (1 + self.growth * np.log1p(own_positions.clip(0) // self.growth_span)).astype(x.dtype)
            cosines, sines = (self.amplitude * gains * function(angles) for function in (np.cos, np.sin))
            source, target = (
                each[start : start + _TILE].reshape(len(rows), -1, self.depth) for each in (x, y)
            )
            a, b = source[..., :half], source[..., half : 2 * half]
            target[..., :half], target[..., half : 2 * half] = (
                a * cosines - b * sines,
                b * cosines + a * sines,
            )
            target[..., 2 * half :] = source[..., 2 * half :] * gains

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [replace(self, inverse=not self.inverse)(dy, *call.inputs[1:])]
