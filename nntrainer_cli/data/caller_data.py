"""The forms in which a Python caller passes raw data: rows, columns, data frames, and iterables of those."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import batched, chain
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.errors import InputError

if TYPE_CHECKING:
    from nntrainer_cli.data.cells import Dialect
    from nntrainer_cli.data.disk_arrays import Origin
    from nntrainer_cli.data.sources.table import TableSource

#: Rows, or columns by name.
type Table = Sequence[Mapping[Any, Any]] | Mapping[Any, Column]

#: What messages call such data.
ROWS_NAME = "the rows"
_SCALAR_TYPES = {str, float, int, bool, type(None), np.float64, np.int64}
_SPOOLED_ROW_COUNT = 64


def _is_column(value: Any) -> bool:
    return type(value) not in _SCALAR_TYPES and (isinstance(value, list | tuple) or np.ndim(value) > 0)


def is_row(data: Mapping[Any, Any]) -> bool:
    return _SCALAR_TYPES.issuperset(map(type, data.values())) or not any(map(_is_column, data.values()))


def is_frame(data: Any) -> bool:
    return hasattr(data, "to_dict") and hasattr(data, "columns")


def _get_frame_columns(frame: Any) -> dict[Any, Any]:
    """Return the columns of a data frame, and each named level of its index, as its Parquet file has them."""
    columns = dict(frame.items())
    for name in getattr(getattr(frame, "index", None), "names", ()):
        if name is not None and name not in columns:
            columns[name] = frame.index.get_level_values(name).to_series()
    return columns


def to_table(data: Any) -> Table | None:
    """From a data frame, a dict of columns, a row's dict, or several of those. None for anything else."""
    if hasattr(data, "to_dict"):
        data = _get_frame_columns(data) if is_frame(data) else data.to_dict()
    if isinstance(data, Mapping):
        if is_row(data):
            return [data]
        if len({len(column) if _is_column(column) else None for column in data.values()}) > 1:
            raise InputError("a dict must have one value for each column, or equally many for all")
        return data
    if isinstance(data, list | tuple) and all(issubclass(each, Mapping) for each in set(map(type, data))):
        return data
    return None


def peek_first(items: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """Return the first of `items`, or None, and an iterable that still has it."""
    iterator = iter(items)
    first = next(iterator, None)
    return first, chain([first], iterator) if iterator is items and first is not None else items


class RecordBatches:
    """A caller's data set, which a data section reads in place of its file, as often as it needs to.

    `data` is a table, or an iterable of records or of data frames. An iterator is copied to a file in `files`.
    """

    def __init__(self, data: Any, files: ExitStack) -> None:
        self._batches: Iterable[Any]
        is_table = is_frame(data) or isinstance(data, Mapping)
        if is_table and isinstance(data := to_table(data), Mapping):
            self._has_columns, self._batches = True, [data]
            return
        first, data = peek_first(data)
        self._has_columns = is_frame(first)
        self._batches = data if self._has_columns else [data]
        if isinstance(data, Iterator):
            from nntrainer_cli.data.object_spool import ObjectSpool

            self._batches = spool = ObjectSpool(files)
            for batch in data if self._has_columns else batched(data, _SPOOLED_ROW_COUNT, strict=False):
                spool.append(batch)

    def _iterate_columns(self) -> Iterator[Mapping[Any, Column]]:
        for index, batch in enumerate(self._batches):
            if not isinstance(columns := to_table(batch), Mapping):
                raise InputError(f"item {index} (counting from 0) is {batch!r:.60}; expected a data frame")
            yield columns

    def iterate_rows(self) -> Iterator[Any]:
        """Yield the caller's own items, or a dict for each row of its columns."""
        if not self._has_columns:
            return chain.from_iterable(self._batches)
        return (
            dict(zip(columns, row, strict=True))
            for columns in self._iterate_columns()
            for row in zip(*columns.values(), strict=True)
        )

    def _iterate_mappings(self, origin: Origin) -> Iterator[Mapping[Any, Any]]:
        for number, row in enumerate(self.iterate_rows(), 1):
            if not isinstance(row, Mapping):
                raise origin.within(f"row {number}").error(f"is {row!r:.60}; expected a dict by column")
            yield row

    def open_source(self, origin: Origin, dialect: Dialect, required: Sequence[str]) -> TableSource:
        from nntrainer_cli.data.sources.memory import ColumnSource, RowSource

        if not self._has_columns:
            return RowSource(self._iterate_mappings(origin), origin, dialect, required)
        first, tables = peek_first(self._iterate_columns())
        source = ColumnSource(tables, origin, dialect, required)
        source.require_columns(required, list(map(str, first)))  # Otherwise a whole column would be imputed.
        return source
