"""How quantization-aware training sees a weight that will become int8 codes."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor, split_shape

#: Weights are symmetric, so they do not use the code -128.
MAX_WEIGHT_CODE = 127


@dataclass(frozen=True)
class RoundChannels(Kernel):
    """y = w, rounded to multiples of 1/127 of the largest magnitude that has the same index along `axis`.

    The gradient passes unchanged (straight through).
    """

    axis: int

    def scratch(self, w: Tensor) -> list[Spec]:
        return [w.like(1, w.shape[self.axis], 1)]

    def run(self, w: Array, y: Array, scales: Array) -> None:
        w, y = (each.reshape(split_shape(w.shape, self.axis)) for each in (w, y))
        np.abs(w, out=y).max(axis=(0, 2), keepdims=True, out=scales)
        np.maximum(np.divide(scales, MAX_WEIGHT_CODE, out=scales), np.finfo(np.float32).tiny, out=scales)
        np.multiply(np.rint(np.divide(w, scales, out=y), out=y), scales, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [dy]
