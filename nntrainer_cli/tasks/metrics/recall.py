"""Recall at k and the mean reciprocal rank of matching pairs, in bounded memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.data.external_sort import sort_by_key
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.all_samples import AllSamplesMetric
from nntrainer_cli.tasks.metrics.metric import Batch, Scalar, Totals

_CUTOFFS = (1, 5, 10)
#: The queries and the candidates that are compared at once.
_QUERY_COUNT, _CANDIDATE_COUNT = 256, 128
#: The float32 values of a row before its two embeddings: two for the candidate's id, and two for the query's.
_ID_WIDTH = 4
#: For the buffers of sorting, and for what the first matmul touches of the BLAS library.
_WORKING_BYTES = 4 << 20


def _get_ids(rows: Array) -> Array:
    """Return int64 [rows, 2]: the id of each row's candidate, and that of its query."""
    return np.ascontiguousarray(rows[:, :_ID_WIDTH]).view(np.int64)


def _read_chunks(rows: DiskArray, count: int) -> Iterator[Array]:
    for start in range(0, rows.samples, count):
        yield rows.take(np.arange(start, min(start + count, rows.samples)))


class Recall(AllSamplesMetric):
    """Each pair's first text is a query, for which all distinct second texts are ranked by their cosine.

    A rank does not count the query's other matches, nor a copy of the query. It counts a tie as a loss.
    """

    scalars = (
        *(Scalar(f"recall_at_{k}", f"recall at {k}", ".2%", "max") for k in _CUTOFFS),
        Scalar("mrr", "mean reciprocal rank", ".4f", "max"),
    )

    def __init__(self, width: int) -> None:
        """`width` is that of one embedding."""
        super().__init__(_ID_WIDTH + 2 * width)
        self._width = width

    def update(self, batch: Batch) -> None:
        embeddings = batch.outputs.reshape(-1, 2, self._width)
        embeddings = embeddings / (np.linalg.norm(embeddings, axis=2, keepdims=True) + np.float32(1e-12))
        ids = np.roll(batch.labels.reshape(-1, _ID_WIDTH), _ID_WIDTH // 2, axis=1)
        self.rows.append(np.hstack([ids, embeddings.reshape(len(ids), -1)]))

    def _sort_by_ids(self, files: ExitStack) -> DiskArray:
        spool = Spool(files)
        for block in sort_by_key((rows.view(np.uint8) for rows in self.rows.read_blocks()), 4 * _ID_WIDTH):
            spool.write(block.data)
        return spool.array(Origin("the embeddings"), np.float32, (_ID_WIDTH + 2 * self._width,))

    def _compute_ranks(self, queries: Array, rows: DiskArray) -> Array:
        """Return the rank, from 1, of the match of each of `queries` among the sorted `rows`."""
        first, second = slice(_ID_WIDTH, -self._width), slice(-self._width, None)
        own_scores = np.einsum("ij,ij->i", queries[:, first], queries[:, second])[:, None]
        match_ids, query_ids = _get_ids(queries).T[:, :, None]
        ranks, previous_ids = np.ones(len(queries), np.int64), np.full((1, 2), -1)
        for candidates in _read_chunks(rows, _CANDIDATE_COUNT):
            ids = _get_ids(candidates)
            is_new, previous_ids = ids != np.vstack([previous_ids, ids[:-1]]), ids[-1:]
            is_ahead = queries[:, first] @ candidates[:, second].T >= own_scores
            is_ahead &= (ids[:, 0] != match_ids) & (ids[:, 0] != query_ids)
            ranks += (is_ahead & is_new[:, 0]).sum(axis=1)
            ranks -= (is_ahead & is_new.any(axis=1) & (ids[:, 1] == query_ids)).sum(axis=1)
        return np.maximum(ranks, 1)  # Copies of a text may round differently.

    def compute(self, totals: Totals) -> dict[str, Any]:
        sums = np.zeros(len(self.scalars))
        with ExitStack() as files:
            rows = self._sort_by_ids(files)
            for queries in _read_chunks(rows, _QUERY_COUNT):
                ranks = self._compute_ranks(queries, rows)
                sums += [*((ranks <= k).sum() for k in _CUTOFFS), (1 / ranks).sum()]
        return {
            each.name: float(total / self.rows.row_count)
            for each, total in zip(self.scalars, sums, strict=True)
        }

    def estimate_memory(self) -> int:
        row_bytes = 4 * (_ID_WIDTH + 2 * self._width)
        return super().estimate_memory() + _WORKING_BYTES + 2 * row_bytes * (_QUERY_COUNT + _CANDIDATE_COUNT)
