"""Detecting how a table writes its numbers: the decimal mark, and each column's thousands separator and unit."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nntrainer_cli.data.cells import Dialect, get_delimiters, get_setting, map_settings
from nntrainer_cli.data.keys.table import split_setting
from nntrainer_cli.data.number_format import (
    DIMENSIONLESS,
    NumberFormat,
    Quantity,
    is_known_unit,
    remove_grouping,
    split_quantity,
)
from nntrainer_cli.data.sections.table import TableSection

#: A column holds numbers if this fraction of its cells do. With up to so many values, it may hold codes instead.
_MIN_NUMBER_FRACTION, _MAX_CODES = 0.8, 20
_MAX_CELL_CHARACTERS = 60
#: The digits that are replaced by 1 in a cell's pattern: all but leading zeros and those that follow a letter.
_PATTERN_DIGITS = re.compile(r"(?<![A-z])[1-9]|(?<=[0-9])0")
_PLAIN_CELLS = re.compile(r"[-+.0-9eE\n]*")
_DECIMAL_POINT = re.compile(r"\.(?![0-9]{3}\b)|\b0\.|[0-9]{4}\.")
#: A second point, or a trailing sign.
_MISPLACED_CHARACTER = re.compile(r"\.[0-9]+\.|[0-9]-$", re.MULTILINE)
#: Currencies whose amounts have a decimal point.
_POINT_CURRENCIES = ("$", "£", "¥", "₹", "US$", "USD", "GBP", "INR", "Rs")


@dataclass
class ColumnEvidence:
    """What the cells of one column show. It is empty unless they are numbers."""

    #: The decimal mark, if some cell can be read with only that one.
    decimal_mark: str = ""
    #: A cell such as `1.225`, whose mark may be either, if there is no `decimal_mark`.
    ambiguous_cell: str = ""
    #: Whether integers without a mark stand beside cells such as `1.220`, as no format of fractions writes them.
    suggests_grouping: bool = False
    #: The separators in the cells, and `(` if a negative number is in parentheses or ends in its sign.
    separators: set[str] = field(default_factory=set)
    unit: str = ""
    #: A cell whose unit does not convert to `unit`.
    other_unit_cell: str = ""
    has_few_values: bool = False
    #: Whether most cells lack the `decimal_mark`.
    is_mark_rare: bool = False


def _is_unit(unit: str, is_spaced: bool, is_measured: bool) -> bool:
    """Tell a unit from the letters of a code such as `3A`. `is_measured` means many values, or fractions."""
    if is_known_unit(unit) and not (len(unit) == 1 and unit.isupper()):
        return True
    return (is_spaced or is_measured) and bool(re.fullmatch(r"[\w/°%^]{1,12}", unit))


def _find_unit(quantities: Mapping[str, Quantity], counts: Counter[str], is_measured: bool) -> str | None:
    """Return the column's unit; empty if it has none, and None if its suffixes make it a column of codes."""
    suffixes: Counter[tuple[str, str]] = Counter()
    for pattern, quantity in quantities.items():
        suffixes[quantity.magnitude, quantity.unit] += counts[pattern] * bool(quantity.digits.strip("0.,"))
    total = suffixes.total()
    del suffixes["", ""]
    if not suffixes:
        return ""
    (magnitude, unit), count = suffixes.most_common(1)[0]
    is_spaced = any(re.search(r"[0-9]\s\D", pattern) for pattern in quantities)
    magnitudes = {each for each, _ in suffixes}
    if magnitude and not unit:
        if is_spaced and len(magnitude) == 1 and magnitude.isupper() and count == total:
            return magnitude  # Kelvins, moles per litre or bytes.
        is_abbreviated = not magnitudes <= {"K", "M", "B"} or (is_measured and magnitudes != {"B"})
        return DIMENSIONLESS if is_abbreviated and not any(each for _, each in suffixes) else None
    is_common = (
        2 * suffixes.total() >= total if is_known_unit(unit) else count >= _MIN_NUMBER_FRACTION * total
    )
    return unit if is_common and _is_unit(unit, is_spaced, is_measured) else None


def _get_marks(quantity: Quantity) -> str:
    """Return the decimal marks with which `quantity` can be read."""
    return "".join(mark for mark in ".," if remove_grouping(quantity.digits, mark) is not None)


def _is_identifier(patterns: Iterable[str]) -> bool:
    """Whether all cells have the same three or more groups of digits, as telephone numbers and IP addresses do."""
    shapes = {pattern.replace("0", "1") for pattern in patterns}
    return len(shapes) == 1 and bool(re.fullmatch(r"111([. ]111){2,}", shapes.pop()))


def examine_cells(
    cells: Sequence[str], dialect: Dialect, distinct_count: int = 0, rare_cells: Sequence[str] = ()
) -> ColumnEvidence:
    """`cells` are a sample of a column with `distinct_count` values. `rare_cells` are evidence without weight."""
    text = "\n".join((*cells, *rare_cells))
    if _PLAIN_CELLS.fullmatch(text) and not _MISPLACED_CHARACTER.search(text):
        if _DECIMAL_POINT.search(text) or "." not in text:
            return ColumnEvidence("." if "." in text else "")
    elif not re.search("[0-9]", text):
        return ColumnEvidence()
    weights = Counter(map(str.strip, cells))
    counts, examples = Counter[str](), dict[str, str]()
    for cell in filter(
        lambda cell: not dialect.is_missing_value(cell), dict.fromkeys((*weights, *rare_cells))
    ):
        pattern = _PATTERN_DIGITS.sub("1", cell) if len(cell) <= _MAX_CELL_CHARACTERS else "?"
        counts[pattern] += weights[cell]
        examples.setdefault(pattern, cell)
    quantities = {
        each: quantity for each in counts if (quantity := split_quantity(each)) and _get_marks(quantity)
    }
    if sum(map(counts.__getitem__, quantities)) < _MIN_NUMBER_FRACTION * counts.total() or _is_identifier(
        counts
    ):
        return ColumnEvidence()
    has_few_values = (distinct_count or len(weights)) <= _MAX_CODES
    separators = {
        each for pattern in quantities for each in (*quantities[pattern].digits, *re.findall(r"\(", pattern))
    }
    if not has_few_values and any(pattern.endswith("-") for pattern in quantities):  # Unlike the grade `2-`.
        separators.add("(")
    unit = _find_unit(quantities, counts, not has_few_values or not separators.isdisjoint(".,"))
    if unit is None:
        quantities = {
            each: value for each, value in quantities.items() if not (value.unit or value.magnitude)
        }
        if sum(map(counts.__getitem__, quantities)) < _MIN_NUMBER_FRACTION * counts.total():
            return ColumnEvidence()
    evidence = ColumnEvidence(separators=separators, unit=unit or "", has_few_values=has_few_values)
    number_format = NumberFormat(False, True, evidence.unit)
    others = [each for each, quantity in quantities.items() if number_format.get_factor(quantity) is None]
    if others and (
        has_few_values
        or 2 * sum(counts[each] for each in others if not is_known_unit(quantities[each].unit))
        > 0.4 * counts.total()
    ):
        return ColumnEvidence()
    evidence.other_unit_cell = examples[others[0]] if others else ""
    _add_decimal_evidence(evidence, quantities, counts, examples)
    evidence.suggests_grouping &= bool(re.search(r"[.,][0-9][0-9]0\b", text))
    return evidence


def _add_decimal_evidence(
    evidence: ColumnEvidence,
    quantities: Mapping[str, Quantity],
    counts: Counter[str],
    examples: Mapping[str, str],
) -> None:
    votes: Counter[str] = Counter()
    for pattern, quantity in quantities.items():
        if len(marks := _get_marks(quantity)) == 1:
            votes[marks] += counts[pattern]
        elif re.search("[.,]", quantity.digits):
            evidence.ambiguous_cell = evidence.ambiguous_cell or examples[pattern]
        elif re.fullmatch("1{2,3}", quantity.digits):
            evidence.suggests_grouping = True
    if votes:
        evidence.decimal_mark, evidence.ambiguous_cell = votes.most_common(1)[0][0], ""
        evidence.is_mark_rare = 2 * votes.total() < counts.total()


@dataclass
class _TableEvidence:
    delimiter: str
    #: The decimal marks that some column shows, or the one that the key `decimal` gives.
    marks: set[str]
    is_given: bool

    def choose_mark(self, column: ColumnEvidence) -> str:
        """Return the decimal mark of `column`, which has an `ambiguous_cell`; empty if it stays ambiguous."""
        own = "," if "," in column.ambiguous_cell else "."
        if self.is_given:
            return next(iter(self.marks))
        if own == "," and column.unit in _POINT_CURRENCIES:
            return "."
        if own == "." and "," not in self.marks and (column.suggests_grouping or column.unit in ("€", "EUR")):
            return ""
        if (
            own == "." and self.marks == {","} and self.delimiter == ","
        ):  # Those commas may separate a list's items.
            return ""
        if len(self.marks) == 1:
            return next(iter(self.marks))
        # A decimal comma is rare in a file that commas delimit, and likely in one that semicolons do.
        return (
            "."
            if self.delimiter in ("", ",") or (own == "." and not self.marks and self.delimiter != ";")
            else ""
        )


def _get_separator(column: ColumnEvidence, mark: str, table_mark: str) -> str:
    """Return the value of the key `thousands` that `column`, whose decimal mark is `mark`, needs."""
    other_mark, name = (",", "comma") if mark == "." else (".", "point")
    if mark != table_mark:
        # Among decimal points, `1,2` is more likely a list than a number, unless the column has many such cells.
        is_list = not (column.unit or other_mark in column.separators) and (
            column.has_few_values or column.is_mark_rare
        )
        return "" if is_list and mark == "," else name
    if other_mark in column.separators or "(" in column.separators:
        return name
    return "space" if " " in column.separators else "apostrophe" if "'" in column.separators else ""


def apply_number_formats(
    dialect: Dialect, columns: Mapping[str, ColumnEvidence], keys: TableSection, delimiter: str
) -> tuple[Dialect, dict[str, tuple[str, str]]]:
    """Return `dialect` with the formats that `columns` show and `keys` leave open.

    Also return, for each column that cannot be read as numbers without a key, a cell and the cause.
    """
    thousands, units = (map_settings(map(split_setting, specs)) for specs in (keys.thousands, keys.units))
    marks = {each.decimal_mark for each in columns.values()} - {""}
    is_given = keys.given("decimal") or thousands.get("") in ("point", "comma")
    if is_given:
        marks = {"," if keys.decimal == "comma" or thousands.get("") == "point" else "."}
    table, table_mark = _TableEvidence(delimiter, marks, is_given), "," if marks == {","} else "."
    found_thousands, found_units, problems = {}, {}, {}
    for name, column in columns.items():
        if column.unit and not get_setting(units, name):
            found_units[name] = column.unit
        if column.other_unit_cell:
            cause = f"is not in the column's unit, {column.unit}, or in one that converts to it; correct it"
            problems[name] = column.other_unit_cell, cause
        if get_setting(thousands, name) or not column.separators - set("01"):
            continue
        mark = table.choose_mark(column) if column.ambiguous_cell else column.decimal_mark or table_mark
        if not mark:
            own = "comma" if "," in column.ambiguous_cell else "point"
            cause = (
                f"may have a decimal {own} or a thousands separator; use --set train_set.decimal={own} for the first, "
                f"or --set train_set.thousands={own} for the second"
            )
            problems[name] = column.ambiguous_cell, cause
        elif separator := _get_separator(column, mark, table_mark):
            found_thousands[name] = separator
    has_decimal_comma = table_mark == ","
    return replace(
        dialect,
        decimal_comma=has_decimal_comma,
        delimiters=get_delimiters(keys.delimiter, has_decimal_comma),
        thousands=thousands | found_thousands,
        units=units | found_units,
    ), problems
