"""The batches of a table in the order of time, for inference."""

import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, count, repeat

import numpy as np

from nntrainer_cli.data.disk_arrays import Spool
from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.object_spool import ObjectSpool
from nntrainer_cli.data.pipelines.table import TablePipeline, index_groups
from nntrainer_cli.data.pipelines.time_order import TimeOrder
from nntrainer_cli.data.sources.source import SourceBatch, parse_batch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: The serialized rows that become Python objects together.
_MAX_BATCH_BYTES = 128 << 10
_KEY_BYTES = 16
_CHUNK_ROWS = 4096


def _add_times(pipeline: TablePipeline, order: TimeOrder, batch: SourceBatch) -> Array:
    """Return a time for each row. A bad row, which the stream will report, is put before all others."""

    def parse_times(rows: SourceBatch) -> tuple[list[str] | None, Array]:
        assert pipeline.clock
        return pipeline.parse_groups(rows), pipeline.clock.parse(rows)

    result, row_numbers = np.full(batch.row_count, -np.inf), np.asarray(batch.row_numbers)
    for part in batch.split_rows(_CHUNK_ROWS):
        for rows, (groups, times) in parse_batch(part, parse_times, lambda error: None):
            start = int(row_numbers.searchsorted(rows.row_numbers[0]))
            result[start : start + len(times)] = order.add_rows(times, *index_groups(groups, len(times)))
    return result


def _sort_rows(
    blocks: Iterable[tuple[SourceBatch, Array]], order: TimeOrder, template: SourceBatch, row_count: int
) -> Iterator[SourceBatch]:
    """Each row is serialized into a file. A record has its key, its offset there and its size."""
    from nntrainer_cli.data.external_sort import encode_key, sort_by_key

    def write_rows(spool: Spool) -> Iterator[Array]:
        for block, block_times in blocks:
            step = max(1, _CHUNK_ROWS // len(block.columns))
            for start, batch in zip(count(0, step), block.split_rows(step)):
                row_numbers = np.asarray(batch.row_numbers, np.int64)
                contents = list(
                    map(pickle.dumps, zip(row_numbers.tolist(), *batch.columns.values(), strict=True))
                )
                sizes = np.fromiter(map(len, contents), np.int64, len(contents))
                extents = np.column_stack([sizes, spool.size_bytes + sizes.cumsum() - sizes])
                spool.write(b"".join(contents))
                key = encode_key(*order.get_sort_keys(block_times[start : start + step], row_numbers))
                yield np.concatenate([key, extents.view(np.uint8)], axis=1)
        spool.flush()

    with ExitStack() as files:
        spool = Spool(files)
        for records in sort_by_key(write_rows(spool), _KEY_BYTES):
            extents = records[:, _KEY_BYTES:].view(np.int64)
            step = max(1, min(row_count, _MAX_BATCH_BYTES // int(extents[:, 0].max())))
            for start in range(0, len(extents), step):
                contents = map(
                    os.pread, repeat(spool.file.fileno()), *extents[start : start + step].T.tolist()
                )
                row_numbers, *cells = map(list, zip(*map(pickle.loads, contents), strict=True))
                columns = dict(zip(template.columns, cells, strict=True))
                yield replace(template, columns=columns, row_count=len(row_numbers), row_numbers=row_numbers)


def read_sorted_batches(
    pipeline: TablePipeline, source: TableSource, row_count: int
) -> Iterator[SourceBatch]:
    """As `source.read_batches`. Rows keep their order if that of each group is right, and are sorted otherwise.

    That is known only at the end of the source, so all but its last block wait on disk.
    """
    assert pipeline.clock
    order, failure = TimeOrder(pipeline.clock, source.origin), None
    last: tuple[SourceBatch, Array] | None = None
    with ExitStack() as files:
        spool = ObjectSpool(files)
        try:
            for batch in pipeline.read_batches(source, BLOCK_CELLS):
                if last:
                    spool.append((last[0].columns, last[0].row_numbers, last[1]))
                last = batch, _add_times(pipeline, order, batch)
        except InputError as error:
            failure = error
        order.finish()
        if last and not (failure and order.needs_sorting):
            template = last[0]
            earlier = (
                (replace(template, columns=columns, row_count=len(times), row_numbers=row_numbers), times)
                for columns, row_numbers, times in spool
            )
            if order.needs_sorting:
                yield from _sort_rows(chain(earlier, [last]), order, template, row_count)
            else:
                for batch, _ in chain(earlier, [last]):
                    yield from batch.split_rows(row_count)
    if failure:
        raise failure
