"""Delimited text as people save it, with titles, rows of units and repeated headers."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.data.cells import column_key, is_missing
from nntrainer_cli.data.limits import BLOCK_CELLS, MAX_SUMMARY_ROWS, MAX_TITLE_LINES
from nntrainer_cli.data.sources.byte_column import ByteTable
from nntrainer_cli.data.sources.delimited import RowBlock, split_rows
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.stray_quotes import MergedRowFinder, fits_unquoted
from nntrainer_cli.data.sources.text_source import TextSource
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.sources.summary_rows import SummaryFinder

#: A row that contains one of these may be a summary, if it is among the last of a block.
_SUMMARY_KEYWORDS = (b"total", b"sum", b"average", b"mean")
#: Matches the start of a value, even a malformed one, and of no unit, including `1/s` and `10^3/uL`.
_VALUE = re.compile(r"(?![(\[]?(1/[^\W\d]|10\^))\W{0,2}\d|\W?(true|false|inf|infinity)$", re.IGNORECASE)
#: Matches the label's cell in a row of units.
_NO_CLASS = re.compile(r"-*|[(\[].*[)\]]")
_MAX_UNIT_ROWS = 2
#: The text that shows how a file without a complete header is written.
_SAMPLE_BYTES = 8192
_QUOTING_HINT = "check its quotes or, if they are part of the text, set 'quoting = none'"
#: Maps a cell's first byte to lower case, or to 0 if it could begin a blank cell or another spelling of a name.
_INITIALS = np.array([ord(chr(byte).lower()) if 32 < byte < 128 else 0 for byte in range(256)], np.uint8)


class CsvSource(TextSource):
    """The header is the first line that has all required columns, under any of the dialect's delimiters."""

    finds_summaries = True
    _summaries: SummaryFinder | None = None

    def _read_header(self) -> list[str]:
        self._unit_rows: list[list[str]] = []
        #: The number of the last row of data so far.
        self._last_row = 0
        while self.row <= self.dialect.skip_rows and self._find_line_end():
            self._skip_line()
        self._reject_space_delimited()
        names, self.delimiter = self._find_header() if self.dialect.has_header else self._name_columns()
        self._merged_rows = MergedRowFinder(self.delimiter)
        if self.delimiter == " " and names[0] == "#":  # As `numpy.savetxt` writes a header.
            del names[0]
        if self.dialect.has_row_names and self._starts_with_row_names(len(names)):
            names.insert(0, "")
        if len(names) > self.dialect.max_columns:
            raise self.origin.error(
                f"has {len(names)} columns; for this model the limit is {self.dialect.max_columns}"
            )
        return names

    def _reject_space_delimited(self) -> None:
        """Raise an error if the file is a table only with `delimiter = space`."""
        if " " in self.dialect.delimiters or not self._find_line_end():
            return
        first_line = self._text.pending[: self._text.pending.find(b"\n")].decode(errors="replace").strip()
        if " " not in first_line or re.search("[,;\t|]", first_line):
            return
        from nntrainer_cli.data.sources.headerless import is_space_delimited

        is_one_column = set(map(column_key, self._required)) == {column_key(first_line.strip('"'))}
        if not is_one_column and is_space_delimited(self._text.pending):
            raise self.origin.error("its cells are separated by spaces; set 'delimiter = space'", "delimiter")

    def _split_pending(self, delimiter: str, allows_breaks: bool, stop: int | None = None) -> RowBlock | None:
        """Split the pending text up to `stop`, or on to the end of its first row. Return None if that is too long.

        The block is empty if the row's quotes are wrong.
        """
        text, limit = self._text, self.dialect.max_row_characters
        while True:
            block = split_rows(
                text.pending[:stop],
                delimiter,
                max(BLOCK_CELLS, limit) + BLOCK_CELLS * (self.block_factor - 1),
                self.dialect.quoting != "none",
                allows_breaks,
            )
            if block or block.precedes_bad_quote:
                return block
            if not stop and text.exceeds(0, len(text.pending), limit):
                return None
            if not stop and not text.read_block():
                return block
            stop = None

    def _peek_candidates(self, line_end: int) -> Iterator[tuple[list[str], str, RowBlock]]:
        """Yield the next row under each delimiter, with that delimiter and the block that starts with the row."""
        for delimiter in self.dialect.delimiters:
            if block := self._split_pending(delimiter, True, line_end):
                yield [cell.strip() for cell in block.get_cells(0)], delimiter, block

    def _consume_rows(self, block: RowBlock, row_count: int) -> None:
        self._text.consume(int(block.byte_offsets[row_count]))
        self.row += int(block.line_offsets[row_count])

    def _find_header(self) -> tuple[list[str], str]:
        expected = set(map(column_key, self._required))

        def score_header(names: list[str]) -> tuple[int, int]:
            return len(expected.intersection(map(column_key, names))), sum(map(bool, names))

        nearest: list[str] = []
        while self.row <= self.dialect.skip_rows + MAX_TITLE_LINES and (line_end := self._find_line_end()):
            names, delimiter, block = max(
                self._peek_candidates(line_end),
                key=lambda each: score_header(each[0]),
                default=([], "", None),
            )
            if block and score_header(names)[0] == len(expected) and any(names):
                self._consume_rows(block, 1)
                return names, delimiter
            nearest = max(nearest, names, key=score_header)
            self._skip_line()
        raise self._create_header_error(self._required, nearest)

    def _name_columns(self) -> tuple[list[str], str]:
        """Name the columns of a file without a header. One that does start with the required names has one."""
        from nntrainer_cli.data.sources.headerless import name_columns, score_delimiter

        while (line_end := self._find_line_end()) and not self._text.pending[:line_end].strip(b" \t\n,;"):
            self._skip_line()
        if not (candidates := list(self._peek_candidates(max(line_end, _SAMPLE_BYTES)))):
            return self._find_header()
        cells, delimiter, _ = max(candidates, key=lambda each: score_delimiter(each[2], each[1]))
        if self._required and set(map(column_key, self._required)) <= set(map(column_key, cells)):
            return self._find_header()
        names = name_columns(len(cells), self._required, self.dialect)
        self.require_columns(self._required, names)
        return names, delimiter

    def _starts_with_row_names(self, name_count: int) -> bool:
        from nntrainer_cli.data.sources.headerless import has_row_names

        block = self._split_pending(self.delimiter, True, _SAMPLE_BYTES)
        return block is not None and has_row_names(block, name_count)

    def _is_header(self, cells: list[str]) -> bool:
        return list(map(column_key, cells[: len(self.names)])) == self._keys

    def _is_unit_row(self, cells: list[str], row: int) -> bool:
        """Whether a row has no value anywhere, and text in the number columns. A doubtful one gets a warning."""
        cells = [cell.strip() for cell in cells] + [""] * len(self.names)
        units = [cells[position] for position in self.number_positions]
        labels = [cells[position] for position in self.label_positions]
        is_dashes = (any(labels) or not labels) and not "".join(cells).strip("-")
        may_be_missing = self.dialect.allows_missing and not is_dashes
        if (
            not (any(units) and self.dialect.has_header)
            or any(map(_VALUE.match, cells))
            or any(cell and is_missing(cell) for cell in units)
            or (may_be_missing and all(map(self.dialect.is_missing_value, units)))
        ):
            return False
        may_be_data = len(units) + len(labels) < 2 or (is_dashes and not labels)
        if may_be_data or not all(map(_NO_CLASS.fullmatch, labels)):
            description = f"row {row} ({', '.join(filter(None, cells)):.80})"
            warn(self.origin.about(f"{description} is passed over as units; if it is data, correct it"))
        return True

    def _read_blocks(self) -> Iterator[SourceBatch]:
        """If bad rows are skipped, each line is a row, so that a stray quote cannot consume the following lines."""
        self._text.block_bytes *= self.block_factor
        while self._find_line_end():
            if self.block_factor > 1 and 2 * len(self._text.pending) < self._text.block_bytes:
                self._text.read_block()  # The stages overlap only if their blocks have similar sizes.
            block = self._split_pending(self.delimiter, not self.on_bad_row)
            if block:
                self._check_quotes(block)
                yield from self._filter_rows(block)
                self._consume_rows(block, len(block))
                continue
            if block is None:
                self._reject_long_row(self.row)
            else:
                cause = "a quoted cell is not closed, or text follows its closing quote"
                self._reject_row(self.row, f"cannot be read: {cause}; {_QUOTING_HINT}", "quoting")
            self._skip_line()
        if self._summaries:
            self._summaries.report_last_row(self._last_row)

    def _check_quotes(self, block: RowBlock) -> None:
        if self.dialect.quoting is None:
            for index in self._merged_rows.find_rows(block, self._text.pending):
                row, last_row = self._get_row_number(block, index), self._get_row_number(block, index + 1) - 1
                cause = f"a quoted cell runs on to line {last_row}, over lines that look like rows"
                hint = f"{_QUOTING_HINT}; if it is one cell, set 'quoting = standard'"
                self._reject_row(row, f"{cause}; {hint}", "quoting")

    def _filter_rows(self, block: RowBlock) -> Iterator[SourceBatch]:
        """Yield the rows of data. Empty rows, rows of units under the header and their repetitions are skipped."""
        is_data = np.ones(len(block), bool)
        index = start = 0
        while not self._last_row and index < len(block) and len(self._unit_rows) < _MAX_UNIT_ROWS:
            cells = block.get_cells(index)
            if not self._is_header(cells) and self._is_unit_row(cells, self._get_row_number(block, index)):
                self._unit_rows.append(cells)
            elif self._is_data(cells) and self._has_width(cells):
                break
            index += 1
        for index in self._find_irregular_rows(block):
            cells, row = block.get_cells(index), self._get_row_number(block, index)
            first_byte, end_byte = block.byte_offsets[index : index + 2].tolist()
            is_long = self._text.exceeds(first_byte, end_byte, self.dialect.max_row_characters)
            is_data[index] = self._is_data(cells)
            if is_long or (is_data[index] and not self._has_width(cells)):
                yield from self._select_rows(block, start + np.flatnonzero(is_data[start:index]))
                start = index + 1
                if is_long:
                    self._reject_long_row(row)
                elif len(cells) != len(self.names) and fits_unquoted(
                    block, index, self._text.pending, self.delimiter, len(self.names)
                ):
                    cause = f"has {len(cells)} cells, because quotes enclose a delimiter"
                    self._reject_row(row, f"{cause}; {_QUOTING_HINT}", "quoting")
                else:
                    self._reject_ragged_row(row, len(cells))
        for index in (start + np.flatnonzero(is_data[start:])[-MAX_SUMMARY_ROWS:]).tolist():
            is_data[index] = not (self.finds_summaries and self._is_summary(block, index))
        yield from self._select_rows(block, start + np.flatnonzero(is_data[start:]))

    def _is_summary(self, block: RowBlock, index: int) -> bool:
        text = self._text.pending[block.byte_offsets[index] : block.byte_offsets[index + 1]].lower()
        if not any(keyword in text for keyword in _SUMMARY_KEYWORDS):
            return False
        from nntrainer_cli.data.sources.summary_rows import SummaryFinder

        self._summaries = self._summaries or SummaryFinder(self)
        return self._summaries.is_summary(block, index, self._get_row_number(block, index))

    def _get_row_number(self, block: RowBlock, index: int) -> int:
        return self.row + int(block.line_offsets[index])

    def _has_width(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not "".join(cells[self._width :]).strip()

    def _is_data(self, cells: list[str]) -> bool:
        last = self._width - 1
        is_header = len(cells) > last and cells[last].strip() == self.names[last] and self._is_header(cells)
        return bool("".join(cells).strip()) and cells not in self._unit_rows and not is_header

    def _find_irregular_rows(self, block: RowBlock) -> list[int]:
        """Return the index of every row that may be ragged, too long or no data, and of few others."""
        cells, firsts, counts = block.cells, block.cell_offsets[:-1], np.diff(block.cell_offsets)
        is_irregular = (counts < self._width) | (
            np.diff(block.byte_offsets) > self.dialect.max_row_characters
        )
        if len(wide := np.flatnonzero(counts > self._width)):
            filled_counts = np.cumsum(cells.ends > cells.starts)
            last_cells = firsts[wide] + counts[wide] - 1
            is_irregular[wide] |= filled_counts[last_cells] > filled_counts[firsts[wide] + self._width - 1]
        buffer = np.frombuffer(cells.buffer, np.uint8)
        for special in [self.names, *self._unit_rows]:
            rows = np.flatnonzero(~is_irregular)
            for position, cell in enumerate(special[: self._width]):
                column = cells[firsts[rows] + position]
                initials = _INITIALS.take(buffer.take(column.starts)) * (column.ends > column.starts)
                expected = _INITIALS[cell.encode(errors="replace")[0]] if cell else 0
                if not len(rows := rows[(initials == 0) | (initials == expected)]):
                    break
            is_irregular[rows] = True
        indices: list[int] = np.flatnonzero(is_irregular).tolist()
        return indices

    def _select_rows(self, block: RowBlock, indices: Array) -> Iterator[SourceBatch]:
        if len(indices):
            row_numbers = self.row + block.line_offsets[indices]
            self._last_row = int(row_numbers[-1])
            selected = block.select_cells(indices, np.fromiter(self._selected.values(), np.intp))
            yield self._create_batch(ByteTable(self._selected_indices, selected), row_numbers)

    def _reject_ragged_row(self, row: int, cell_count: int) -> None:
        hint = suggested_key = ""
        if cell_count > self._width and self.delimiter == ",":
            hint = "; a cell with a comma needs quotes, and a decimal comma also 'decimal = comma'"
        if cell_count == self._width + 1 and not self._last_row and self._starts_with_row_names(self._width):
            hint += "; if each row starts with its name, as R writes it, set 'row_names = true'"
            suggested_key = "row_names"
        expected = "the header has" if self.dialect.has_header else "the table has"
        self._reject_row(row, f"has {cell_count} cells, but {expected} {self._width}{hint}", suggested_key)
