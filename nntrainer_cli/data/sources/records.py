"""Rows that name their own cells, such as a Python caller's dicts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched, chain, repeat
from operator import contains, itemgetter
from typing import Any

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.errors import InputError, warn

type Record = Mapping[Any, Any]
#: Consecutive records, after their row numbers.
type Records = tuple[Sequence[int], Sequence[Record]]


def format_cell(value: Any, decimal_comma: bool) -> str:
    """Return `value` as a delimited file would hold it."""
    if isinstance(value, str) or value is None:
        return value or ""
    return str(value).replace(".", ",") if decimal_comma and hasattr(value, "is_integer") else str(value)


class RecordSource(TableSource):
    """The stream is an iterable of mappings. The columns are the first one's keys, and the required columns.

    A key that a record lacks is a missing cell.
    """

    _batch_records = 256

    @property
    def selected_positions(self) -> Mapping[str, int]:
        """The position of each selected column among the first record's keys; past them if it has no such key."""
        return self._selected

    def _read_records(self) -> Iterator[Records]:
        for records in batched(self._stream, self._batch_records, strict=False):
            self.row += len(records)
            yield range(self.row - len(records), self.row), records

    def _parse_lines(
        self, rows: Sequence[int], lines: Sequence[str], parse: Callable[[str], Record]
    ) -> Iterator[Records]:
        """Yield the record of each line that is not blank. An InputError from `parse` rejects the line."""
        records: dict[int, Record] = {}
        for row, line in zip(rows, lines, strict=True):
            try:
                if line.strip():
                    records[row] = parse(line)
            except InputError as error:
                if records:
                    yield list(records), list(records.values())
                records = {}
                self._reject_row(row, str(error))
        if records:
            yield list(records), list(records.values())

    def _read_header(self) -> list[str]:
        batches = self._read_records()
        if (first := next(batches, None)) is None:
            raise self.origin.error("has no rows")
        self._batches: Iterator[Records] = chain([first], batches)
        self._hint = ""
        names = list(map(str, first[1][0]))
        if not (self.dialect.allows_missing or self.on_bad_row):
            self.require_columns(self._required, names)
        elif self.dialect.allows_missing:
            self._require_any_column(first[1])
        present = set(map(column_key, names))
        expected = dict.fromkeys((*self._required, *self.dialect.optional))
        return names + [name for name in expected if column_key(name) not in present]

    def _require_any_column(self, records: Sequence[Record]) -> None:
        """Reject `records` that have none of the required features, since every input would be imputed."""
        labels = set(map(column_key, self.dialect.label_columns))
        features = [name for name in self._required if column_key(name) not in labels]
        names = list(map(str, dict.fromkeys(chain.from_iterable(records))))
        if features and set(map(column_key, features)).isdisjoint(map(column_key, names)):
            raise self.origin.error(
                f"has none of the columns {', '.join(features):.200}; its keys are: {', '.join(names) or 'none':.200}"
            )

    def _read_blocks(self) -> Iterator[SourceBatch]:
        # Where a missing cell is imputed, a misspelt key would go unnoticed: each column gets one warning.
        required = self._required if self.dialect.allows_missing else ()
        self._unreported = set(self.find_columns(required, optional=True).values())
        for rows, records in self._batches:
            yield self._create_batch(self._read_columns(rows, records), rows)

    def _read_columns(self, rows: Sequence[int], records: Sequence[Record]) -> Mapping[str, Column]:
        columns: dict[str, Column] = {}
        for name, position in self._selected.items():
            values = self._get_values(rows, records, position)
            is_text = set(map(type, values)) == {str}
            columns[name] = (
                values
                if is_text
                else list(map(format_cell, values, repeat(self.dialect.has_decimal_comma(name))))
            )
        return columns

    def _get_values(self, rows: Sequence[int], records: Sequence[Record], position: int) -> list[Any]:
        """Return the column at `position`, under its own name or else under another spelling."""
        name = self.names[position]
        if all(map(contains, records, repeat(name))):
            return list(map(itemgetter(name), records))
        values = []
        for row, record in zip(rows, records, strict=True):
            similar = (key for key in reversed(list(record)) if column_key(str(key)) == self._keys[position])
            key = name if name in record else next(similar, None)
            values.append(None if key is None else record[key])
            if key is None and position in self._unreported:
                self._unreported.remove(position)
                cause = "the row has no such key, so it counts as missing; null says so"
                warn(self.origin.within(f"row {row}, column '{name}'").about(cause))
        return values
