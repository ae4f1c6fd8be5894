"""Shuffling without a table: a keyed permutation that can be evaluated at any position."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from nntrainer_cli.ops.random import hash_bits, make_key
from nntrainer_cli.ops.tensor import Array

_ROUNDS = 8
#: Positions computed at once. NumPy's cost per call would dominate if each batch computed its own.
_BLOCK = 2048


def permute(key: int | Array, size: int | Array, positions: Array, choices: Array | None = None) -> Array:
    """Where the key's permutation of range(size) sends each of `positions`.

    With `choices`, `key` and `size` are arrays, and each position has the permutation at its index in `choices`.

    A Feistel network permutes a square of at least `size` cells. A value that lands outside range(size)
    goes through again, which keeps the map one to one.
    """
    sides = np.array([max(4, math.isqrt(each - 1) + 1) for each in np.ravel(size).tolist()])
    round_keys: list[Any] = [make_key(key, round_index) for round_index in range(_ROUNDS)]
    values = positions.astype(np.int64)
    pending = np.arange(len(values))
    while len(pending):
        chosen = 0 if choices is None or len(sides) == 1 else choices[pending]
        side = sides[chosen]
        left, right = np.divmod(values[pending], side)
        left, right, modulus = left.astype(np.uint32), right.astype(np.uint32), side.astype(np.uint32)
        for keys in round_keys:
            left += hash_bits(keys if choices is None else keys[chosen], right) % modulus
            left, right = right, np.minimum(left, left - modulus)  # A negative difference wraps around.
        values[pending] = left * side + right
        pending = pending[values[pending] >= np.ravel(size)[chosen]]
    return values


@lru_cache(maxsize=1)
def _block(samples: int, seed: int, epoch: int, number: int) -> Array:
    positions = np.arange(number * _BLOCK, min(samples, (number + 1) * _BLOCK))
    return permute(make_key(seed, "shuffle", epoch), samples, positions)


def epoch_order(samples: int, seed: int, epoch: int, start: int, count: int) -> Array:
    """The samples at positions `start` to `start + count` (exclusive, cut at the end) of an epoch's shuffle."""
    stop = min(samples, start + count)
    if start >= stop:
        return np.empty(0, np.int64)
    return np.concatenate(
        [
            _block(samples, seed, epoch, index)[max(0, start - index * _BLOCK) : stop - index * _BLOCK]
            for index in range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        ]
    )
