"""What JSON Lines and JSON arrays share: decoding flat objects, and turning them into columns of bytes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn, ByteTable
from nntrainer_cli.data.sources.records import Record, RecordSource
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.text_source import TextSource

NOT_AN_OBJECT = "expected a JSON object, with a value for each column"
#: The cells of the constants. NaN and the infinities are decoded as text.
_CONSTANT_CELLS = {None: "", True: "True", False: "False"}


class _Fraction(str):
    """The text of a number with a decimal point, as opposed to a string."""


def _join_cells(values: list[Any]) -> str:
    """Return the cells of `values`, separated by NUL."""
    with suppress(TypeError):
        return "\0".join(values)
    with suppress(TypeError):
        return "\0".join(map(_CONSTANT_CELLS.get, values, values, strict=True))
    return "\0".join("" if value is None else str(value) for value in values)


def _split_cells(text: str, row_count: int, column_count: int) -> ByteColumn | None:
    """`text` is in row order. Return offsets [columns, rows], or None if a cell has a NUL or a lone surrogate."""
    padding = b" " * PADDING_BYTES
    try:
        content = b"".join([padding, text.encode(), b"\0", padding])
    except UnicodeEncodeError:
        return None
    ends = np.flatnonzero(np.frombuffer(content, np.uint8) == 0)
    if len(ends) != column_count * row_count:
        return None
    starts, content = np.concatenate([[PADDING_BYTES], ends[:-1] + 1]), content.replace(b"\0", b" ")
    return ByteColumn(content, starts.reshape(row_count, -1).T, ends.reshape(row_count, -1).T)


class JsonSource(RecordSource, TextSource):
    @cached_property
    def _decoder(self) -> json.JSONDecoder:
        """A number stays text, so that `1.10` keeps its spelling."""
        has_commas = self.dialect.decimal_comma or self.dialect.thousands
        return json.JSONDecoder(
            parse_float=_Fraction if has_commas else str, parse_int=str, parse_constant=str
        )

    def _read_blocks(self) -> Iterator[SourceBatch]:
        """A record such as `{}` has a cell for each column, so the size of the text does not bound their number."""
        step = max(1, BLOCK_CELLS * self.block_factor // max(1, len(self._selected)))
        self._batches = (
            (rows[start : start + step], records[start : start + step])
            for rows, records in self._batches
            for start in range(0, len(records), step)
        )
        return super()._read_blocks()

    def _get_values(self, rows: Sequence[int], records: Sequence[Record], position: int) -> list[Any]:
        values = super()._get_values(rows, records, position)
        if self.dialect.has_decimal_comma(self.names[position]):
            return [value.replace(".", ",") if type(value) is _Fraction else value for value in values]
        return values

    def _decode_objects(self, text: str) -> list[Record] | None:
        """Decode objects that are separated by commas, in one call. Return None if `text` has anything else."""
        with suppress(ValueError, RecursionError):
            records: list[Record] = self._decoder.decode(f"[{text}]")
            if set(map(type, records)) == {dict}:
                return records
        return None

    def _read_columns(self, rows: Sequence[int], records: Sequence[Record]) -> Mapping[str, Column]:
        positions, values = self._selected.values(), None
        if len(positions) > 1 and not (self.dialect.decimal_comma or self.dialect.thousands):
            with suppress(KeyError):
                get_row = itemgetter(*map(self.names.__getitem__, positions))
                values = list(chain.from_iterable(map(get_row, records)))
        if values is None:
            by_column = (self._get_values(rows, records, position) for position in positions)
            values = list(chain.from_iterable(zip(*by_column, strict=True)))
        if cells := _split_cells(_join_cells(values), len(records), len(positions)):
            return ByteTable(self._selected_indices, cells)
        return super()._read_columns(rows, records)
