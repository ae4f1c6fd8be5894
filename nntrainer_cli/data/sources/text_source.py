"""What the table formats that are text files share: lines, and the limit on a row's length."""

from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile

from nntrainer_cli.data.sources.byte_column import decode_cell
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.data.sources.text_reader import TextReader

#: The lines that become Python objects together, and their bytes unless one line has more.
_MAX_LINES, _MAX_LINE_BYTES = 1024, 96 << 10


class TextSource(TableSource):
    """The stream is a buffered binary file."""

    @cached_property
    def _text(self) -> TextReader:
        return TextReader(self._stream, self.dialect.encoding, self.origin)

    def _find_line_end(self) -> int:
        """Return the offset after the next line, or 0 at the end of the file. Lines that are too long are rejected."""
        while (line_end := self._text.find_line_end(self.dialect.max_row_characters)) is None:
            self._reject_long_row(self.row)
            self._skip_line()
        return line_end

    def _skip_line(self) -> None:
        self._text.skip_line()
        self.row += 1

    def _reject_long_row(self, row: int) -> None:
        limit = self.dialect.max_row_characters
        cause = f"is past the limit of {limit} characters in a row; is a quote not closed?"
        self._reject_row(row, cause, "quoting")

    def _read_lines(self) -> Iterator[tuple[range, list[str]]]:
        """Yield the lines that have arrived, without their line ends, and their numbers."""
        limit = self.dialect.max_row_characters
        while line_end := self._find_line_end():
            *lines, _ = self._text.pending[: max(line_end, _MAX_LINE_BYTES)].split(b"\n", _MAX_LINES)
            if max(map(len, lines)) >= limit:  # A line that may be too long is checked once it is the first.
                lines[1:] = takewhile(lambda line: len(line) < limit, lines[1:])
            self._text.consume(sum(map(len, lines)) + len(lines))
            self.row += len(lines)
            yield range(self.row - len(lines), self.row), decode_cell(b"\n".join(lines)).split("\n")
