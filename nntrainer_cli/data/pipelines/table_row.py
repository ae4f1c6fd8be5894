"""Encoding a single row of a table. Array operations on one cell take many times as long as parsing it does."""

from typing import Any

import numpy as np

from nntrainer_cli.data.features.feature import FLOAT32_MAX
from nntrainer_cli.data.features.table import TableFeature
from nntrainer_cli.data.locations import LocationColumns
from nntrainer_cli.data.pipelines.table import TablePipeline
from nntrainer_cli.data.sources.records import RecordSource, format_cell
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: Parsing the text of these gives what converting them does.
_NUMBER_TYPES = (float, int, np.float64)
#: Parsed cells are cached, so a longer one is left to the column path.
_MAX_CELL_CHARACTERS = 100


class RowEncoder:
    """Encodes the rows that have the keys of the first row of `source`, in that order.

    It leaves every error and warning to `TableStream`, which gives them a location.
    """

    def __init__(self, pipeline: TablePipeline, table: TableFeature, source: RecordSource) -> None:
        self._pipeline, self._table, self._origin = pipeline, table, source.origin
        positions, dialect = source.selected_positions, source.dialect

        def find_cell(name: str) -> tuple[int, bool]:
            return positions[name], dialect.has_decimal_comma(name)

        pairs = zip(table.columns, table.cell_parsers, strict=True)
        self._columns = [(*find_cell(name), *parser) for name, parser in pairs]
        self._kept = {name: find_cell(name) for name in dialect.optional}
        self._group = {name: find_cell(name) for name in positions.keys() & {pipeline.sampling.group}}

    @staticmethod
    def create(pipeline: TablePipeline, source: RecordSource, key_count: int) -> RowEncoder | None:
        """Return None unless a row is a sample of plain values, and its `key_count` keys name every feature."""
        table, sampling = pipeline.table, pipeline.sampling
        if not table or len(pipeline.inputs) > 1 or table.scaling.gives_indices:
            return None
        if sampling.is_sequential or sampling.stride > 1:
            return None
        pipeline.select_columns(source)
        for column in source.dialect.optional:
            source.select_columns([column], optional=True)
        is_complete = all(source.selected_positions[name] < key_count for name in table.columns)
        return RowEncoder(pipeline, table, source) if is_complete else None

    def parse_row(self, values: list[Any], row_number: int = 1) -> tuple[list[float], LocationColumns] | None:
        """Return the numbers of the row of `values` for `encode_rows`, and its location. None if it needs a message."""
        row: list[Any] = []
        try:
            for position, comma, parse, is_verbatim in self._columns:
                value = values[position]
                if is_verbatim and type(value) in _NUMBER_TYPES and abs(value) <= FLOAT32_MAX:
                    row.append(value)
                    continue
                cell = value if type(value) is str else format_cell(value, comma)
                if len(cell) > _MAX_CELL_CHARACTERS or (number := parse(cell)) is None:
                    return None
                row.append(number)
            return row, self._locate_row(values, row_number)
        except InputError:
            return None

    def encode_rows(self, numbers: list[float]) -> Array:
        """Return the model's input for the concatenated results of `parse_row`, of any encoder of the same table."""
        return self._table.encode_numbers(numbers)

    def _locate_row(self, values: list[Any], row_number: int) -> LocationColumns:
        locations = LocationColumns(1, {"file": [self._origin.name], "row": [row_number]}, {}, [])
        for name, (position, comma) in self._kept.items():
            locations.kept[name] = [
                format_cell(values[position], comma).strip() if position < len(values) else ""
            ]
        for name, (position, comma) in self._group.items():
            cell = format_cell(values[position], comma) if position < len(values) else ""
            batch = SourceBatch({name: [cell]}, 1, self._origin, [row_number], {name: name})
            locations.fields["group"] = self._pipeline.parse_groups(batch) or []
        return locations
