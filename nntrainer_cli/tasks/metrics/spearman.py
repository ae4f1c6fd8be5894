"""Spearman's rank correlation, in bounded memory."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from nntrainer_cli.data.external_sort import BLOCK_BYTES, read_blocks, sort_records, spool_records
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.all_samples import AllSamplesMetric
from nntrainer_cli.tasks.metrics.metric import Batch, Scalar, Totals


def _to_sort_keys(values: Array) -> Array:
    """Return int64 that are not negative, in the order of the float32 `values`."""
    bits = values.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + (1 << 31)


def _rank_first_column(blocks: Iterable[Array]) -> Iterator[Array]:
    """Map int64 rows (key, other) to (other, twice the key's rank minus 1). Equal keys get their mean rank."""
    with ExitStack() as files:
        rows, start = spool_records((block for block, _ in sort_records(blocks)), 2, files), 0

        def read_key(index: int) -> Any:
            return rows.take(np.array([index]))[0, 0]

        for block in read_blocks(rows):
            keys = block[:, 0]
            first, end = start + keys.searchsorted(keys, "left"), start + keys.searchsorted(keys, "right")
            # The lowest and the highest key may continue in other blocks.
            first[keys == keys[0]] = bisect_left(range(rows.samples), keys[0], key=read_key)
            end[keys == keys[-1]] = bisect_right(range(rows.samples), keys[-1], key=read_key)
            yield np.column_stack([block[:, 1], first + end])
            start += len(block)


class Spearman(AllSamplesMetric):
    scalars = (Scalar("spearman", "Spearman", ".4f", "max"),)

    def __init__(self) -> None:
        super().__init__(2)

    def update(self, batch: Batch) -> None:
        self.rows.append(np.column_stack([batch.outputs.reshape(-1), batch.labels.reshape(-1)]))

    def compute(self, totals: Totals) -> dict[str, Any]:
        covariance = np.zeros((2, 2))
        for ranks in _rank_first_column(_rank_first_column(map(_to_sort_keys, self.rows.read_blocks()))):
            centred = ranks - float(self.rows.row_count)
            covariance += np.einsum("ni,nj->ij", centred, centred)
        scale = math.sqrt(covariance[0, 0] * covariance[1, 1])
        return {"spearman": float(covariance[0, 1] / scale) if scale else None}

    def estimate_memory(self) -> int:
        return super().estimate_memory() + 20 * BLOCK_BYTES

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        if "spearman" in result:
            return None
        return "Spearman's correlation is undefined, since the labels or the outputs are constant."
