"""The loss of direct preference optimization (DPO), on the scores of packed tokens.

Both kernels take `scores` [m, 2] from the last `Score`, `members` [m] and float64 `offsets` [m]. A row's member is
twice the number of its pair, plus 1 in the rejected sequence, or -1 for padding. A pair's rows are adjacent, and its
first row has its offset, which stands for the reference and for a sequence that is in another micro-batch:

    margin = beta * (log p(chosen rows) - log p(rejected rows) + offset)
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.loss import SCALAR
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


def sum_log_ratios(scores: Array, members: Array) -> Iterator[tuple[slice, float]]:
    """Yield the rows of each pair, and log p(chosen rows) - log p(rejected rows)."""
    starts = (np.flatnonzero(np.diff(members >> 1)) + 1).tolist()
    for start, stop in pairwise((0, *starts, len(members))):
        if members[start] >= 0:
            log_probabilities = scores[start:stop, 1].astype(np.float64) - scores[start:stop, 0]
            yield slice(start, stop), float((log_probabilities * _get_signs(members[start:stop])).sum())


def _get_signs(members: Array) -> Array:
    return 1 - 2 * (members & 1)


def _softplus(x: float) -> float:
    return max(x, 0) + math.log1p(math.exp(-abs(x)))


@dataclass(frozen=True)
class PreferenceLoss(Kernel):
    """(scores, members, offsets) -> the sums over the pairs of -log sigmoid(margin), of margin > 0, and of margin."""

    beta: float
    batch_sums = (0, 1, 2)

    def outputs(self, *inputs: Tensor) -> list[Spec]:
        return [SCALAR] * 3

    def run(self, *arrays: Array) -> None:
        scores, members, offsets, total, correct, margin_sum = arrays
        margins = [
            self.beta * (ratio + offsets[rows.start]) for rows, ratio in sum_log_ratios(scores, members)
        ]
        total[0] = sum(_softplus(-margin) for margin in margins)
        correct[0], margin_sum[0] = sum(margin > 0 for margin in margins), sum(margins)

    def gradient(self, call: Call, dtotal: Tensor, *_: None) -> Gradients:
        return [PreferenceLossGradient(self.beta)(*call.inputs, dtotal)]


@dataclass(frozen=True)
class PreferenceLossGradient(Kernel):
    """(scores, members, offsets, dtotal) -> (g, -g) in chosen rows and (-g, g) in rejected ones.

    g = dtotal * beta * sigmoid(-margin). Padding gives zeros.
    """

    beta: float
    needs_exact_inputs = True

    def run(self, scores: Array, members: Array, offsets: Array, dtotal: Array, dscores: Array) -> None:
        dscores.fill(0)
        for rows, ratio in sum_log_ratios(scores, members):
            weight = dtotal[0] * self.beta * math.exp(-_softplus(self.beta * (ratio + offsets[rows.start])))
            dscores[rows, 0] = weight * _get_signs(members[rows])
            dscores[rows, 1] = -dscores[rows, 0]
