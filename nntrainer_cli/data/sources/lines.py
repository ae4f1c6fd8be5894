"""Plain UTF-8 text with one sample on each line."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.sources.records import Record, Records, RecordSource
from nntrainer_cli.data.sources.text_reader import TextReader
from nntrainer_cli.data.sources.text_source import TextSource
from nntrainer_cli.errors import InputError


def create_text_record(columns: Sequence[str], text: str) -> dict[str, str]:
    """Return a row whose last column holds `text`, and whose other columns are empty."""
    return dict.fromkeys(columns, "") | {columns[-1]: text}


class LineSource(RecordSource, TextSource):
    """A row for each line that is not blank, with the text in the dialect's `text_columns`."""

    @cached_property
    def _text(self) -> TextReader:
        return TextReader(self._stream, "utf-8", self.origin)

    def _read_records(self) -> Iterator[Records]:
        for rows, lines in self._read_lines():
            if rows[0] == 1 and self._is_header(lines[0]):
                raise self.origin.within("row 1").error(
                    "looks like a table's header, and not a text; end the file's name in .csv or, for standard "
                    "input, pass --text-column"
                )
            yield from self._parse_lines(rows, lines, self._parse_line)

    def _parse_line(self, line: str) -> Record:
        if re.search("[\0\udc80-\udcff]", line):
            raise InputError("is not UTF-8 text; save the file as UTF-8")
        return create_text_record(self.dialect.text_columns, line.removeprefix("\ufeff"))

    def _is_header(self, line: str) -> bool:
        """Whether `line` splits into short cells that include the names of the text columns."""
        cells = {column_key(cell.strip('"\n')) for cell in re.split("[,;\t|]", line)}
        return cells >= set(map(column_key, self.dialect.text_columns)) and max(map(len, cells)) < 40
