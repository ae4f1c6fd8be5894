"""Walking arrays in blocks, so that the temporaries of a NumPy formula do not grow with the tensor."""

from collections.abc import Iterator
from typing import Any

from nntrainer_cli.ops.tensor import Array

#: Elements in a block: the size of NumPy's own ufunc buffers, and small enough to stay in cache.
BLOCK = 8192


def blocks(*arrays: Array | None) -> Iterator[tuple[Any, ...]]:
    """Matching flat pieces of arrays of one size. None stays None; the first must be an array."""
    flat: list[Any] = [None if array is None else array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, BLOCK):
        yield tuple(None if array is None else array[start : start + BLOCK] for array in flat)


def row_blocks(*arrays: Array | None) -> Iterator[tuple[Any, ...]]:
    """Matching groups of whole rows (last axes) of arrays with equally many rows."""
    rows: list[Any] = [None if array is None else array.reshape(-1, array.shape[-1]) for array in arrays]
    count = max(1, BLOCK // rows[0].shape[1])
    for start in range(0, len(rows[0]), count):
        yield tuple(None if array is None else array[start : start + count] for array in rows)
