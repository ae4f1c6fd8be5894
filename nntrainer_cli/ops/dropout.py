"""Dropout. The mask is drawn again for the gradient, so none is stored."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK, blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.random import Noise
from nntrainer_cli.ops.tensor import Array, Tensor

#: NNTrainer treats rates up to this as no dropout.
MIN_RATE = 0.001


@dataclass(frozen=True)
class Dropout(Kernel):
    """y = x / (1 - rate) where the element's uniform number is at least float32(rate), else x * 0."""

    rate: float
    noise: Noise
    in_place = ((0, 0),)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def get_mask(self, step: Array, size: int, start: int, count: int) -> Array:
        """Which of the elements `start` to `start + count` are kept, in a tensor of `size` elements."""
        mask: Array = self.noise.uniform(step, size, start, count) >= np.float32(self.rate)
        return mask

    def run(self, x: Array, step: Array, y: Array) -> None:
        for index, (xs, ys) in enumerate(blocks(x, y)):
            keep = self.get_mask(step, x.size, index * BLOCK, xs.size)
            np.multiply(xs, keep * x.dtype.type(self.scale), out=ys)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [self(dy, call.inputs[1])]


def create_dropout(rate: float, noise: Noise, training: bool) -> Dropout | None:
    """None if it would change nothing."""
    return Dropout(rate, noise) if training and rate > MIN_RATE else None
