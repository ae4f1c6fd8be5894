"""Batch normalisation, split where processes that share a batch must add up their sums.

`axis` is the axis that is kept, of length C. Moments are float64 [3, C]: count, sum and sum of squares.
"""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, KernelWithoutOutputs
from nntrainer_cli.ops.tensor import Array, Spec, Tensor, split_shape


def _grouped(x: Array, axis: int) -> Array:
    """View as [before, C, after]."""
    return x.reshape(split_shape(x.shape, axis))


def _column(values: Array, like: Array) -> Array:
    return values.astype(like.dtype)[:, None]


def mean_and_variance(moments: Array) -> tuple[Array, Array]:
    """The variance is the biased one."""
    mean = moments[1] / moments[0]
    return mean, np.maximum(moments[2] / moments[0] - mean * mean, 0)


@dataclass(frozen=True)
class Moments(Kernel):
    """The moments of a batch. `Normalize` accounts for their part in the gradient."""

    axis: int
    differentiable = False
    batch_sums = (0,)

    def outputs(self, x: Tensor) -> list[Spec]:
        return [Spec((3, x.shape[self.axis]), np.float64)]

    def run(self, x: Array, moments: Array) -> None:
        x = _grouped(x, self.axis)
        moments[0] = x.shape[0] * x.shape[2]
        np.sum(x, axis=(0, 2), dtype=np.float64, out=moments[1])
        np.einsum("bca,bca->c", x, x, dtype=np.float64, out=moments[2])


@dataclass(frozen=True)
class StoredMoments(Kernel):
    """The moments that have a given mean and variance."""

    differentiable = False

    def outputs(self, mean: Tensor, variance: Tensor) -> list[Spec]:
        return [Spec((3, mean.size), np.float64)]

    def run(self, mean: Array, variance: Array, moments: Array) -> None:
        moments[0], moments[1] = 1, mean
        moments[2] = variance + moments[1] ** 2


@dataclass(frozen=True)
class UpdateMoving(KernelWithoutOutputs):
    """moving = momentum * moving + (1 - momentum) * the batch's value, for the mean and the variance."""

    momentum: float
    mutates = (1, 2)

    def run(self, moments: Array, mean: Array, variance: Array) -> None:
        for moving, value in zip((mean, variance), mean_and_variance(moments), strict=True):
            moving[...] = self.momentum * moving + (1 - self.momentum) * value


@dataclass(frozen=True)
class Normalize(Kernel):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta. `of_batch`: the moments are those of x."""

    axis: int
    epsilon: float
    of_batch: bool
    in_place = ((0, 0),)

    def run(self, x: Array, moments: Array, gamma: Array, beta: Array, y: Array) -> None:
        mean, variance = mean_and_variance(moments)
        y = _grouped(y, self.axis)
        np.subtract(_grouped(x, self.axis), _column(mean, x), out=y)
        y *= _column(gamma / np.sqrt(variance + self.epsilon), x)
        y += beta[:, None]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, moments, gamma, _ = call.inputs
        dgamma, dbeta, sums = NormalizeSums(self.axis, self.epsilon).emit(dy, x, moments)
        through_moments = (x, sums) if self.of_batch else (None, None)
        dx = NormalizeGradient(self.axis, self.epsilon)(dy, moments, gamma, *through_moments)
        return dx, None, dgamma, dbeta


@dataclass(frozen=True)
class NormalizeSums(Kernel):
    """dgamma = sum(dy * normalised x) and dbeta = sum(dy), then both again as float64 [2, C].

    The third output is added up over processes for `NormalizeGradient`; the first two stay this process's
    share, as every weight gradient does until its own reduction.
    """

    axis: int
    epsilon: float
    batch_sums = (2,)

    def outputs(self, dy: Tensor, x: Tensor, moments: Tensor) -> list[Spec]:
        channels = x.shape[self.axis]
        return [x.like(channels), x.like(channels), Spec((2, channels), np.float64)]

    def run(self, dy: Array, x: Array, moments: Array, dgamma: Array, dbeta: Array, sums: Array) -> None:
        mean, variance = mean_and_variance(moments)
        dy, x = _grouped(dy, self.axis), _grouped(x, self.axis)
        np.einsum("bca,bca->c", dy, x, dtype=np.float64, out=sums[0])
        np.sum(dy, axis=(0, 2), dtype=np.float64, out=sums[1])
        sums[0] = (sums[0] - mean * sums[1]) / np.sqrt(variance + self.epsilon)
        dgamma[...], dbeta[...] = sums


@dataclass(frozen=True)
class NormalizeGradient(Kernel):
    """dx = gamma / deviation * (dy - (sums[1] + normalised x * sums[0]) / count).

    With fixed moments, `x` and `sums` are None and only the first term remains.
    """

    axis: int
    epsilon: float
    in_place = ((0, 0), (0, 3))

    def scratch(self, dy: Tensor, *others: Tensor | None) -> list[Spec]:
        return [dy.spec if others[2] is not None else dy.like(0)]

    def run(
        self, dy: Array, moments: Array, gamma: Array, x: Array | None, sums: Array, dx: Array, work: Array
    ) -> None:
        mean, variance = mean_and_variance(moments)
        deviation = np.sqrt(variance + self.epsilon)
        dy, dx = _grouped(dy, self.axis), _grouped(dx, self.axis)
        if x is not None:
            work = _grouped(work, self.axis)
            np.subtract(_grouped(x, self.axis), _column(mean, dy), out=work)
            work *= _column(sums[0] / (moments[0] * deviation), dy)
            work += _column(sums[1] / moments[0], dy)
            dy = np.subtract(dy, work, out=work)
        np.multiply(dy, _column(gamma / deviation, dy), out=dx)
