"""A Python caller's tables: a sequence of rows, or columns by name. Numbers stay numbers."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.sources.byte_column import ByteColumn
from nntrainer_cli.data.sources.decimals import MAX_EXACT_INTEGER
from nntrainer_cli.data.sources.float_column import FloatColumn
from nntrainer_cli.data.sources.records import Record, Records, RecordSource, format_cell
from nntrainer_cli.ops.tensor import Array

#: The rows that are converted together. More would not stay in the processor's cache.
_BATCH_ROWS = 2048
#: For fewer values, array operations take longer than formatting and parsing each does.
_MIN_ARRAY_VALUES = 16


def _format_numbers(is_integer: bool, nan_is_none: bool, decimal_comma: bool, values: Array) -> ByteColumn:
    """Return the text of the caller's objects that became the float64 `values`."""
    objects = (np.nan_to_num(values).astype(np.int64) if is_integer else values).astype(object)
    if nan_is_none:
        objects[np.isnan(values)] = None
    return ByteColumn.from_cells(map(format_cell, objects, repeat(decimal_comma), strict=False))


def _convert_numbers(values: Any, types: set[type], decimal_comma: bool) -> FloatColumn | None:
    """Return None unless float64 holds `values`, whose items have `types`, so that their text can be restored."""
    number_types = types - {type(None)}
    is_integer = all(each is int or issubclass(each, np.integer) for each in number_types)
    if len(values) < _MIN_ARRAY_VALUES or not (is_integer or number_types <= {float, np.float64}):
        return None
    try:
        numbers = np.asarray(values, np.float64)
    except OverflowError:
        return None
    if is_integer and (np.abs(numbers) >= MAX_EXACT_INTEGER).any():
        return None
    has_none = types != number_types
    if has_none and np.count_nonzero(np.isnan(numbers)) > values.count(None):
        return None
    return FloatColumn(numbers, partial(_format_numbers, is_integer, has_none, decimal_comma))


def _convert_column(values: Any, decimal_comma: bool) -> Column:
    """Return a list or an array of `values` as a column with the cells that `format_cell` gives."""
    is_typed = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind not in "OU"
    if not (is_typed or isinstance(values, list)):
        values = values.tolist() if isinstance(values, np.ndarray) and values.ndim == 1 else list(values)
    types = {values.dtype.type} if is_typed else set(map(type, values))
    if types == {str}:
        return list(values)
    return _convert_numbers(values, types, decimal_comma) or [
        *map(format_cell, values, repeat(decimal_comma), strict=False)
    ]


def _convert_series(series: Any) -> Any:
    """Return a column of a data frame as an array, in which a missing value is NaN or None."""
    kind = series.dtype.kind if isinstance(series.dtype, np.dtype) else "O"
    if kind in "iuf":
        return series.to_numpy(np.float64 if kind == "f" else None)
    if kind != "M":
        return series.to_numpy(object, na_value=None)
    # A timestamp's text, as `str` gives it, but without an object for each.
    codes, times = series.factorize()
    seconds = (times := times.to_numpy()).astype("datetime64[s]")
    if (seconds != times).any():
        return np.where(codes < 0, None, series.to_numpy(object))
    texts = np.strings.replace(np.datetime_as_string(seconds), "T", " ").tolist() if len(times) else []
    return np.array([*texts, None], object)[codes]


class RowSource(RecordSource):
    """The stream is an iterable of mappings."""

    _batch_records = _BATCH_ROWS

    def _read_columns(self, rows: Sequence[int], records: Sequence[Record]) -> dict[str, Column]:
        return {
            name: _convert_column(
                self._get_values(rows, records, position), self.dialect.has_decimal_comma(name)
            )
            for name, position in self._selected.items()
        }


class ColumnSource(RowSource):
    """The stream is an iterable of tables, each of which maps names to columns of equal length.

    A batch is one record, whose values are their slices.
    """

    def _read_records(self) -> Iterator[Records]:
        for table in self._stream:
            columns = {
                name: _convert_series(each) if hasattr(each, "iloc") else each for name, each in table.items()
            }
            row_count = len(next(iter(columns.values()), ()))
            for start in range(0, row_count, _BATCH_ROWS):
                rows = range(self.row, self.row + min(_BATCH_ROWS, row_count - start))
                self.row = rows.stop
                yield rows, [{name: column[start : start + len(rows)] for name, column in columns.items()}]

    def _get_values(self, rows: Sequence[int], records: Sequence[Record], position: int) -> Any:
        (column,) = super()._get_values(rows[:1], records, position)
        return [None] * len(rows) if column is None else column
