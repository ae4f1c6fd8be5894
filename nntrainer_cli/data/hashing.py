"""Content hashes of stored samples, by which duplicates are found. A hash is an int64 that is not negative."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.external_sort import BLOCK_BYTES
from nntrainer_cli.data.fields import Field
from nntrainer_cli.ops.random import make_key
from nntrainer_cli.ops.tensor import Array

#: A longer row is hashed in segments of this many 64-bit words.
_SEGMENT_WORDS = 4096
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=1)
def _get_coefficients(count: int) -> Array:
    return np.asarray(make_key(0, np.arange(count, dtype=np.uint64)) | 1)


def hash_bytes(content: bytes) -> int:
    return zlib.crc32(content) << 31 ^ zlib.crc32(content[::-1])


def hash_rows(values: Array) -> Array:
    """Return a hash of the bytes of each row of `values`, which is contiguous and is overwritten."""
    content = values.reshape(len(values), -1).view(np.uint8)
    if padding := -content.shape[1] % 8:
        content = np.concatenate([content, np.zeros((len(content), padding), np.uint8)], axis=1)
    words, hashes = content.view(np.uint64), np.zeros(len(content), np.uint64)
    coefficients = _get_coefficients(min(words.shape[1], _SEGMENT_WORDS))
    for start in range(0, words.shape[1], _SEGMENT_WORDS):
        # A product depends only on lower bits, and round floats differ only in their highest.
        segment = words[:, start : start + _SEGMENT_WORDS]
        segment ^= segment >> 32
        segment *= _MULTIPLIER
        segment ^= segment >> 32
        hashes *= _MULTIPLIER
        hashes += np.einsum("ij,j->i", segment, coefficients[: segment.shape[1]])
    return (hashes >> 1).view(np.int64)


def hash_samples(fields: Sequence[Field], selection: DiskArray | None = None) -> Iterator[Array]:
    """Yield, in chunks, a hash of the stored values of `fields` for each sample, or for each in `selection`."""
    sample_count = (selection or fields[0].indirection or fields[0].array).samples
    step = max(1, BLOCK_BYTES // max(32, *(field.array.sample_bytes for field in fields)))
    for start in range(0, sample_count, step):
        indices = np.arange(start, min(sample_count, start + step))
        indices = selection.take(indices)[:, 0] if selection else indices
        hashes = [hash_rows(field.array.take(field.resolve_indices(indices))) for field in fields]
        yield hashes[0] if len(hashes) == 1 else hash_rows(np.stack(hashes, axis=1))


def hash_ranges(hashes: Iterator[Array], ranges: Iterable[tuple[int, int]]) -> Iterator[int]:
    """Yield a hash of the sequence of `hashes` in each of `ranges`, which are consecutive (start, exclusive stop)."""
    pending = np.empty(0, np.int64)
    for start, stop in ranges:
        low = high = 0
        while start < stop:
            pending = pending if len(pending) else next(hashes)
            members, pending = pending[: stop - start], pending[stop - start :]
            halves = members.view(np.uint32)
            low, high = zlib.crc32(halves[::2].copy(), low), zlib.crc32(halves[1::2].copy(), high)
            start += len(members)
        yield high << 31 ^ low
