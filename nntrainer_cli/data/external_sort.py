"""Sorting fixed-size records in fixed memory, by merging sorted runs on disk.

Records are int64 [count, width], sorted by their first column, or uint8 [count, bytes], sorted by their first bytes.
The order among equal keys is unspecified.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import batched, chain, pairwise

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.ops.tensor import Array

#: The most that is sorted in memory at once: of int64 records, and of records of bytes.
BLOCK_BYTES = 192 << 10
_BUFFER_BYTES = 640 << 10
_MAX_RUNS = 16


def read_blocks(array: DiskArray) -> Iterator[Array]:
    """Yield all samples of `array` in order, as [count, size] arrays of at most `BLOCK_BYTES` or one sample."""
    step = max(1, BLOCK_BYTES // max(8, array.sample_bytes))
    for start in range(0, array.samples, step):
        yield array.take(np.arange(start, min(array.samples, start + step)))


def spool_records(chunks: Iterable[Array], width: int, files: ExitStack) -> DiskArray:
    """Write `chunks`, which are int64 [count, width], to a temporary file."""
    spool = Spool(files)
    for chunk in chunks:
        spool.write(chunk.ravel().data)
    return spool.array(Origin("a temporary file"), np.int64, (width,))


def encode_key(*fields: Array) -> Array:
    """Return uint8 [rows, bytes], whose rows sort as the tuples of `fields` do: bytes, integers or float64."""
    parts = []
    for field in fields:
        if field.dtype.kind == "f":
            bits = (field + 0.0).view(np.int64)  # Adding 0 turns -0 into 0.
            field = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
        if field.dtype.kind == "i":
            field = (field ^ np.iinfo(field.dtype).min).astype(field.dtype.newbyteorder(">"))
        parts.append(field.view(np.uint8).reshape(len(field), -1))
    return np.concatenate(parts, axis=1)


@dataclass
class _MergeSort:
    #: Selects a record's key from its values.
    key_columns: slice
    buffer_bytes: int

    def _get_keys(self, records: Array) -> Array:
        keys = records[:, self.key_columns]
        return (keys.view(f"S{keys.shape[1]}") if keys.dtype == np.uint8 else keys)[:, 0]

    def _sort_blocks(self, blocks: list[Array]) -> Array:
        """Return the records of `blocks`, which is emptied, in order."""
        records = np.concatenate(blocks)
        blocks.clear()
        keys = self._get_keys(records)
        if records.shape[1] == 1:
            keys.sort()
            return records
        # The stable sort of strings exploits presorted runs. The default sort of integers is vectorized.
        return np.asarray(records.take(keys.argsort(stable=keys.dtype.kind == "S"), axis=0))

    def _create_runs(self, blocks: Iterable[Array]) -> Iterator[tuple[Array, bool]]:
        """Yield each sorted run, and whether it is the last."""
        buffered: list[Array] = []
        size_bytes = 0
        for block in filter(len, blocks):
            if buffered and size_bytes + block.nbytes > self.buffer_bytes:
                yield self._sort_blocks(buffered), False
                size_bytes = 0
            buffered.append(block)
            size_bytes += block.nbytes
        if buffered:
            yield self._sort_blocks(buffered), True

    def _merge_runs(self, runs: Sequence[DiskArray]) -> Iterator[Array]:
        """Each round yields the records up to the lowest last key among the runs' next blocks."""
        positions, step = [0] * len(runs), max(1, self.buffer_bytes // (len(runs) * runs[0].sample_bytes))
        blocks = [np.empty((0, runs[0].size), runs[0].dtype)] * len(runs)
        while True:
            for index, run in enumerate(runs):
                if 2 * len(blocks[index]) < step and positions[index] < run.samples:
                    start = positions[index] - len(blocks[index])
                    positions[index] = min(start + step, run.samples)
                    blocks[index] = run.take(np.arange(start, positions[index]))
            keys = {index: self._get_keys(block) for index, block in enumerate(blocks) if len(block)}
            if not keys:
                return
            limit, taken = min(own[-1] for own in keys.values()), []
            for index, own in keys.items():
                if own[0] <= limit:
                    count = own.searchsorted(limit, "right")
                    taken.append(blocks[index][:count])
                    blocks[index] = blocks[index][count:]
            yield taken[0] if len(taken) == 1 else self._sort_blocks(taken)

    def sort_blocks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yield the records of `blocks` in order, in blocks of at most `buffer_bytes` or `_MAX_RUNS` records."""
        created = self._create_runs(blocks)
        first, is_last = next(created, (None, True))
        if first is None:
            return
        if is_last and first.nbytes <= self.buffer_bytes:
            yield first
            return
        initial = chain(iter([[first]]), ([run] for run, _ in created))
        del first
        with ExitStack() as files:
            runs = _write_runs(initial, files)
            while len(runs) > _MAX_RUNS:
                with files.pop_all():
                    runs = _write_runs(map(self._merge_runs, batched(runs, _MAX_RUNS, strict=False)), files)
            yield from self._merge_runs(runs)


def _write_runs(runs: Iterable[Iterable[Array]], files: ExitStack) -> list[DiskArray]:
    spool, offsets = Spool(files), [0]
    for run in runs:
        for block in run:
            spool.write(block.data)
        offsets.append(spool.size_bytes)
    array = spool.array(Origin("a temporary file"), block.dtype, block.shape[1:])
    return [
        replace(array, samples=(end - start) // array.sample_bytes, offset_bytes=start)
        for start, end in pairwise(offsets)
    ]


def sort_by_key(blocks: Iterable[Array], key_bytes: int) -> Iterator[Array]:
    """Yield the records of `blocks`, which are uint8 [count, bytes], in the order of their first `key_bytes`."""
    return _MergeSort(slice(key_bytes), _BUFFER_BYTES).sort_blocks(blocks)


def sort_records(chunks: Iterable[Array]) -> Iterator[tuple[Array, bool]]:
    """Sort `chunks`, which are int64 [count, width], by their first column, which is not negative.

    Yields blocks, each with whether it has all records of its keys. That is false only for a key whose records exceed
    `BLOCK_BYTES`; they come in blocks of their own.
    """
    #: The records of the highest key so far, which the next block may continue.
    pending, oversized_key = np.empty(0, np.int64), -1
    for block in _MergeSort(slice(1), BLOCK_BYTES).sort_blocks(chunks):
        block = np.concatenate([pending, block]) if len(pending) else block
        first_key = block[0, 0]
        start = int(np.count_nonzero(block[:, 0] == first_key))
        if first_key == oversized_key or block[:start].nbytes > BLOCK_BYTES:
            yield block[:start], False
            oversized_key = first_key
        else:
            start = 0
        stop = max(start, int(np.count_nonzero(block[:, 0] < block[-1, 0])))
        pending = block[stop:].copy()
        if start < stop:
            yield block[start:stop], True
    if len(pending):
        yield pending, True
