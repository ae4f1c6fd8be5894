"""Finding the rows and cells in a block of delimited text, with array operations.

The grammar is that of `csv.reader` with `strict` and `skipinitialspace`, which the tests compare it with. That reader
creates an object for each cell, and pandas, Polars and PyArrow each take over 12 MiB to import.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn
from nntrainer_cli.ops.tensor import Array

_NEWLINE, _QUOTE, _SPACE = b'\n" '
_PADDING = b"\n" * PADDING_BYTES


@dataclass
class RowBlock:
    """The complete rows at the start of a block."""

    #: The cells of all rows, in order, without their quotes.
    cells: ByteColumn
    #: For each row, and for the end of the last: the index of its first cell, and its offsets in bytes and in lines.
    cell_offsets: Array
    byte_offsets: Array
    line_offsets: Array
    #: Whether the row after these has text after a closing quote, or a line break where none is allowed.
    precedes_bad_quote: bool
    #: Whether quotes enclose a delimiter or a line break, in these rows or in the text after them.
    has_quoted_separators: bool

    def __len__(self) -> int:
        return len(self.cell_offsets) - 1

    def get_cells(self, index: int) -> list[str]:
        return list(self.cells[self.cell_offsets[index] : self.cell_offsets[index + 1]])

    def select_cells(self, rows: Array, positions: Array) -> ByteColumn:
        """Return the cells at `positions` of the ascending `rows`, with offsets [positions, rows]."""
        cells, firsts = self.cells, self.cell_offsets[rows]
        width = int(self.cell_offsets[rows[-1] + 1] - firsts[-1])
        if (np.diff(firsts) != width).any():
            return cast(ByteColumn, cells[positions[:, None] + firsts])
        span = slice(firsts[0], firsts[-1] + width)
        starts, ends = (each[span].reshape(-1, width).T[positions] for each in (cells.starts, cells.ends))
        return ByteColumn(cells.buffer, starts, ends)


def _skip_spaces(buffer: Array, positions: Array, step: int) -> Array:
    """Move each of `positions`, in place, by `step` until its byte is no space."""
    moving = np.flatnonzero(buffer.take(positions) == _SPACE)
    while len(moving):
        positions[moving] += step
        moving = moving[buffer.take(positions[moving]) == _SPACE]
    return positions


def _resolve_quotes(buffer: Array, delimiter: int, separators: Array) -> tuple[Array, Array, int]:
    """Return which `separators` are quoted, the positions of escaping quotes, and that of the first misplaced quote.

    A run of adjacent quotes acts as a whole. An even run leaves the state as it is. An odd run ends a quoted cell or,
    at the start of a cell, begins one; in the middle of an unquoted cell it is text.
    """
    quotes = np.flatnonzero(buffer == _QUOTE)
    firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
    starts, lengths = quotes[firsts], np.diff(firsts, append=len(quotes))
    previous = buffer.take(starts - 1 if delimiter == _SPACE else _skip_spaces(buffer, starts - 1, -1))
    following = buffer.take(starts + lengths)
    starts_cell, is_odd = (previous == delimiter) | (previous == _NEWLINE), (lengths & 1).astype(bool)
    toggles = np.cumsum(is_odd & starts_cell)
    toggles -= np.maximum.accumulate(toggles * (is_odd & ~starts_cell))
    is_open = np.concatenate([[False], (toggles & 1).astype(bool)])
    was_open, stays_open = is_open[:-1], is_open[1:]
    is_syntax = was_open | starts_cell
    is_misplaced = is_syntax & ~stays_open & (following != delimiter) & (following != _NEWLINE)
    escape_counts = is_syntax * (lengths - ~was_open - ~stays_open) >> 1
    escapes = quotes[:0]
    if escape_counts.any():
        escapes = quotes[quotes < np.repeat(starts + escape_counts, lengths)]
    is_quoted = np.repeat(
        is_open, np.diff(separators.searchsorted(starts), prepend=0, append=len(separators))
    )
    return is_quoted, escapes, int(starts[is_misplaced].min(initial=len(buffer)))


def _limit_block(block: bytes, delimiter: int, max_tokens: int) -> tuple[bytes, Array]:
    """Return the padded start of `block` that has up to `max_tokens` separators and quotes, and its separators."""
    buffer = np.frombuffer(block, np.uint8)
    is_separator = buffer == delimiter
    if delimiter == _SPACE:  # Only the first space after a cell ends it.
        is_separator[:1] = False
        is_separator[1:] &= (buffer[:-1] != _SPACE) & (buffer[:-1] != _NEWLINE)
    is_separator |= buffer == _NEWLINE
    is_token = is_separator | (buffer == _QUOTE) if _QUOTE in block else is_separator
    size = len(block)
    if np.count_nonzero(is_token) > max_tokens:
        size = 0
        for bit in reversed(range(len(block).bit_length())):
            if (count := int(np.count_nonzero(is_token[size : size + (1 << bit)]))) <= max_tokens:
                size, max_tokens = size + (1 << bit), max_tokens - count
    separators = np.flatnonzero(is_separator[:size])
    separators += PADDING_BYTES
    return b"".join((_PADDING, memoryview(block)[:size], _PADDING)), separators


def split_rows(
    block: bytes, delimiter: str, max_tokens: int, has_quotes: bool = True, allows_breaks: bool = True
) -> RowBlock:
    """Split the start of `block`, whose lines end in LF. Memory is bounded by `max_tokens`, the separators and quotes.

    Without `has_quotes` a quote is text. `allows_breaks` says whether a quoted cell may span lines.
    """
    content, ends = _limit_block(block, ord(delimiter), max_tokens)
    buffer = np.frombuffer(content, np.uint8)
    ends_line = buffer.take(ends) == _NEWLINE
    has_quotes, stop, line_ends = has_quotes and _QUOTE in content, len(buffer), None
    separator_count = len(ends)
    if has_quotes:
        is_quoted, escapes, stop = _resolve_quotes(buffer, ord(delimiter), ends)
        if len(breaks := ends[is_quoted & ends_line]):
            stop, line_ends = stop if allows_breaks else min(stop, int(breaks[0])), ends[ends_line]
        is_kept = ~is_quoted & (ends < stop)
        ends, ends_line = ends[is_kept], ends_line[is_kept]
    has_quoted_separators = len(ends) < separator_count
    cell_offsets = np.concatenate([[0], np.flatnonzero(ends_line) + 1])
    edges = np.concatenate([[PADDING_BYTES - 1], ends[: cell_offsets[-1]]])
    row_starts = edges[cell_offsets] + 1
    lines = np.arange(len(row_starts)) if line_ends is None else line_ends.searchsorted(row_starts)
    starts, ends = edges[:-1] + 1, edges[1:]
    if _SPACE in content:
        _skip_spaces(buffer, starts, 1)
    if has_quotes:
        is_enclosed = buffer.take(starts) == _QUOTE
        if len(escapes):
            content = np.delete(buffer, escapes).tobytes()
            starts, ends = starts - escapes.searchsorted(starts), ends - escapes.searchsorted(ends)
        starts, ends = starts + is_enclosed, ends - is_enclosed
    cells = ByteColumn(content, starts, ends)
    return RowBlock(
        cells, cell_offsets, row_starts - PADDING_BYTES, lines, stop < len(buffer), has_quoted_separators
    )
