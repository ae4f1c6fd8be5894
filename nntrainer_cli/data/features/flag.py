"""A column that flags rows, such as the known anomalies."""

import math
from collections.abc import Sequence

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import Dialect, is_blank
from nntrainer_cli.data.classes import class_name, fold_text
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array


def normalize_flag(cell: str, decimal_comma: bool = False) -> str:
    return fold_text(class_name(cell, decimal_comma))


class FlagFeature(Feature):
    """0 for a cell among `normal`, 1 for any other, and NaN if it is blank or the table has none of `columns`."""

    is_tabular = True

    def __init__(self, columns: Sequence[str], normal: Sequence[str], dialect: Dialect) -> None:
        super().__init__(Dims(1, 1, 1))
        self.columns, self.normal, self._dialect = tuple(columns), normal, dialect
        self._normal_names = set(map(normalize_flag, normal))

    def parse(self, batch: SourceBatch) -> Array:
        for column in filter(batch.columns.__contains__, self.columns):
            return batch.map_to_numbers(column, self._parse_cell, self)
        return np.full(batch.row_count, math.nan)

    def _parse_cell(self, cell: str) -> float:
        if normalize_flag(cell, self._dialect.decimal_comma) in self._normal_names:
            return 0.0
        return math.nan if is_blank(cell) else 1.0
