"""The centre and the spread of columns, from chunks of rows."""

from collections.abc import Iterable

import numpy as np

from nntrainer_cli.ops.tensor import Array


def _is_constant(low: Array, high: Array) -> Array:
    """Whether columns differ by rounding alone: that of float64 sums, or of a short number to float32."""
    constant: Array = high - low <= 1e-12 * np.maximum(np.abs(low), np.abs(high))
    constant |= ((low == 0) | (high == 0)) & (high - low < 1e-15)  # such as 0.1 + 0.2 - 0.3
    for column in np.flatnonzero(low.astype(np.float32) == high.astype(np.float32)):
        single = np.float32(low[column])
        constant[column] |= {low[column], high[column]} == {float(single), float(str(single))}
    return constant


def statistics(
    blocks: Iterable[Array], columns: int, by_range: bool = False, resolution: float = 0.0
) -> tuple[Array, Array]:
    """What to subtract and divide by: each column's mean and standard deviation, or its minimum and range.

    A block is one chunk [rows, columns], or a stack of chunks. A constant column is divided by 1 or, with `resolution`,
    by that fraction of its magnitude, which counts as at least 1.
    """
    count, mean, squares = 0, np.zeros(columns), np.zeros(columns)
    low, high = np.full(columns, np.inf), np.full(columns, -np.inf)
    for chunks in filter(len, blocks):
        block = chunks if chunks.ndim == 3 else chunks[None]
        row_count = block.shape[1]
        low, high = np.minimum(low, block.min(axis=(0, 1))), np.maximum(high, block.max(axis=(0, 1)))
        means = block.mean(axis=1, keepdims=True)
        # Chan's rule for merging variances, which a large offset does not upset.
        counts = count + row_count * np.arange(len(block))[:, None]
        shares, changes = row_count / (counts + row_count), means[:, 0].copy()
        for change, share in zip(changes, shares.ravel().tolist(), strict=True):
            change -= mean
            mean += change * share
        increments = block.var(axis=1, mean=means) * row_count + changes**2 * counts * shares
        increments[0] += squares
        squares, count = increments.cumsum(axis=0)[-1], count + len(block) * row_count
    centre, spread = (low, high - low) if by_range else (mean, np.sqrt(squares / count))
    substitute = resolution * np.maximum(np.abs(centre), 1) if resolution else 1.0
    return centre, np.where(_is_constant(low, high) | (spread < 1e-30), substitute, spread)
