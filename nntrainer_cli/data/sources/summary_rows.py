"""Recognizing the rows of totals or means that end a spreadsheet."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from nntrainer_cli.data.disk_arrays import open_regular
from nntrainer_cli.data.limits import MAX_SUMMARY_ROWS
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.decimals import parse_decimals
from nntrainer_cli.data.sources.delimited import RowBlock
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.sources.csv import CsvSource

_KEYWORD = re.compile(r"\s*(totals?|grand[ _]total|sum|average|mean)\s*:?\s*", re.IGNORECASE)
#: Matches a number with an optional currency, unit and thousands separators.
_QUANTITY = re.compile(r"[^\w-]*(-?)\W?(\d[\d.,' \xa0\u202f]*([eE][-+]?\d+)?)\D*")
#: The rows of a block that are searched for an earlier use of a keyword, before the file is read again.
_PROBE_ROWS = 256
_MIN_INTEGER_MEANS = 4


class _NotLastError(Exception):
    """Too many rows follow a row for it to be a summary."""


def _parse_quantity(cell: str, decimal_mark: str) -> tuple[float, float]:
    """Return the number in `cell` and the unit of its last digit, or NaN for both."""
    if match := _QUANTITY.fullmatch(cell):
        text = re.sub(f"[^-+0-9eE{decimal_mark}]", "", match[2]).replace(",", ".")
        mantissa, _, exponent = text.lower().partition("e")
        with suppress(ValueError):
            return float(match[1] + text), float(f"1e{int(exponent or 0) - len(mantissa.partition('.')[2])}")
    return math.nan, math.nan


def _parse_quantities(column: ByteColumn, decimal_mark: str) -> Array:
    values = parse_decimals(column, decimal_mark)
    others = np.flatnonzero(np.isnan(values) & (column.ends > column.starts))
    values[others] = [_parse_quantity(cell, decimal_mark)[0] for cell in column[others]]
    return values


class SummaryFinder:
    """A summary has a keyword such as `Total`, and each of its numbers is the sum or the mean of its column."""

    def __init__(self, source: CsvSource) -> None:
        self._source = source
        self._summary_rows: list[int] = []
        #: The positions and keywords that are values of their column, such as the class `average`.
        self._values: set[tuple[int, str]] = set()
        #: The number and the keyword of the latest row that may be a summary, but is read as data.
        self._suspect = 0, ""

    def is_summary(self, block: RowBlock, index: int, row: int) -> bool:
        """Whether row `index` of `block`, which is on line `row`, is a summary. If so, it gets a warning."""
        cells = block.get_cells(index)
        position = next((index for index, cell in enumerate(cells) if _KEYWORD.fullmatch(cell)), None)
        if position is None:
            return False
        keyword = cells[position]
        earlier = block.cell_offsets[max(0, index - _PROBE_ROWS) : index] + position
        if keyword in list(block.cells[earlier]):
            self._values.add((position, keyword))
        has_commas = self._source.dialect.decimal_comma or "," in "".join(cells)
        if any(self._matches_columns(cells, position, row, mark) for mark in ".,"[: 1 + has_commas]):
            self._summary_rows.append(row)
            cause = f"row {row} ({keyword!r}) is skipped, since it holds the sums or means of its columns"
            warn(self._source.origin.about(cause))
            return True
        if position == 0 or (position, keyword) not in self._values:
            self._suspect = row, keyword
        return False

    def report_last_row(self, row: int) -> None:
        if row == self._suspect[0]:
            hint = f"if it is a summary ({self._suspect[1]!r}), delete it"
            warn(self._source.origin.about(f"row {row} is read as data; {hint}"))

    def _read_columns(self, positions: Sequence[int], stop_row: int) -> Iterator[list[ByteColumn]]:
        """Read the file again, and yield the columns at `positions` of its data before `stop_row`.

        Raises `_NotLastError` unless `stop_row` is among its last rows, so that block ends change no result.
        """
        origin = self._source.origin
        dialect = replace(self._source.dialect, directory_column=None, file_column=None)
        with (
            open_regular(Path(origin.name), origin) as file,
            open_table(file, origin, dialect, self._source._required) as table,
        ):
            cast("CsvSource", table).finds_summaries = False
            table._set_selection({str(position): position for position in positions})
            following_count = 0
            for batch in table._read_blocks():
                rows = np.asarray(batch.row_numbers)
                if (
                    following_count := following_count + int(np.count_nonzero(rows > stop_row))
                ) >= MAX_SUMMARY_ROWS:
                    raise _NotLastError
                indices = np.flatnonzero((rows < stop_row) & ~np.isin(rows, self._summary_rows))
                yield [cast(ByteColumn, column)[indices] for column in batch.columns.values()]

    def _matches_columns(self, cells: list[str], position: int, row: int, decimal_mark: str) -> bool:
        """Whether `cells` aggregate the rows before `row`, none of which has the keyword at `position`."""
        values, units = np.array([_parse_quantity(cell, decimal_mark) for cell in cells]).T
        positions = np.flatnonzero(np.isfinite(values))
        values, units, key = values[positions], units[positions], (position, cells[position])
        if key in self._values or not values.any() or not Path(self._source.origin.name).is_file():
            return False
        sums, counts = np.zeros((2, len(positions)))
        try:
            for keywords, *columns in self._read_columns([position, *positions.tolist()], row):
                if cells[position] in list(keywords):
                    self._values.add(key)
                    return False
                for index, column in enumerate(columns if len(keywords) else ()):
                    numbers = _parse_quantities(column, decimal_mark)
                    sums[index] += np.nansum(numbers)
                    counts[index] += np.count_nonzero(~np.isnan(numbers))
        except InputError, _NotLastError:  # The source reports the first, in the order of the rows.
            return False
        # A spreadsheet sums unrounded values, and each cell may be rounded like the total.
        is_sum = np.abs(sums - values) <= units * np.where(units < 1, np.sqrt(counts), 0.5) + 1e-9 * abs(sums)
        is_mean = np.abs(sums / np.maximum(counts, 1) - values) <= 0.6 * units + 1e-9 * abs(values)
        # A few integers, such as a rating beside the word `average`, often equal the rounded means by coincidence.
        is_conclusive = is_sum.any() or (units < 1).any() or len(values) >= _MIN_INTEGER_MEANS
        return bool(is_conclusive and ((is_sum | is_mean) & (counts > 1)).all())
