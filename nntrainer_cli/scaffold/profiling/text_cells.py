"""Sorting the cells of a column that are no plain decimals into other numbers, missing values and text."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

from nntrainer_cli.data.cells import Dialect, is_blank
from nntrainer_cli.data.number_format import NumberFormat
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn, decode_cell
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.row_chunks import RowChunk

#: No boolean and no built-in marker of a missing value is longer, or has a digit at either end.
_MAX_MARKER_BYTES = 12
_CACHED_CELLS = 8192
#: So many bytes tell most dates and times from numbers.
_DATE_PREFIX_BYTES = 8


class CellKind(IntEnum):
    TEXT = 0
    NUMBER = 1
    BOOLEAN = 2
    #: Missing among numbers and dates, but a category among text, as `unknown` is.
    MARKER = 3
    #: Missing in any column.
    BLANK = 4


@dataclass
class TextCells:
    """The cells of one column of a chunk that are neither numbers nor missing."""

    chunk: RowChunk
    name: str
    #: Each different cell once, in the order of first occurrence, and its number of occurrences.
    distinct: ByteColumn
    counts: Array
    #: For each cell: the index of its row in `chunk`, and its index in `distinct`.
    rows: Array
    inverse: Array

    def locate(self, index: int) -> str:
        """Return the location and the text of the first occurrence of `distinct[index]`, for a message."""
        return self.chunk.locate_cell(int(self.rows[(self.inverse == index).argmax()]), self.name)


def _is_digit(characters: Array) -> Array:
    is_digit: Array = characters - np.uint8(ord("0")) < 10
    return is_digit


class CellClassifier:
    """Python runs only for the cells that array operations cannot tell from text, and its results are cached."""

    def __init__(self, dialect: Dialect, number_format: NumberFormat | None = None) -> None:
        self.dialect, self.number_format = dialect, number_format
        self.decimal_mark = "," if dialect.decimal_comma else "."
        self._marker_lengths = [len(marker.encode(errors="replace")) for marker in dialect.missing_values]
        self._classify_cached: Callable[[bytes], tuple[int, float]] = lru_cache(_CACHED_CELLS)(
            self._classify_cell
        )

    def _classify_cell(self, cell: bytes) -> tuple[int, float]:
        text, dialect = decode_cell(cell).strip(), self.dialect
        number = (
            self.number_format.parse(text)
            if self.number_format
            else parse_number(text, dialect.decimal_comma)
        )
        if number in dialect.missing_numbers:
            return CellKind.BLANK, math.nan
        if (number is None or dialect.missing_values) and dialect.is_missing_value(text):
            return CellKind.BLANK if is_blank(text) or dialect.is_declared_missing(
                text
            ) else CellKind.MARKER, math.nan
        if number is not None:
            return CellKind.NUMBER, number
        if text.lower() in ("true", "false"):
            return CellKind.BOOLEAN, float(text.lower() == "true")
        return CellKind.TEXT, math.nan

    def _find_numerals(self, cells: ByteColumn, candidates: Array, max_bytes: int) -> Array:
        """Return those of the indices `candidates` whose first `max_bytes` are a number's, as in `+1e-5`."""
        lengths = (cells.ends - cells.starts)[candidates]
        characters = cells[candidates].to_matrix(min(int(lengths.max(initial=1)), max_bytes)).T.copy()
        is_mark, is_exponent = characters == ord(self.decimal_mark), characters | np.uint8(32) == ord("e")
        is_sign = (characters == ord("-")) | (characters == ord("+"))
        is_sign[1:] &= is_exponent[:-1]
        valid_counts = (_is_digit(characters) | is_mark | is_exponent | is_sign).sum(0, np.uint8)
        is_numeral = (valid_counts == len(characters)) | (valid_counts == lengths)
        numerals: Array = candidates[is_numeral & (is_mark.sum(0, np.uint8) < 2)]
        return numerals

    def classify_cells(self, cells: ByteColumn) -> tuple[Array, Array]:
        """Return the `CellKind` of each cell, and its value, which is NaN unless it is a number or a boolean."""
        kinds, values = np.zeros(len(cells), np.uint8), np.full(len(cells), np.nan)
        buffer, lengths = np.frombuffer(cells.buffer, np.uint8), cells.ends - cells.starts
        first, last = buffer.take(cells.starts), buffer.take(cells.ends - 1)
        is_undecided = (lengths <= _MAX_MARKER_BYTES) & ~(_is_digit(first) | _is_digit(last)) | (lengths == 0)
        # U+2212 is a minus sign, and other characters outside ASCII are whitespace.
        is_undecided |= (lengths <= PADDING_BYTES // 2) & (np.maximum(first, last) > 127)
        is_undecided |= bool(self.number_format)
        for length in self._marker_lengths:
            is_undecided |= lengths == length
        numerals = np.flatnonzero(~is_undecided & (first <= ord("9")) & (last <= ord("9")))
        for max_bytes in (_DATE_PREFIX_BYTES, PADDING_BYTES):
            numerals = self._find_numerals(cells, numerals, max_bytes) if len(numerals) else numerals
        if len(numerals):
            is_undecided[numerals] = True
            if not self.dialect.missing_numbers and (width := int(lengths[numerals].max())) <= PADDING_BYTES:
                characters = cells[numerals].to_matrix(width)
                characters[characters == ord(",")] = ord(".")
                with suppress(ValueError):
                    values[numerals] = characters.view(f"S{width}").ravel().astype(np.float64)
                    kinds[numerals], is_undecided[numerals] = CellKind.NUMBER, False
        if len(undecided := np.flatnonzero(is_undecided)):
            results = map(self._classify_cached, cells[undecided].to_bytes())
            kinds[undecided], values[undecided] = zip(*results, strict=True)
        return kinds, values
