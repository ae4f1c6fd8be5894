"""Counter-based random numbers: each is a hash of a key and its own position.

Nothing is carried from draw to draw, so recomputation, resuming and splitting a batch repeat them,
and they do not change with NumPy's version.
"""

import zlib
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.ops.tensor import Array

_MASK_64 = (1 << 64) - 1


@overload
def make_key(*parts: int | str) -> int: ...
@overload
def make_key(*parts: int | str | Array) -> Any: ...
def make_key(*parts: int | str | Array) -> Any:
    """A 64-bit key, or one for each value of a uint64 part. Each part is absorbed by one round of SplitMix64."""
    key: Any = 0
    for part in parts:
        number = zlib.crc32(part.encode(errors="surrogateescape")) if isinstance(part, str) else part
        key = ((key ^ number) + 0x9E3779B97F4A7C15) & _MASK_64
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK_64
        key ^= key >> 31
    return key


def hash_bits(key: int | Array, positions: Array) -> Array:
    """32 random bits for each position (modulo 2^32): two multiply-and-shift rounds, each with half the key."""
    bits = positions.astype(np.uint32)
    for half in (key & 0xFFFFFFFF, key >> 32):
        bits += np.uint32(half)
        bits ^= bits >> 16
        bits *= np.uint32(0x7FEB352D)
        bits ^= bits >> 15
        bits *= np.uint32(0x846CA68B)
    bits ^= bits >> 16
    return bits


def uniform(key: int, start: int, count: int) -> Array:
    """Numbers `start` to `start + count` of a key's stream: float32 in [0, 1), from the top 24 bits."""
    positions = np.arange(count, dtype=np.uint32)
    positions += np.uint32(start & 0xFFFFFFFF)
    values: Array = (hash_bits(key, positions) >> 8).view(np.int32).astype(np.float32)
    values *= np.float32(2.0**-24)
    return values


def normal(key: int, start: int, count: int) -> Any:
    """Standard normal numbers, by the Box-Muller transform of two streams."""
    radius = np.sqrt(-2 * np.log(1 - uniform(key, start, count)))
    return radius * np.cos(np.float32(2 * np.pi) * uniform(make_key(key, 1), start, count))


@dataclass(frozen=True)
class Noise:
    """One layer's random numbers during a step, keyed by seed, iteration, layer and sample.

    It stands for a tensor of uniform numbers whose first axis runs over the samples of the whole batch.
    """

    stream: int  # 32 bits that tell this use from all others in the model
    samples: int  # in the traced batch

    def key(self, step: Array) -> int:
        return make_key(int(step[Step.SEED]), int(step[Step.ITERATION]), self.stream)

    def uniform(self, step: Array, size: int, start: int, count: int) -> Array:
        """Elements `start` to `start + count` of this run's part, which has `size` elements in all."""
        return uniform(self.key(step), int(step[Step.FIRST_SAMPLE]) * (size // self.samples) + start, count)
