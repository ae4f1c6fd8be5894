"""Telling a quoted cell that spans lines from rows that lie between two stray quotes."""

from collections.abc import Iterator

import numpy as np

from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sources.byte_column import decode_cell
from nntrainer_cli.data.sources.delimited import RowBlock

#: So many commas or semicolons do not fall where a table's would by chance.
_CONCLUSIVE_DELIMITER_COUNT = 6


def _resembles_rows(block: RowBlock, index: int, lines: list[list[str]]) -> bool:
    """Whether some column has, on each of `lines`, a number as row `index` has, or a value of another row."""
    firsts = block.cell_offsets[:-1][np.diff(block.cell_offsets) == len(lines[0])]
    for position, own_cell in enumerate(block.get_cells(index)):
        cells = {line[position].strip() for line in lines}
        if "\n" in own_cell or "" in cells:
            continue
        if all(parse_number(cell.replace(",", "."), False) is not None for cell in {*cells, own_cell}):
            return True
        if cells.issubset(map(str.strip, block.cells[firsts + position])):
            return True
    return False


def _split_unquoted(block: RowBlock, index: int, text: bytes, delimiter: str) -> list[list[str]]:
    """Return the cells of each line of row `index`, if quotes were text."""
    content = decode_cell(text[block.byte_offsets[index] : block.byte_offsets[index + 1]])
    return [line.split(delimiter) for line in content.split("\n") if line.strip()]


def fits_unquoted(block: RowBlock, index: int, text: bytes, delimiter: str, width: int) -> bool:
    """Whether each line of row `index` would have `width` cells if quotes were text. `text` was split."""
    return set(map(len, _split_unquoted(block, index, text, delimiter))) == {width}


def _needs_quotes(block: RowBlock, text: bytes, delimiter: str, suspects: list[int]) -> bool:
    """Whether quotes are syntax: a row other than `suspects` has a delimiter or a line break in a cell.

    A single column has few delimiters to tell by, so there it is enough that a quote is doubled, or starts every row.
    """
    buffer = np.frombuffer(text, np.uint8, block.byte_offsets[-1])
    if len(block.cells) == len(block):
        is_filled = block.cells.ends > block.cells.starts
        if b'""' in text or (buffer[block.byte_offsets[:-1][is_filled]] == ord('"')).all():
            return True
    separators = np.flatnonzero((buffer == ord(delimiter)) | (buffer == ord("\n")))
    is_quoted = np.diff(separators.searchsorted(block.byte_offsets)) > np.diff(block.cell_offsets)
    return int(np.count_nonzero(is_quoted)) > len(suspects)


class MergedRowFinder:
    """Takes a file's blocks in order. A cell that may be rows counts as one only if other cells need their quotes."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter, self._needs_quotes = delimiter, False

    def find_rows(self, block: RowBlock, text: bytes) -> Iterator[int]:
        """Yield the index of each row whose lines would all be rows if quotes were text. `text` gave `block`."""
        if not block.has_quoted_separators:
            return
        delimiter, widths = self._delimiter, np.diff(block.cell_offsets)
        spanning = np.flatnonzero(np.diff(block.line_offsets) > 1).tolist()
        suspects = [
            index for index in spanning if fits_unquoted(block, index, text, delimiter, widths[index])
        ]
        self._needs_quotes = self._needs_quotes or _needs_quotes(block, text, delimiter, suspects)
        for index in suspects:
            lines = _split_unquoted(block, index, text, delimiter)
            is_conclusive = (len(lines) - 1) * (widths[index] - 1) >= _CONCLUSIVE_DELIMITER_COUNT
            is_text = delimiter in ",;" and self._needs_quotes
            if is_conclusive or not is_text or _resembles_rows(block, index, lines):
                yield index
