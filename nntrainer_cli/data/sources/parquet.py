"""Parquet, which arro3 decodes a page of each column at a time, however large a row group is."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.data.sources.parquet_layout import read_layout
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.system.extras import import_extra
from nntrainer_cli.system.heap import release_freed_memory

#: What pandas calls an index that has no name. In a CSV file its header cell is empty.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class ParquetSource(TableSource):
    """Rows count from 1, without a header."""

    def _open_reader(self) -> Any:
        """A reader keeps its pages for as long as it lives, so the source does not keep one."""
        library = import_extra("arro3.io", self.origin.error)
        layout = read_layout(self._stream, self.origin)
        self.last_row = layout.row_count
        with report_corruption(self.origin, "Parquet"):
            return library.read_parquet(self._stream, batch_size=layout.batch_rows)

    def _read_header(self) -> list[str]:
        with report_corruption(self.origin, "Parquet"):
            schema = self._open_reader().schema
            stored_names, metadata = schema.names, schema.metadata
        index_names = []
        with suppress(ValueError, LookupError, TypeError):
            index_names = list(json.loads(metadata[b"pandas"])["index_columns"])
        #: The stored position of each column. pandas stores its index last, and writes it first in a CSV file.
        self._positions = sorted(range(len(stored_names)), key=lambda at: stored_names[at] not in index_names)
        names = [stored_names[position].strip() for position in self._positions]
        names = ["" if _UNNAMED_INDEX.fullmatch(name) else name for name in names]
        self.require_columns(self._required, names)
        return names

    def _read_blocks(self) -> Iterator[SourceBatch]:
        from nntrainer_cli.data.sources.arrow_columns import convert_array

        release_freed_memory()  # The pages of an earlier reader seldom fit those of this one.
        reader, step = (
            self._open_reader(),
            max(1, BLOCK_CELLS * self.block_factor // max(1, len(self._selected))),
        )
        while True:
            with report_corruption(self.origin, "Parquet"):
                if (records := next(reader, None)) is None:
                    return
                columns = {
                    name: convert_array(
                        records.column(self._positions[position]), self.dialect.has_decimal_comma(name)
                    )
                    for name, position in self._selected.items()
                }
            first_row, self.row = self.row, self.row + records.num_rows
            batch = self._create_batch(columns, np.arange(first_row, self.row))
            for start in range(0, batch.row_count, step):
                yield from self._reject_long_rows(batch.slice_rows(start, min(start + step, batch.row_count)))

    def _reject_long_rows(self, batch: SourceBatch) -> Iterator[SourceBatch]:
        """Yield the rows of `batch` whose texts are within the limit."""
        texts = [column for column in batch.columns.values() if type(column) is ByteColumn]
        limit, start = self.dialect.max_row_characters, 0
        for index in np.flatnonzero(sum(column.ends - column.starts for column in texts) > limit).tolist():
            if sum(len(column[index]) for column in texts) > limit:
                if index > start:
                    yield batch.slice_rows(start, index)
                self._reject_row(
                    batch.row_numbers[index], f"is past the limit of {limit} characters in a row"
                )
                start = index + 1
        if start < batch.row_count:
            yield batch.slice_rows(start, batch.row_count) if start else batch
