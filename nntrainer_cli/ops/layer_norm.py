"""Layer and RMS normalisation of the rows of a matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK, row_blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class LayerNorm(Kernel):
    """(x [rows, n], gamma [n], beta [n]) -> (y, moments): y = gamma * (x - mean) * factor + beta in each row.

    factor = 1 / sqrt(mean((x - mean)^2) + epsilon), and `moments` [rows, 2] holds the mean and the factor.
    Unless `centred`, the mean is taken as 0. gamma and beta may be None.
    """

    epsilon: float
    centred: bool = True
    in_place = ((0, 0),)
    row_wise = True

    def outputs(self, x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> list[Spec]:
        return [x.spec, x.like(x.shape[0], 2)]

    def run(self, x: Array, gamma: Array | None, beta: Array | None, y: Array, moments: Array) -> None:
        for xs, ys, kept in row_blocks(x, y, moments):
            mean, factor = kept[:, :1], kept[:, 1:]
            mean[...] = xs.mean(axis=1, keepdims=True) if self.centred else 0
            np.subtract(xs, mean, out=ys)
            factor[:, 0] = 1 / np.sqrt(np.vecdot(ys, ys) / x.shape[1] + self.epsilon)
            ys *= factor
            if gamma is not None:
                ys *= gamma
            if beta is not None:
                ys += beta

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        x, gamma, beta = call.inputs
        return LayerNormGradient(self.centred, beta is not None).emit(dy, x, call.outputs[1], gamma)


@dataclass(frozen=True)
class LayerNormGradient(Kernel):
    """(dy, x, moments, gamma) -> (dx, dgamma, dbeta).

    With n = (x - mean) * factor and g = dy * gamma: dx = factor * (g - mean(g) - n * mean(g * n)), without
    mean(g) unless `centred`.
    """

    centred: bool = True
    has_beta: bool = True
    in_place = ((0, 0), (0, 1))

    def outputs(self, dy: Tensor, x: Tensor, moments: Tensor, gamma: Tensor | None) -> list[Spec | None]:
        return [x.spec, gamma.spec if gamma else None, x.like(x.shape[1]) if self.has_beta else None]

    def scratch(self, dy: Tensor, x: Tensor, moments: Tensor, gamma: Tensor | None) -> list[Spec]:
        rows, width = x.shape
        return [x.like(min(rows, max(1, BLOCK // width)), width), x.like(width)]

    def run(self, *arrays: Any) -> None:
        dy, x, moments, gamma, dx, dgamma, dbeta, work, column_sums = arrays
        if dbeta is not None:
            np.sum(dy, axis=0, out=dbeta)
        if dgamma is not None:
            dgamma[...] = 0
        for dys, xs, kept, dxs in row_blocks(dy, x, moments, dx):
            mean, factor = kept[:, :1], kept[:, 1:]
            normal = np.subtract(xs, mean, out=work[: len(xs)])
            normal *= factor
            if dgamma is not None:
                dgamma += np.einsum("ij,ij->j", dys, normal, out=column_sums)
            np.multiply(dys, 1 if gamma is None else gamma, out=dxs)
            normal *= np.vecdot(dxs, normal)[:, None] / x.shape[1]
            if self.centred:
                dxs -= dxs.mean(axis=1, keepdims=True)
            dxs -= normal
            dxs *= factor
