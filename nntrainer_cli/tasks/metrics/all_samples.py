"""The base of metrics that need a row of numbers for every sample."""

from typing import Self

import numpy as np

from nntrainer_cli.data.disk_arrays import CHUNK_BYTES
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.metrics.metric import Gather, Metric
from nntrainer_cli.tasks.metrics.records import RecordBuffer


class AllSamplesMetric(Metric):
    """Its state is `rows`, of `row_width` float32 values each, whose order does not matter."""

    def __init__(self, row_width: int) -> None:
        self.rows, self._row_width = RecordBuffer(np.float32, row_width), row_width

    def merge(self, other: Self) -> None:
        for block in other.rows.read_blocks():
            self.rows.append(block)

    def merge_ranks(self, gather: Gather) -> Self:
        if len(gather(None)) > 1:
            own, self.rows = self.rows, RecordBuffer(np.float32, self._row_width)
            for block in own.gather_blocks(gather):
                self.rows.append(block)
        return self

    def estimate_memory(self) -> int:
        return overheads.SPOOL_IMPORT_BYTES + 4 * CHUNK_BYTES
