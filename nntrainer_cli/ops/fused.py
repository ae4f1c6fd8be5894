"""Kernels that do the work of several in one pass over memory. Only compiled engines have them; the kernels
that they join are their reference.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nntrainer_cli.ops.kernel import Kernel, KernelWithoutOutputs
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.tensor import Spec, Tensor
from nntrainer_cli.ops.update import AdamUpdate, SgdUpdate

if TYPE_CHECKING:
    from nntrainer_cli.ops.channels_last import Convolve


@dataclass(frozen=True)
class FusedMatMul(Kernel):
    """y = activation(a @ b + bias + residual) * (gate > 0), where bias, residual and gate may be None."""

    matmul: MatMul
    activation: str = "none"
    in_place = ((0, 3),)
    ignores_zero_rows = True

    def outputs(self, a: Tensor, b: Tensor, *others: Tensor | None) -> list[Spec]:
        return self.matmul.outputs(a, b, None)

    def flops(self, a: Tensor, b: Tensor, *others: Tensor | None) -> int:
        return self.matmul.flops(a, b, None)


@dataclass(frozen=True)
class UpdateFromMatMul(KernelWithoutOutputs):
    """An update whose gradient, a @ b, is never stored. Inputs: a, b, step, weight, two states or None."""

    matmul: MatMul
    update: SgdUpdate | AdamUpdate
    mutates = (3, 4, 5)
    ignores_zero_rows = True

    def flops(self, a: Tensor, b: Tensor, *others: Tensor | None) -> int:
        return self.matmul.flops(a, b, None)


@dataclass(frozen=True)
class Separable(Kernel):
    """Three convolutions in a row: one of one cell, which may be absent, a depthwise one, and another of one cell.

    Inputs: the image; the filter, scale and shift of each convolution; and the residual of the last.
    """

    expand: Convolve | None
    depthwise: Convolve
    project: Convolve
    ignores_zero_rows = True

    def outputs(self, source: Tensor, *others: Tensor | None) -> list[Spec]:
        return self.project.outputs(source)

    def flops(self, *inputs: Tensor | None) -> int:
        return sum(part.flops() for part in (self.expand, self.depthwise, self.project) if part)


@dataclass(frozen=True)
class FusedNormalize(Kernel):
    """relu(`Normalize` + residual), of (x, moments, gamma, beta, residual or None)."""

    axis: int
    epsilon: float
    relu: bool = False
    #: Makes the relu a relu6.
    capped: bool = False
    in_place = ((0, 0), (0, 4))


@dataclass(frozen=True)
class FoldNormalization(Kernel):
    """The scale and shift that add a bias and then normalise, from (mean, variance, gamma, beta, bias)."""

    epsilon: float

    def outputs(self, mean: Tensor, *others: Tensor | None) -> list[Spec]:
        return [mean.spec, mean.spec]
