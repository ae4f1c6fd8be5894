"""Columns of numbers: parsing them, and the feature of a label that consists of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, filterfalse
from typing import Any, cast

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import Dialect
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.features.feature import FLOAT32_MAX, Feature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sources.byte_column import ByteColumn, ByteTable
from nntrainer_cli.data.sources.decimals import parse_decimals
from nntrainer_cli.data.sources.float_column import FloatColumn
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.statistics import statistics
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: The cells that become Python objects together.
_FLOAT_CHUNK_CELLS = 2048
_BOOLEANS = {"true": 1.0, "false": 0.0}
#: A label is hard to learn unless the larger of its absolute mean and its deviation lies between these.
_LEARNABLE_SCALE = (0.01, 100.0)


class NumberParser:
    def __init__(self, dialect: Dialect, allows_missing: bool, key: str, missing_error: str = "") -> None:
        """With `allows_missing`, a missing cell is NaN. Otherwise it is `missing_error`, or one that suggests `key`."""
        self._dialect, self._allows_missing = dialect, allows_missing
        self._key, self._missing_error = key, missing_error
        self._get_format = cache(dialect.get_number_format)
        self.has_missing_markers = bool(dialect.missing_values)

    def preload(self, batch: SourceBatch, columns: Sequence[str]) -> Array:
        """Do the part of `parse` that has no side effects. `parse` finds the result in `batch.parsed`."""
        plain = list(filterfalse(self._get_format, columns))
        return self._parse_plain(batch.columns, plain).reshape(len(plain), batch.row_count)

    def parse(self, batch: SourceBatch, columns: Sequence[str]) -> Array:
        """Return float64 [rows, columns]."""
        formats = list(map(self._get_format, columns))
        values = batch.parsed.pop(self) if self in batch.parsed else self.preload(batch, columns)
        if any(formats):
            from nntrainer_cli.data.sources.formatted_numbers import parse_formatted_numbers

            pairs, rows_of_plain = zip(columns, formats, strict=True), iter(values)
            values = np.array(
                [
                    parse_formatted_numbers(batch[column], own) if own else next(rows_of_plain)
                    for column, own in pairs
                ]
            )
        is_plain = np.abs(values) <= FLOAT32_MAX
        for number in self._dialect.missing_numbers:
            is_plain &= values != number
        for index in np.flatnonzero(~is_plain.all(axis=1)).tolist():
            rows = np.flatnonzero(~is_plain[index])
            parse = partial(self.parse_cell, column=columns[index])
            values[index, rows] = batch.map_to_numbers(columns[index], parse, (self, formats[index]), rows)
        return values.T

    def _parse_plain(self, table: Mapping[str, Column], names: Sequence[str]) -> Array:
        """Return the values of all cells, a column after another. A cell that needs `parse_cell` is NaN."""
        if names and isinstance(table, ByteTable):
            return self._parse_bytes(table.concatenate_columns(names))
        columns = list(map(table.__getitem__, names))
        if any(isinstance(column, FloatColumn) for column in columns):
            return np.concatenate(
                [
                    each.values if isinstance(each, FloatColumn) else self._parse_plain(table, [name])
                    for name, each in zip(names, columns, strict=True)
                ]
            )
        if not (columns and all(isinstance(column, ByteColumn) for column in columns)):
            return self._parse_floats(list(chain.from_iterable(columns)))
        return self._parse_bytes(ByteColumn.concatenate(cast(Sequence[ByteColumn], columns)))

    def _parse_bytes(self, cells: ByteColumn) -> Array:
        values = parse_decimals(cells, "," if self._dialect.decimal_comma else ".")
        if len(rows := np.flatnonzero(np.isnan(values))):
            rows = rows[cells.ends[rows] > cells.starts[rows]]
            for start in range(0, len(rows), _FLOAT_CHUNK_CELLS):
                chunk = rows[start : start + _FLOAT_CHUNK_CELLS]
                values[chunk] = self._parse_floats(list(cells[chunk]))
        return values

    def _parse_floats(self, cells: list[str]) -> Array:
        """Parse `cells` with `float`, without a Python call for each. All are NaN if one needs more checks."""
        text = "\0".join(cells)
        if self._dialect.decimal_comma and text.isascii() and text.count("\0") < len(cells):
            cells = text.replace(".", "?").replace(",", ".").split("\0")
        if "_" not in text and (text.isascii() or not self._dialect.decimal_comma):
            with suppress(ValueError):
                return np.fromiter(map(float, cells), np.float64, len(cells))
        return np.full(len(cells), np.nan)

    def parse_cell(self, cell: str, column: str) -> float:
        dialect, number_format = self._dialect, self._get_format(column)
        if not (number_format or dialect.decimal_comma or dialect.missing_values or "_" in cell):
            try:
                if abs(number := float(cell)) <= FLOAT32_MAX:
                    return number
            except ValueError:
                pass
        value = number_format.parse(cell) if number_format else parse_number(cell, dialect.decimal_comma)
        if value in dialect.missing_numbers or dialect.is_missing_value(cell):
            if self._allows_missing:
                return math.nan
            cause = f"{cell.strip()[:60]!r} is not a number" if cell.strip() else "the cell is empty"
            raise InputError(
                self._missing_error or f"{cause}; expected a number, or '{self._key} = true' in [train_set]"
            )
        value = _BOOLEANS.get(cell.strip().lower(), value)
        if value is not None and abs(value) <= FLOAT32_MAX:
            return value
        hint, suggested_key = (
            self._get_hint(cell, column) if value is None else (" that float32 can hold", "")
        )
        raise InputError(f"{cell.strip()[:60]!r} is not a number{hint}", suggested_key=suggested_key)

    def _get_hint(self, cell: str, column: str) -> tuple[str, str]:
        """Return the end of the error about `cell`, and the key that it suggests."""
        from nntrainer_cli.data.number_format import NumberFormat, suggest_format

        decimal_comma, number_format = self._dialect.decimal_comma, self._get_format(column)
        hint, key = suggest_format(cell, column, number_format or NumberFormat(decimal_comma, False, ""))
        if not number_format and parse_number(cell, not decimal_comma) is not None:
            mark = "point" if decimal_comma else "comma"
            return (
                f"; if that is a decimal {mark}, set 'decimal = {mark}'{hint * (key == 'thousands')}",
                "decimal",
            )
        if not hint and self._key == "fill_missing":
            hint = "; for a column that is not of numbers, see the keys 'categories', 'dates' and 'ignore'"
        return hint, key


class NumberFeature(Feature):
    """A label with a column for each of its values."""

    is_tabular = True

    def __init__(
        self,
        dims: Dims,
        columns: Sequence[str],
        parser: NumberParser,
        scaling: Scaling | None = None,
        *,
        is_probability: bool = False,
        normalize: bool = False,
        warn_scale: Callable[[str], None] | None = None,
    ) -> None:
        """With `normalize`, `fit` standardizes the values. Otherwise it tells `warn_scale` if they need that."""
        super().__init__(dims, scaling)
        self.columns, self.is_probability = tuple(columns), is_probability
        self._parser, self._normalize, self._warn_scale = parser, normalize, warn_scale

    def parse(self, batch: SourceBatch) -> Array:
        values = self._parser.parse(batch, self.columns)
        if self.is_probability and (is_invalid := (values < 0) | (values > 1)).any():
            row, index = np.unravel_index(is_invalid.argmax(), values.shape)
            cause = f"{values[row, index]:g}, but a classifier's labels lie between 0 and 1"
            raise batch.locate_cell(int(row), self.columns[index]).error(cause)
        return values

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        if not (rows and (self._normalize or self._warn_scale)):
            return
        chunks = chain.from_iterable(values.take_blocks(rows))
        complete = (chunk[~np.isnan(chunk).any(axis=1)] for chunk in chunks)
        means, deviations = statistics(complete, values.size)
        if self._normalize:
            self.scaling = self.scaling.with_statistics(means, deviations)
            return
        for name, mean, deviation in zip(self.columns, means, deviations, strict=True):
            if self._warn_scale and not _LEARNABLE_SCALE[0] < max(abs(mean), deviation) < _LEARNABLE_SCALE[1]:
                self._warn_scale(
                    f"'{name}' is about {mean:.3g}, give or take {deviation:.3g}, which is hard to learn"
                )
                return

    def get_state(self) -> dict[str, Any]:
        return {"label_mean": self.scaling.transform.mean, "label_std": self.scaling.transform.std}
