"""Kernels that work on positions in a sequence: sinusoids, and a mixture of logistic distributions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.activation import sigmoid, softmax
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

_MIN_SCALE = 1e-8


@dataclass(frozen=True)
class AddSinusoids(Kernel):
    """y[..., t, j] = x[..., t, j] + (sin for even j, else cos)(t / 10000 ** (2 * (j // 2) / width))."""

    in_place = ((0, 0),)

    def run(self, x: Array, y: Array) -> None:
        steps, width = x.shape[-2:]
        columns = np.arange(width)
        rates = 10000.0 ** (-2 * (columns // 2) / width)
        count = max(1, BLOCK // width)
        for start in range(0, steps, count):
            rows = slice(start, min(start + count, steps))
            angles = np.arange(rows.start, rows.stop)[:, None] * rates
            table = np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(x.dtype)
            np.add(x[..., rows, :], table, out=y[..., rows, :])

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [dy]


class _Mixture:
    """One sample's K logistic distributions, as columns."""

    def __init__(self, projection: Array, state: Array) -> None:
        advance, scale, share = np.split(projection, 3)
        self.advance, self.growth = np.exp(advance), np.exp(scale)
        self.mean, self.scale, self.share = state + self.advance, self.growth + _MIN_SCALE, softmax(share)

    def edges(self, steps: int, length: Array | None) -> Iterator[tuple[slice, Any, Any]]:
        """For runs of the positions up to `length`, their standardised lower and upper edges [run, K]."""
        visible = steps if length is None else int(np.clip(np.nan_to_num(length[0]), 0, steps))
        count = max(1, BLOCK // self.mean.size)
        for start in range(0, visible, count):
            stop = min(start + count, visible)
            positions = np.arange(start, stop + 1, dtype=self.mean.dtype)[:, None]
            edges = (positions + 0.5 - self.mean) / self.scale
            yield slice(start, stop), edges[:-1], edges[1:]


@dataclass(frozen=True)
class LogisticMixture(Kernel):
    """(projection [samples, 3 K], state [samples, K], length [samples, 1] or None) -> (scores, mean).

    With the blocks p, u and w of the projection, mean = state + exp(p), scale = exp(u) + 1e-8 and share =
    softmax(w). scores[:, t - 1] is the mixture's mass from t - 0.5 to t + 0.5, and 0 for t above `length`.
    """

    steps: int

    def outputs(self, projection: Tensor, state: Tensor, length: Tensor | None) -> list[Spec]:
        return [state.like(state.shape[0], self.steps), state.spec]

    def run(self, projection: Array, state: Array, length: Array | None, scores: Array, mean: Array) -> None:
        scores[...] = 0
        for sample in range(len(state)):
            mixture = _Mixture(projection[sample], state[sample])
            mean[sample] = mixture.mean
            for run, lower, upper in mixture.edges(self.steps, None if length is None else length[sample]):
                scores[sample, run] = (sigmoid(upper) - sigmoid(lower)) @ mixture.share

    def gradient(self, call: Call, dscores: Tensor | None, dmean: Tensor | None) -> Gradients:
        return LogisticMixtureGradient().emit(*call.inputs, dscores, dmean)


@dataclass(frozen=True)
class LogisticMixtureGradient(Kernel):
    """(projection, state, length, dscores, dmean) -> (dprojection, dstate); a None gradient is zero."""

    def outputs(self, projection: Tensor, state: Tensor, *_: Tensor | None) -> list[Spec]:
        return [projection.spec, state.spec]

    def run(self, *arrays: Any) -> None:
        projection, state, length, dscores, dmean, dprojection, dstate = arrays
        steps = 0 if dscores is None else dscores.shape[1]
        for sample in range(len(state)):
            mixture = _Mixture(projection[sample], state[sample])
            dshare, by_mean, by_scale = np.zeros((3, state.shape[1]), state.dtype)
            for run, lower, upper in mixture.edges(steps, None if length is None else length[sample]):
                for edge, dmass in ((upper, dscores[sample, run]), (lower, -dscores[sample, run])):
                    below = sigmoid(edge)
                    density = below * (1 - below)
                    dshare += dmass @ below
                    by_mean += dmass @ density
                    by_scale += dmass @ (density * edge)
            factor = -mixture.share / mixture.scale
            dstate[sample] = factor * by_mean + (0 if dmean is None else dmean[sample])
            dadvance, dscale, dlogits = np.split(dprojection[sample], 3)
            dadvance[...] = dstate[sample] * mixture.advance
            dscale[...] = factor * by_scale * mixture.growth
            dlogits[...] = mixture.share * (dshare - dshare @ mixture.share)
