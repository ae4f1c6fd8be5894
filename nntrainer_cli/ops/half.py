"""Moving values to float16 for storage, and back for arithmetic."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.loss import SCALAR
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class CastToHalf(Kernel):
    """The nearest float16 values, infinite beyond 65504. If `measured`, also the sum of their squares."""

    measured: bool = False
    differentiable = False

    def outputs(self, x: Tensor) -> list[Spec | None]:
        return [Spec(x.shape, np.float16), SCALAR if self.measured else None]

    def run(self, x: Array, halves: Array, squares: Array | None) -> None:
        np.copyto(halves, x)
        if squares is not None:
            squares[0] = sum(np.square(block, dtype=np.float64).sum() for (block,) in blocks(halves))


@dataclass(frozen=True)
class CastFromHalf(Kernel):
    """y = halves * factor, where the factor is a float64 scalar, or None for 1."""

    dtype: str = "float32"
    differentiable = False

    def outputs(self, halves: Tensor, factor: Tensor | None) -> list[Spec]:
        return [Spec(halves.shape, self.dtype)]

    def run(self, halves: Array, factor: Array | None, y: Array) -> None:
        np.copyto(y, halves)
        if factor is not None:
            y *= factor.item()
