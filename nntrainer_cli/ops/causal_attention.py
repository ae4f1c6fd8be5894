"""The attention of a decoder, on a stream of tokens.

Each row of a matrix is one token, and samples follow each other. `positions` [rows] gives each token's place in
its sample, or -1 for a row that only fills up. Without it, the samples all have `steps` rows.
Head j has the j-th block of columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

import numpy as np

from nntrainer_cli.ops.attention import backpropagate_tile, compute_tile_weights
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, KernelWithoutOutputs
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: Rows that the NumPy bodies take at once.
_TILE = 16


def _tiles(rows: int, positions: Array | None, steps: int) -> Iterator[tuple[slice, Array]]:
    """Runs of rows, each with its positions."""
    for start in range(0, rows, _TILE):
        span = slice(start, min(start + _TILE, rows))
        yield span, np.arange(span.start, span.stop) % steps if positions is None else positions[span]


@dataclass(frozen=True)
class KvCacheUpdate(KernelWithoutOutputs):
    """(positions, slots, k, v, keys, values): stores each row of k and v at its slot and position.

    The caches are [slots, positions, width], of the type of k or float16.
    """

    mutates = (4, 5)

    def run(self, positions: Array, slots: Array, k: Array, v: Array, keys: Array, values: Array) -> None:
        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            if 0 <= slot < keys.shape[0] and 0 <= position < keys.shape[1]:
                keys[slot, position], values[slot, position] = k[row], v[row]


@dataclass(frozen=True)
class _Causal(Kernel):
    """The settings of both directions. Query head j reads key and value head j // (heads / key_heads)."""

    heads: int
    key_heads: int
    scale: float
    #: The most keys that a query sees, its own included; 0 for no limit.
    window: int = 0
    steps: int = 1
    #: Whether k and v are caches, with a row for each position, rather than a row for each query.
    cached: ClassVar[bool] = False
    #: For an encoder: a query also sees the rest of its text. `positions` is then [2, rows], with how long that is.
    both_ways: bool = False
    #: If above 0, each scaled score s becomes softcap * tanh(s / softcap).
    softcap: float = 0.0

    def max_keys(self, k: Tensor, positions: Tensor | None) -> int:
        return min(self.window or k.shape[0], k.shape[0] if positions and not self.both_ways else self.steps)

    def iterate_tiles(
        self,
        q: Array,
        k: Array,
        positions: Array | None,
        work: Array,
        softcap_derivatives: Array | None = None,
    ) -> Iterator[tuple[Any, Any, Array]]:
        """For each tile of each head: its part of q, the part of k that it reads, and its weights, in `work`."""
        depth = q.shape[1] // self.heads
        positions, following = positions if self.both_ways and positions is not None else (positions, None)
        for rows, places in _tiles(len(q), positions, self.steps):
            onward = 1 if following is None else 1 + following[rows]
            ends = np.minimum((places if self.cached else np.arange(rows.start, rows.stop)) + onward, len(k))
            counts = np.minimum(places + onward, self.window or len(k))
            spans = [(max(end - count, 0), end) for end, count in zip(ends, counts, strict=True)]
            seen = [span for span in spans if span[0] < span[1]]
            if not seen:
                continue
            low, high = min(span[0] for span in seen), max(span[1] for span in seen)
            key_spans = [(start - low, stop - low) for start, stop in spans]
            for head in range(self.heads):
                shared = head // (self.heads // self.key_heads)
                queries = rows, slice(head * depth, (head + 1) * depth)
                keys = slice(low, high), slice(shared * depth, (shared + 1) * depth)
                weights = compute_tile_weights(
                    q[queries], k[keys], self.scale, None, key_spans, work, self.softcap, softcap_derivatives
                )
                yield queries, keys, weights


class CausalAttention(_Causal):
    """(q, k, v, positions) -> y = softmax(scale * q @ k.T) @ v for each head, of the shape of q.

    A query at position p sees its own key and the p before it, as far as the window reaches. A filler gives zeros.
    """

    def scratch(self, q: Tensor, k: Tensor, *_: Tensor | None) -> list[Spec]:
        return [q.like(_TILE * k.shape[0])]

    def flops(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> int:
        return 2 * q.size * self.max_keys(k, positions)

    def run(self, q: Array, k: Array, v: Array, positions: Array | None, y: Array, work: Array) -> None:
        y.fill(0)
        for queries, keys, weights in self.iterate_tiles(q, k, positions, work):
            np.matmul(weights, v[keys], out=y[queries])

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return CausalAttentionGradient(**vars(self)).emit(dy, *call.inputs)


class CachedAttention(_Causal):
    """(q, keys, values, positions, slots) -> y: `CausalAttention` in which each row reads its slot of a KV cache.

    The caches are [slots, positions, width]. A filler has the slot and the position -1.
    """

    cached = True
    differentiable = False

    def scratch(self, q: Tensor, keys: Tensor, *_: Tensor | None) -> list[Spec]:
        """The weights of a tile and, for a float16 cache, a slot's keys and values in the type of q."""
        return [
            q.like(_TILE * keys.shape[1]),
            *([q.like(2, *keys.shape[1:])] if keys.dtype != q.dtype else []),
        ]

    def flops(self, q: Tensor, keys: Tensor, *_: Tensor | None) -> int:
        return 2 * q.size * min(self.window or keys.shape[1], keys.shape[1])

    def run(self, *arrays: Any) -> None:
        q, keys, values, positions, slots, y, work, *converted = arrays
        y.fill(0)
        rows = slice(0, 0)
        for slot, group in groupby(slots):
            rows = slice(rows.stop, rows.stop + len(list(group)))
            k, v = keys[slot], values[slot]
            if converted:
                end = positions[rows].max() + 1
                converted[0][0, :end], converted[0][1, :end] = k[:end], v[:end]
                k, v = converted[0]
            for queries, columns, weights in self.iterate_tiles(q[rows], k, positions[rows], work):
                np.matmul(weights, v[columns], out=y[rows][queries])


class CausalAttentionGradient(_Causal):
    """(dy, q, k, v, positions) -> (dq, dk, dv), without a cache. The weights are computed again."""

    def outputs(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> list[Spec]:
        return [q.spec, k.spec, v.spec]

    def scratch(self, dy: Tensor, q: Tensor, k: Tensor, *_: Tensor | None) -> list[Spec]:
        return [
            q.like(3 if self.softcap else 2, _TILE * k.shape[0]),
            q.like(k.shape[0], q.shape[1] // self.heads),
        ]

    def flops(self, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> int:
        return 5 * q.size * self.max_keys(k, positions)

    def run(self, *arrays: Any) -> None:
        dy, q, k, v, positions, dq, dk, dv, work, part = arrays
        dq[...] = dk[...] = dv[...] = 0
        derivatives = work[2] if self.softcap else None
        for queries, keys, weights in self.iterate_tiles(q, k, positions, work[0], derivatives):
            inputs = dy[queries], q[queries], k[keys], v[keys]
            gradients = dq[queries], dk[keys], dv[keys]
            backpropagate_tile(
                weights, self.scale, inputs, gradients, (work[1], part, part), softcap_derivatives=derivatives
            )
