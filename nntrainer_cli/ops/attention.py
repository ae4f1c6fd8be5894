"""Dot-product attention, and the work on a tile of queries that `ops.causal_attention` shares.

Sequences are [samples, steps, heads * depth], with head j in the j-th block of columns, so that projections
need no transposing. Scores and weights are [samples, heads, queries, keys].
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.ops.activation import SoftmaxGradient
from nntrainer_cli.ops.arithmetic import sum_to
from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Trace
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: Queries whose scores the NumPy bodies hold at once.
_TILE = 32
#: The keys that a query sees: from the first number up to but not including the second.
Span = tuple[int, int]


def as_sequences(x: Tensor) -> Tensor:
    """[samples, steps, width]; channels count as samples."""
    return x.reshape(-1, *x.shape[-2:])


def _by_head(x: Array, heads: int) -> Array:
    """A view [samples, heads, steps, depth]."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def _tiles(samples: int, heads: int, queries: int) -> Iterator[tuple[int, int, slice]]:
    for sample, head in np.ndindex(samples, heads):
        for start in range(0, queries, _TILE):
            yield sample, head, slice(start, min(start + _TILE, queries))


def _get_key_spans(rows: slice, causal: bool) -> list[Span]:
    return [(0, query + 1) for query in range(rows.start, rows.stop)] if causal else []


def _apply_softmax(scores: Array, key_spans: Sequence[Span]) -> None:
    """In place. If there are `key_spans`, each row sees only its own. A row that sees no key becomes zeros."""
    for row, (start, stop) in zip(scores, key_spans, strict=False):
        row[: max(start, 0)] = row[max(stop, 0) :] = -np.inf
    peak = scores.max(axis=1, keepdims=True)
    scores -= np.where(peak == -np.inf, 0, peak)
    total = np.exp(scores, out=scores).sum(axis=1, keepdims=True)
    scores /= np.where(total == 0, 1, total)


def _multiply(a: Array, b: Array, work: Array) -> Array:
    """a @ b, at the start of `work`."""
    product: Array = np.matmul(a, b, out=work.reshape(-1)[: len(a) * b.shape[1]].reshape(len(a), -1))
    return product


def apply_softcap(logits: Array, softcap: float, derivatives: Array | None = None) -> None:
    """Replace `logits` by softcap * tanh(logits / softcap). The start of the flat `derivatives` gets 1 - tanh²."""
    logits /= softcap
    np.tanh(logits, out=logits)
    if derivatives is not None:
        squares = np.square(logits, out=derivatives[: logits.size].reshape(logits.shape))
        np.subtract(1, squares, out=squares)
    logits *= softcap


def compute_tile_weights(
    q: Array,
    k: Array,
    scale: float,
    mask: Array | None,
    key_spans: Sequence[Span],
    work: Array,
    softcap: float = 0.0,
    softcap_derivatives: Array | None = None,
) -> Array:
    """softmax(scale * q @ k.T + mask), in `work`, for some queries of one head. See also `apply_softcap`."""
    scores = _multiply(q, k.T, work)
    scores *= scale
    if softcap:
        apply_softcap(scores, softcap, softcap_derivatives)
    if mask is not None:
        scores += mask
    _apply_softmax(scores, key_spans)
    return scores


def backpropagate_tile(
    weights: Array,
    scale: float,
    inputs: Sequence[Array],
    gradients: Sequence[Array],
    work: Sequence[Array],
    drop: Callable[[Array], None] = lambda weights: None,
    softcap_derivatives: Array | None = None,
) -> None:
    """From a tile's `weights` and its `inputs` (dy, q, k, v), write dq and add to dk and dv, the `gradients`.

    `work` is scratch of the sizes of weights, dk and dv. `drop` applies the tile's dropout in place. dq may be q.
    """
    dy, q, k, v = inputs
    dq, dk, dv = gradients
    dscores = _multiply(dy, v.T, work[0])
    drop(dscores)
    dscores -= np.vecdot(dscores, weights)[:, None]
    dscores *= weights
    dscores *= scale
    if softcap_derivatives is not None:
        dscores *= softcap_derivatives[: dscores.size].reshape(dscores.shape)
    drop(weights)
    dk += _multiply(dscores.T, q, work[1])
    dv += _multiply(weights.T, dy, work[2])
    np.matmul(dscores, k, out=dq)


@dataclass(frozen=True)
class HeadScores(Kernel):
    """scores = scale * q @ k.T for each head."""

    heads: int
    scale: float = 1.0

    def outputs(self, q: Tensor, k: Tensor) -> list[Spec]:
        return [q.like(q.shape[0], self.heads, q.shape[1], k.shape[1])]

    def sizes(self, q: Tensor, k: Tensor) -> tuple[int, int, int]:
        """m, n and k of one head's matmul."""
        return q.shape[1], k.shape[1], q.shape[2] // self.heads

    def flops(self, q: Tensor, k: Tensor) -> int:
        return 2 * q.size * k.shape[1]

    def run(self, q: Array, k: Array, scores: Array) -> None:
        np.matmul(_by_head(q, self.heads), _by_head(k, self.heads).mT, out=scores)
        scores *= self.scale

    def gradient(self, call: Call, dscores: Tensor) -> Gradients:
        q, k = call.inputs
        return HeadMix(self.scale)(dscores, k), HeadMix(self.scale, transposed=True)(dscores, q)


@dataclass(frozen=True)
class HeadMix(Kernel):
    """y = scale * weights @ v for each head, or with the weights transposed."""

    scale: float = 1.0
    transposed: bool = False

    def sizes(self, weights: Tensor, v: Tensor) -> tuple[int, int, int]:
        """m, n and k of one head's matmul."""
        return weights.shape[3 if self.transposed else 2], v.shape[2] // weights.shape[1], v.shape[1]

    def outputs(self, weights: Tensor, v: Tensor) -> list[Spec]:
        return [v.like(v.shape[0], self.sizes(weights, v)[0], v.shape[2])]

    def flops(self, weights: Tensor, v: Tensor) -> int:
        return 2 * weights.size * v.shape[2] // weights.shape[1]

    def run(self, weights: Array, v: Array, y: Array) -> None:
        heads = weights.shape[1]
        np.matmul(weights.mT if self.transposed else weights, _by_head(v, heads), out=_by_head(y, heads))
        y *= self.scale

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        weights, v = call.inputs
        scores = HeadScores(weights.shape[1], self.scale)
        dweights = scores(v, dy) if self.transposed else scores(dy, v)
        return dweights, HeadMix(self.scale, not self.transposed)(weights, dy)


@dataclass(frozen=True)
class MaskedSoftmax(Kernel):
    """weights = softmax(scores + mask) over the keys. See `Attention` for the mask and for `causal`."""

    causal: bool = False
    in_place = ((0, 0),)

    def run(self, scores: Array, mask: Array | None, weights: Array) -> None:
        np.add(scores, 0 if mask is None else mask, out=weights)
        for tile in _tiles(*scores.shape[:3]):
            _apply_softmax(weights[tile], _get_key_spans(tile[2], self.causal))

    def gradient(self, call: Call, dweights: Tensor) -> Gradients:
        dscores, mask = SoftmaxGradient()(dweights, call.outputs[0]), call.inputs[1]
        return dscores, mask and sum_to(dscores, mask.shape)


@dataclass(frozen=True)
class _Tiled(Kernel):
    """The settings of both directions, and their work on a tile of queries."""

    heads: int
    scale: float
    causal: bool = False
    dropout: Dropout | None = None
    ignores_zero_rows = True

    def compute_weights(
        self, q: Array, k: Array, mask: Array | None, tile: tuple[int, int, slice], work: Array
    ) -> Array:
        """The tile's weights before dropout, in `work`. q and k are by head."""
        if mask is not None:
            mask = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))[tile]
        key_spans = _get_key_spans(tile[2], self.causal)
        return compute_tile_weights(q[tile], k[tile[:2]], self.scale, mask, key_spans, work)

    def drop(self, weights: Array, step: Any, q: Array, tile: tuple[int, int, slice]) -> None:
        """In place, as `dropout` would treat this tile of all the weights."""
        if self.dropout is None:
            return
        keys, flat = weights.shape[1], weights.reshape(-1)
        first = int(np.ravel_multi_index((*tile[:2], tile[2].start), q.shape[:3])) * keys
        for start in range(0, flat.size, BLOCK):
            part = flat[start : start + BLOCK]
            mask = self.dropout.get_mask(step, q[..., 0].size * keys, first + start, part.size)
            part *= mask * self.dropout.scale


class Attention(_Tiled):
    """(q, k, v, mask, step) -> y = dropout(softmax(scale * q @ k.T + mask)) @ v for each head.

    The mask may be None, have size 1 on its axes of heads and queries, and hold -inf. `causal` hides the keys
    whose index is above the query's. A query that sees no key gives zeros. Only dropout needs `step`.

    Nothing is kept for the gradient. It takes the whole softmax again, so that its weights sum to one even
    where q and k were rounded in between.
    """

    def outputs(self, q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> list[Spec]:
        return [q.like(*q.shape[:2], v.shape[2])]

    def scratch(self, q: Tensor, k: Tensor, *_: Tensor | None) -> list[Spec]:
        return [q.like(min(_TILE, q.shape[1]), k.shape[1])]

    def flops(self, q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> int:
        return 2 * q.shape[1] * (k.size + v.size)

    def run(self, *arrays: Any) -> None:
        q, k, v, mask, step, y, work = arrays
        q, k, v, y = (_by_head(x, self.heads) for x in (q, k, v, y))
        for tile in _tiles(*q.shape[:3]):
            weights = self.compute_weights(q, k, mask, tile, work)
            self.drop(weights, step, q, tile)
            np.matmul(weights, v[tile[:2]], out=y[tile])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """Trace it on tensors [batch, channel, steps, width], whose channels count as samples."""
        step = Trace.current().step if self.dropout else None
        return self(*map(as_sequences, (q, k, v)), mask, step).reshape(*q.shape[:3], -1)

    def weights(self, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        """Trace the weights before dropout, for those who need to see them."""
        return MaskedSoftmax(self.causal)(HeadScores(self.heads, self.scale)(q, k), mask)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        q, k, v, mask, step = call.inputs
        dmask = None
        if mask:  # these calls are dropped unless the mask is learnt
            dweights = HeadScores(self.heads)(dy, v)
            dweights = self.dropout(dweights, step) if self.dropout else dweights
            dmask = sum_to(SoftmaxGradient()(dweights, self.weights(q, k, mask)), mask.shape)
        return *AttentionGradient(**vars(self)).emit(dy, q, k, v, mask, step), dmask


class AttentionGradient(_Tiled):
    """(dy, q, k, v, mask, step) -> (dq, dk, dv). The weights are computed again, tile by tile."""

    in_place = ((0, 1), (1, 2), (2, 3))

    def outputs(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> list[Spec]:
        return [q.spec, k.spec, v.spec]

    def scratch(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> list[Spec]:
        keys = k.shape[1]
        sums = [x.like(2, keys, x.shape[2] // self.heads) for x in (k, v)]
        return [q.like(2, min(_TILE, q.shape[1]), keys), *sums]

    def flops(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None) -> int:
        return 4 * q.shape[1] * (k.size + v.size)

    def run(self, *arrays: Any) -> None:
        dy, q, k, v, mask, step, dq, dk, dv, work, (dk_sum, dk_part), (dv_sum, dv_part) = arrays
        dy, q, k, v, dq, dk, dv = (_by_head(x, self.heads) for x in (dy, q, k, v, dq, dk, dv))
        for tile in _tiles(*q.shape[:3]):
            head, rows = tile[:2], tile[2]
            if rows.start == 0:
                dk_sum[...] = dv_sum[...] = 0
            weights = self.compute_weights(q, k, mask, tile, work[0])
            inputs, gradients = (dy[tile], q[tile], k[head], v[head]), (dq[tile], dk_sum, dv_sum)
            drop = partial(self.drop, step=step, q=q, tile=tile)
            backpropagate_tile(weights, self.scale, inputs, gradients, (work[1], dk_part, dv_part), drop)
            if rows.stop == q.shape[2]:
                dk[head], dv[head] = dk_sum, dv_sum
