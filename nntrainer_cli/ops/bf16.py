"""Rounding the operands of a matmul to bfloat16, for `compute_type = BF16`. They are still held as floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.window import Window

_MIN_CHANNELS = 16


def round_to_bf16(x: Array, y: Array) -> Array:
    """Fill y, which may be x, with the nearest bfloat16 values, ties to even. Returns y."""
    for xs, ys in blocks(x, y):
        bits = xs.astype(np.float32).view(np.uint32)
        bits += 0x7FFF + (bits >> 16 & 1)
        bits &= 0xFFFF0000
        ys[...] = np.where(np.isnan(xs), xs, bits.view(np.float32))
    return y


def convolution_gains(window: Window, channels: int, filters: int, groups: int, transposed: bool) -> bool:
    """Whether a convolution is fastest as one plain matmul, which is what the BF16 instructions speed up.

    It is not where few channels meet, where a stride would leave most terms zero, or where Winograd's method applies.
    """
    if groups > 1 or min(channels, filters) < _MIN_CHANNELS:
        return False
    if window.stride != (1, 1):
        return not transposed
    return (window.size, window.dilation) != ((3, 3), (1, 1))


@dataclass(frozen=True)
class OfRounded(Kernel):
    """The NumPy body of `matmul`, on rounded copies of its first two inputs."""

    matmul: Kernel

    @property
    def name(self) -> str:
        return self.matmul.name

    def outputs(self, *inputs: Tensor | None) -> Sequence[Spec | None]:
        return self.matmul.outputs(*inputs)

    def scratch(self, a: Tensor, b: Tensor, *others: Tensor | None) -> list[Spec]:
        return [*self.matmul.scratch(a, b, *others), a.spec, b.spec]

    def flops(self, *inputs: Tensor | None) -> int:
        return self.matmul.flops(*inputs)

    def run(self, *arrays: Any) -> None:
        a, b, *others, rounded_a, rounded_b = arrays
        self.matmul.run(round_to_bf16(a, rounded_a), round_to_bf16(b, rounded_b), *others)
