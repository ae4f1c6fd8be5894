"""The text in a table's cells: column names, markers of missing values, and the dialect of a file."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.errors import InputError

if TYPE_CHECKING:
    from nntrainer_cli.data.number_format import NumberFormat

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}
#: What other programs write for a missing value.
_MISSING = ("", "nan", "n/a", "#n/a", "null", "?")
#: Adds markers that could be class names. They count only where the model file allows missing cells.
_BLANK = (*_MISSING, "na", "<na>", "\\n")
#: Adds markers that could be categories. They count only among numbers and dates.
_MISSING_VALUE_MARKERS = (
    *_BLANK,
    *("none", "nil", "nat", "n.a.", "missing", "unknown", "-", "--", "\u2013", "\u2014", ".", "-nan"),
)
_FORMULA_ERROR = re.compile(r"#(div/0|value|ref|num|null)!|#name\?")


def column_key(name: str) -> str:
    """Normalize a column name for comparison: letter case is ignored, and whitespace equals an underscore.

    So do the characters inside a name that a list in a model file cannot hold.
    """
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold()
    return "_".join((name[:1] + re.sub('[,|"]', " ", name[1:])).split())


def map_settings(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Index pairs of a column and a value for `get_setting`. An empty name stands for every column."""
    by_name = dict(settings)
    return {column_key(name): value for name, value in by_name.items()} | by_name


def get_setting(settings: Mapping[str, str], column: str) -> str:
    """Return the value for `column`, under its exact name if there is one; empty if it has none."""
    return (
        (settings.get(column) or settings.get(column_key(column)) or settings.get("", "")) if settings else ""
    )


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANK


def require_decoded(cell: str) -> None:
    """Reject a cell with the surrogates that stand for undecodable bytes. The caller adds the location."""
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        cause = "is not UTF-8 text; save the file so, or set 'encoding' (to cp1252, say)"
        raise InputError(cause, suggested_key="encoding")


def get_delimiters(name: str | None, decimal_comma: bool) -> list[str]:
    """Return the delimiters to try. A single-column file takes the first, which must not split a number."""
    if name == "space":  # It is never detected, and the model must still read other files.
        return [*get_delimiters(None, decimal_comma), " "]
    return [DELIMITERS[name]] if name else list(DELIMITERS.values())[:: -1 if decimal_comma else 1]


@dataclass(frozen=True)
class Dialect:
    """How a table is written, and the limits on its rows."""

    delimiters: Sequence[str]
    decimal_comma: bool
    skip_rows: int
    max_row_characters: int
    max_columns: int
    encoding: str = "utf-8"
    #: Whether a feature's cell may be missing.
    allows_missing: bool = False
    #: Additional markers of a missing value.
    missing_values: Collection[str] = ()
    #: Columns that are used if the table has them.
    optional: Collection[str] = ()
    #: The columns that a format without a header fills with each line of text.
    text_columns: Sequence[str] = ()
    #: `none` if a quote is text. Without a value, a quoted cell that seems to hold whole rows is an error.
    quoting: str | None = None
    #: False if a file may have no header. Its columns are then `column_names` or, without those, numbered.
    has_header: bool = True
    column_names: Sequence[str] = ()
    #: Whether the rows may start with a cell that the header does not name.
    has_row_names: bool = False
    #: The name of a workbook's sheet.
    sheet: str | None = None
    #: The columns that a file for inference may lack, although `column_names` lists them.
    label_columns: Sequence[str] = ()
    #: The names of added columns, which hold the name of each file's directory, and that of the file.
    directory_column: str | None = None
    file_column: str | None = None
    #: The thousands separator and the unit of number columns. See `map_settings`.
    thousands: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)

    def has_decimal_comma(self, column: str) -> bool:
        """A column whose thousands separator is a point or a comma has the other as its decimal mark."""
        separator = get_setting(self.thousands, column)
        return separator == "point" or (self.decimal_comma and separator != "comma")

    def get_number_format(self, column: str) -> NumberFormat | None:
        """Return None if `column` holds only plain numbers."""
        separator, unit = get_setting(self.thousands, column), get_setting(self.units, column)
        if not (separator or unit):
            return None
        from nntrainer_cli.data.number_format import NumberFormat

        return NumberFormat(self.has_decimal_comma(column), bool(separator), unit)

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The values of those `missing_values` that are numbers."""
        numbers = (parse_number(marker, False) for marker in self.missing_values)
        return [number for number in numbers if number is not None]

    def is_declared_missing(self, cell: str) -> bool:
        """Whether `cell` is one of `missing_values`, in which -999 also matches -999.0."""
        if not self.missing_values:
            return False
        is_listed = cell.strip().lower() in map(str.lower, self.missing_values)
        return is_listed or parse_number(cell, self.decimal_comma) in self.missing_numbers

    def is_missing_value(self, cell: str) -> bool:
        """Whether a cell of a number or datetime column marks a missing value."""
        text = cell.strip().lower()
        return (
            text in _MISSING_VALUE_MARKERS
            or bool(_FORMULA_ERROR.fullmatch(text))
            or self.is_declared_missing(cell)
        )
