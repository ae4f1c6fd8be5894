"""Excel workbooks. A sheet is written as CSV, so titles, units and empty rows are treated as they are there."""

import csv
import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.data.sources.csv import CsvSource
from nntrainer_cli.data.sources.delimited import RowBlock
from nntrainer_cli.data.sources.excel_size import estimate_workbook_bytes
from nntrainer_cli.data.sources.text_reader import TextReader
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.system.extras import import_extra
from nntrainer_cli.system.file_status import Stamp, stamp_of

#: Stands for a line break in a cell, so that each row is one line. It is the byte 0xFF, which UTF-8 never has.
_LINE_BREAK = "\udcff"


class _Lines(list[bytes]):
    """Collects the lines of a `csv.writer`."""

    def write(self, line: str) -> None:
        line = line[:-2].replace("\r\n", "\n").replace("\r", "\n").replace("\n", _LINE_BREAK)
        self.append(line.encode(errors="surrogateescape"))


def _convert_sheet(sheet: Any, comma_positions: frozenset[int]) -> bytes:
    """Numbers in the columns at `comma_positions` get a decimal comma. Whole ones, such as classes, lose `.0`."""
    lines = _Lines()
    marks = ["," if position in comma_positions else "." for position in range(sheet.width)]
    csv.writer(lines).writerows(
        [
            repr(cell).removesuffix(".0").replace(".", mark) if type(cell) is float else cell
            for cell, mark in zip(row, marks, strict=True)
        ]
        for row in sheet.iter_rows()
    )
    return b"\n".join(lines)


@lru_cache(maxsize=2)
def _convert_workbook(
    path: str, stamp: Stamp, name: str | None, comma_positions: frozenset[int]
) -> dict[str, bytes]:
    """Return the CSV of the sheet `name` or, if there is none such, of each visible sheet that is not empty.

    `init` opens a table several times. `stamp` identifies the file's version in the cache.
    """
    import python_calamine as calamine

    with open(path, "rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
        names = [
            each for each in workbook.sheet_names if name and each.strip().lower() == name.strip().lower()
        ] or [
            each.name
            for each in workbook.sheets_metadata
            if (each.typ, each.visible)
            == (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        ]
        sheets = {
            each: _convert_sheet(workbook.get_sheet_by_name(each, load_merged_cells=False), comma_positions)
            for each in names
        }
    return {each: text for each, text in sheets.items() if text}


class ExcelSource(CsvSource):
    """Without the dialect's `sheet`, it reads the only sheet that has the required columns."""

    def _read_header(self) -> list[str]:
        import_extra("python_calamine", self.origin.error)
        estimate_workbook_bytes(self._stream, self.origin)
        self.dialect = replace(self.dialect, delimiters=[","], quoting="standard", has_row_names=False)
        name = self._choose_sheet(sheets := self._convert_sheets(self.dialect.sheet))
        if len(sheets) > 1:
            self.origin = self.origin.within(f"sheet '{name}'")
        names = self._read_sheet_header(sheets[name])
        if positions := [index for index, each in enumerate(names) if self.dialect.has_decimal_comma(each)]:
            self._read_sheet_header(self._convert_sheets(name, positions)[name])
        return names

    def _convert_sheets(self, name: str | None, comma_positions: Iterable[int] = ()) -> dict[str, bytes]:
        with report_corruption(self.origin, "an Excel workbook"):
            stamp = stamp_of(self._stream.fileno())
            return _convert_workbook(self._stream.name, stamp, name, frozenset(comma_positions))

    def _read_sheet_header(self, text: bytes) -> list[str]:
        self._text, self.row = TextReader(io.BytesIO(text), "utf-8", self.origin), 1
        self.last_row = text.count(b"\n") + 1
        return super()._read_header()

    def _choose_sheet(self, sheets: dict[str, bytes]) -> str:
        if not sheets:
            raise self.origin.error("is empty; expected a header with the columns' names, and rows")
        if len(sheets) == 1:
            return next(iter(sheets))
        if self.dialect.sheet:
            cause = f"has no sheet '{self.dialect.sheet}'; {suggest(self.dialect.sheet, sheets)}"
            raise self.origin.error(cause, "sheet")
        candidates = []
        for name, text in sheets.items():
            with suppress(InputError):  # A sheet of notes has one column.
                if len(self._read_sheet_header(text)) > 1 or self._required:
                    candidates.append(name)
        if len(candidates) != 1:
            names = ", ".join(map(repr, candidates or sheets))
            cause = "could each be the table" if candidates else "lack the expected columns"
            raise self.origin.error(f"the sheets {names:.300} {cause}; name one in the key 'sheet'", "sheet")
        return candidates[0]

    def _split_pending(self, delimiter: str, allows_breaks: bool, stop: int | None = None) -> RowBlock | None:
        if block := super()._split_pending(delimiter, allows_breaks, stop):
            block.cells.buffer = block.cells.buffer.replace(b"\xff", b"\n")
        return block

    def _reject_ragged_row(self, row: int, cell_count: int) -> None:
        self._reject_row(
            row, "has a value to the right of the header's last column; name that column, or clear it"
        )
