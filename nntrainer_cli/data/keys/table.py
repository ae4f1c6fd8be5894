"""The keys that all sections of tables have, and the syntax of their values."""

import codecs
import io
import re
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import ValueType
from nntrainer_cli.data.keys.common import AnomalyKeys, LabelScaling
from nntrainer_cli.data.keys.stored import HEAD, SOURCE, Stored
from nntrainer_cli.data.limits import MAX_CATEGORIES

_NORMAL = ("0", "false", "no", "normal", "ok", "good", "healthy")
DEFAULT_GROUND_TRUTHS = ("label", "anomaly", "is_anomaly")
_COLUMNS, _STATISTICS = Stored("table", "columns"), Stored("table", "statistics")
DATE_PARTS = ("trend", "year", "week", "day")
#: The units of `time_step`. A month and a year have their mean lengths.
STEP_SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "business day": 86_400,
    "week": 604_800,
    "month": 2_629_746,
    "year": 31_556_952,
}


@lru_cache(maxsize=256)
def split_count(spec: str) -> tuple[str, int]:
    """`town:30`. Raises ValueError."""
    name, _, count = (part.strip() for part in spec.rpartition(":"))
    if not (name and count.isdecimal() and len(count) < 10 and 0 < int(count) <= MAX_CATEGORIES):
        raise ValueError(
            f"expected each column with its number of inputs (1 to {MAX_CATEGORIES}), as in town:30"
        )
    return name, int(count)


def split_date(spec: str) -> tuple[str, list[str]]:
    """`sold:trend+week`. Anything else is all name, and has every part."""
    name, _, rest = spec.rpartition(":")
    parts = [part.strip().lower() for part in rest.split("+")]
    return (name.strip(), parts) if name and set(parts) <= set(DATE_PARTS) else (spec, list(DATE_PARTS))


def split_step(text: str) -> tuple[float, str]:
    """`15 minutes` gives its count and a key of `STEP_SECONDS`. A plain number has an empty unit. Raises ValueError."""
    number, *words = text.lower().partition(" from ")[0].split() or [""]
    unit = " ".join(words).removesuffix("s")
    with suppress(ValueError):
        count, is_calendar = float(number), unit in ("business day", "month", "year")
        if (
            1e-9 <= count < 1e18
            and (not unit or unit in STEP_SECONDS)
            and (count.is_integer() or not is_calendar)
        ):
            return count, unit
    raise ValueError(
        f"expected a positive number, alone or before a unit ({', '.join(STEP_SECONDS)}), as in 15 minutes"
    )


def split_hours(text: str) -> tuple[int, int, str] | None:
    """`1 hour from 09:00 to 16:00 on Mon Tue` gives both times in seconds, and a NumPy weekmask. Raises ValueError."""
    if not (hours := text.lower().partition(" from ")[2]):
        return None
    time = r"((?:[01]?\d|2[0-3])(?::[0-5]\d){1,2})"
    if match := re.fullmatch(rf"{time} to {time}(?: on((?: (?:mon|tue|wed|thu|fri|sat|sun))+))?", hours):
        first, last = (
            sum(int(part) * size for part, size in zip(each.split(":"), (3600, 60, 1), strict=False))
            for each in match.group(1, 2)
        )
        if first < last and split_step(text)[1] in ("second", "minute", "hour"):
            return first, last, (match[3] or "1111111").title()
    raise ValueError(
        "expected a step of at most hours and two rising times, as in 1 hour from 09:00 to 16:00 on Mon Tue"
    )


def _parse_step(text: str) -> str:
    return text if split_hours(text) else format_step(*split_step(text))


def format_step(count: float, unit: str) -> str:
    return f"{count:.15g} {unit}{'s' if unit and count != 1 else ''}".strip()


def _parse_counted(text: str) -> str:
    return "{}:{}".format(*split_count(text))


Counted = Annotated[str, ValueType("column:count", _parse_counted)]
StepSpec = Annotated[str, ValueType("number and unit", _parse_step)]
DateSpec = Annotated[str, ValueType("column or column:parts", str)]


def split_setting(spec: str) -> tuple[str, str]:
    """`price:$`. The column is empty if there is no colon."""
    name, _, value = spec.rpartition(":")
    return name.strip(), value.strip()


def _parse_thousands(text: str) -> str:
    name, separator = split_setting(text)
    if separator.lower() not in ("comma", "point", "space", "apostrophe"):
        raise ValueError(
            "expected comma, point, space or apostrophe, alone or after a column, as in price:comma"
        )
    return f"{name}:{separator.lower()}"


def _parse_unit(text: str) -> str:
    if not all(split_setting(text)):
        raise ValueError("expected each column with its unit, as in weight:kg")
    return text


def _parse_encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(b"\0\0\0\0"), text, "surrogateescape")
    except LookupError:
        raise ValueError("expected the name of a text encoding, such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(text).name


class DialectKeys:
    """How a file of rows is written, whatever its cells mean."""

    format_keys: ClassVar[tuple[str, ...]] = (
        *("delimiter", "encoding", "skip_rows", "quoting"),
        *("header", "column_names", "row_names", "sheet"),
    )

    delimiter: Literal["comma", "semicolon", "tab", "pipe", "space"] | None = prop(
        None,
        doc="By default the one that the header has. `space` adds runs of spaces to those that are tried.",
    )
    encoding: Annotated[str, ValueType("encoding", _parse_encoding)] = prop(
        "utf-8", doc="Such as `utf-16` or `cp1252`."
    )
    quoting: Literal["standard", "none"] | None = prop(
        None,
        doc="`none` if quotation marks are part of the text. By default they enclose cells, and a cell that seems "
        "to hold whole rows is an error; `standard` accepts it.",
    )
    skip_rows: int = prop(0, min=0, doc="Lines to pass over before looking for the header.")
    header: bool = prop(
        True, doc="`false` for a file without one. Its columns are then `column1`, `column2` and so on."
    )
    column_names: tuple[str, ...] = prop((), doc="With `header = false`, the names of all columns, in order.")
    row_names: bool = prop(
        False,
        doc="Each row starts with its name, for which the header has no cell, as R's `write.table` writes it.",
    )
    sheet: str | None = prop(None, doc="The name of a workbook's sheet. It is needed if several hold data.")


class TableKeys(DialectKeys, AnomalyKeys, LabelScaling):
    """Only declarations. `TableSection` gives them their meaning."""

    format_keys: ClassVar[tuple[str, ...]] = (
        *("decimal", "date_order", "directory_column", "file_column"),
        *("thousands", "units", "exact_spelling"),
        *("ignore", "keep", "missing_values", "skip_unlabelled", "truth", "normal"),
    )

    training_keys: ClassVar[tuple[str, ...]] = ("split",)

    path: Path = prop(
        doc="A file, or a pattern such as `logs/*.csv`; files are read in the order of their names, or of `time`."
    )
    features: tuple[str, ...] = _COLUMNS.prop(
        (), doc="The input's columns, in order. By default all named columns that no other key takes."
    )
    label: tuple[str, ...] = HEAD.prop(
        ("label",),
        aliases=("labels",),
        doc="The column of classes (text or numbers), or a column of numbers for each output.",
    )
    head_labels: tuple[str, ...] = Stored("later_heads", "files").prop(
        (), doc="The label columns of the heads after the first, each as `HEAD:COLUMN`."
    )
    ignore: tuple[str, ...] = prop((), doc="Columns that are no features, where `features` is left out.")
    keep: tuple[str, ...] = prop((), doc="Columns, such as an ID, that `infer` copies to its predictions.")
    categories: tuple[Counted, ...] = _COLUMNS.prop(
        (), doc="Features of text, as in `town:30`: each of the 30 commonest values gets an input of 0 or 1."
    )
    bins: tuple[Counted, ...] = _COLUMNS.prop(
        (),
        doc="Features of numbers, as in `age:8`: 8 more inputs, each rising across an eighth of the values.",
    )
    balance_bins: bool = prop(
        False,
        doc="Let a frequent value, such as 0, take at most one of `bins`, so that rarer values get the others.",
    )
    dates: tuple[DateSpec, ...] = _COLUMNS.prop(
        (),
        doc="Features of dates or times, as in `sold` or `sold:trend+week`: 1 input for `trend`, and 2 each "
        "for `year`, `week` and `day`.",
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = prop(
        None, doc="How to read a date such as 01/02/2024 or 23-01-05."
    )
    fill_missing: bool = prop(
        False, doc="A missing number or date takes the one before it in its window, else the training mean."
    )
    flag_missing: tuple[str, ...] = _COLUMNS.prop(
        (), doc="Features that get one more input, after all others, which is 1 where the cell was missing."
    )
    missing_values: tuple[str, ...] = prop((), doc="More spellings of a missing cell, such as `-999`.")
    skip_unlabelled: bool = prop(False, doc="Leave out the samples whose label is missing.")
    normalize: Literal["false", "true", "standard", "minmax", "strict"] = prop(
        "false",
        aliases=("normalise",),
        doc="Bring each feature to mean 0 and deviation 1 (`true`, `standard`) or to 0..1, by the training rows. "
        "`strict`, for anomalies, is `standard` but magnifies a change of a constant feature, and `flag_missing`.",
    )
    normalize_labels: bool = prop(
        False,
        aliases=("normalise_labels",),
        doc="Train a regression on labels of mean 0 and deviation 1. Errors and predictions keep their units.",
    )
    window: int = _COLUMNS.prop(
        1, min=1, doc="Rows in a sample. The input is `features:1:window` (conv1d) or `1:window:features`."
    )
    stride: int = SOURCE.prop(1, min=1, doc="Rows from the start of one window to the start of the next.")
    horizon: int = HEAD.prop(
        0,
        min=0,
        doc="Forecast: take the label from this many rows after the window. `valid_split` takes the latest rows.",
    )
    first_step: int | None = HEAD.prop(
        None,
        min=1,
        doc="Forecast every step from this one to `horizon`. The label is then `1:steps:columns`.",
    )
    season: int | None = SOURCE.prop(
        None,
        min=1,
        doc="The rows in a forecast's cycle, or 1. With this key, `eval` adds the seasonal naive forecast and ridge "
        "regression.",
    )
    truth: str | None = prop(
        None,
        doc="With `false_alarm_rate`, the column that tells anomalies from normal rows, in the files that have it. "
        "By default `label`, `anomaly` or `is_anomaly`.",
    )
    normal: tuple[str, ...] = prop(_NORMAL, doc="The values of that column that are no anomaly.")
    group: str | None = SOURCE.prop(
        None,
        unapplied="",
        doc="A column, such as a device's name. No window crosses a group, and `valid_split` takes whole ones.",
    )
    time: tuple[str, ...] = SOURCE.prop(
        (),
        doc="The column of dates or numbers by which rows and files are sorted, or the parts of one, as in "
        "`date, time` or `year, month`.",
    )
    time_step: StepSpec | None = SOURCE.prop(
        None,
        doc="The interval between rows, such as `15 minutes`, `1 business day` or `1 month`; a plain number if "
        "`time` holds no dates. `window` and `horizon` then count such steps, and missing rows are imputed.",
    )
    split: Literal["stratified", "latest", "files"] = prop(
        "stratified",
        doc="`latest`: `valid_split` takes the last rows (of each class, or of each `group`), for a log whose "
        "consecutive rows are alike. `files`: it takes whole files.",
    )
    decimal: Literal["point", "comma"] = prop("point", doc="`comma` for numbers written as 1,5.")
    thousands: tuple[Annotated[str, ValueType("separator or column:separator", _parse_thousands)], ...] = (
        prop(
            (),
            doc="The thousands separator of all columns, or of one (`price:comma`): `comma`, `point` (which implies "
            "a decimal comma), `space` or `apostrophe`.",
        )
    )
    units: tuple[Annotated[str, ValueType("column:unit", _parse_unit)], ...] = prop(
        (),
        doc="The currency or unit that a column's numbers may carry, as in `price:$, rate:%, weight:kg`. `views:1` "
        "allows `5k` and `3M`.",
    )
    exact_spelling: tuple[str, ...] = prop(
        (),
        doc="Columns of classes or categories in which every spelling is a value of its own: `a` is not `A`, and "
        "`NA` is not missing.",
    )
    directory_column: str | None = prop(
        None,
        doc="Adds a column of this name, such as a `label`, which holds the name of each file's directory.",
    )
    file_column: str | None = prop(
        None, doc="Adds a column of this name, such as a `group`, which holds the name of each file."
    )

    #: One item for each of `categories`, of `bins` and of `features`.
    vocabulary: tuple[tuple[str, ...], ...] = _COLUMNS.field()
    #: The categories that are not matched by value, and those that are not folded either. See `CategoryFeature`.
    spelled_categories: tuple[str, ...] = _COLUMNS.field()
    exact_categories: tuple[str, ...] = _COLUMNS.field()
    edges: tuple[tuple[float, ...], ...] = _STATISTICS.field(
        lambda edges: all(low < high for own in edges for low, high in pairwise(own))
    )
    fill: tuple[float, ...] = _STATISTICS.field()
