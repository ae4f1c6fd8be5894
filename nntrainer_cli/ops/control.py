"""Scalar kernels that steer a step: the total loss, the start of the gradient, clipping, overflow."""

import math
from dataclasses import dataclass

from nntrainer_cli.ops.kernel import KernelWithoutOutputs, Step
from nntrainer_cli.ops.loss import ScalarKernel
from nntrainer_cli.ops.tensor import Array


class LossNotFiniteError(Exception):
    """Ends a step before anything was updated."""


class GradientOverflowError(Exception):
    """Ends a step with scaled gradients before anything was updated."""


class _ControlKernel(ScalarKernel):
    differentiable = False


@dataclass(frozen=True)
class TotalLoss(_ControlKernel):
    """sum(factor * term), after which a `guarded` step goes on only if that is finite."""

    factors: tuple[float, ...]
    guarded: bool
    needs_batch_totals = True
    has_effect = True

    def run(self, *arrays: Array) -> None:
        *terms, total = arrays
        total[0] = value = sum(factor * term.item() for factor, term in zip(self.factors, terms, strict=True))
        if self.guarded and not math.isfinite(value):
            raise LossNotFiniteError


@dataclass(frozen=True)
class LossSeed(_ControlKernel):
    """The derivative of the scaled batch loss with respect to one loss's sum."""

    divisor: float

    def run(self, step: Array, seed: Array) -> None:
        seed[0] = step[Step.LOSS_SCALE] / (self.divisor * step[Step.SAMPLES])


@dataclass(frozen=True)
class RequireFinite(KernelWithoutOutputs):
    """Stop the step unless all the scalars are finite."""

    has_effect = True

    def run(self, *scalars: Array) -> None:
        if not all(math.isfinite(scalar.item()) for scalar in scalars):
            raise GradientOverflowError


@dataclass(frozen=True)
class GradientFactor(_ControlKernel):
    """What takes the loss scale out of a gradient and clips it to a global norm of `limit` (0: no limit).

    The inputs are the step and the sum of squares of each gradient that counts in the norm.
    """

    limit: float

    def run(self, step: Array, *arrays: Array) -> None:
        *squares, factor = arrays
        scale = step[Step.LOSS_SCALE]
        norm = math.sqrt(sum(square.item() for square in squares)) / scale + 1e-6
        factor[0] = (self.limit / norm if 0 < self.limit < norm else 1) / scale
