"""Delimited text whose header is absent or, as R writes it, one cell short."""

import re
from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.limits import BLOCK_CELLS
from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.data.sources.delimited import RowBlock, split_rows

_POSITIONAL_NAME = re.compile(r"column([1-9]\d{0,5})")


def name_columns(column_count: int, required: Sequence[str], dialect: Dialect) -> list[str]:
    """Return the dialect's `column_names`, or else `column1`, `column2` and so on.

    A file for inference may lack the label's columns, or have only the `required` ones. `column_count` tells which.
    """
    if not dialect.column_names:
        if len(required) == column_count and all(map(_POSITIONAL_NAME.fullmatch, required)):
            return sorted(required, key=lambda name: (len(name), name))
        return [f"column{number}" for number in range(1, column_count + 1)]
    names, required_keys = list(dialect.column_names), set(map(column_key, required))
    label_keys = set(map(column_key, dialect.label_columns)) - required_keys
    unlabelled = [name for name in names if column_key(name) not in label_keys]
    used = [name for name in names if column_key(name) in required_keys]
    return next((each for each in (unlabelled, used) if len(each) == column_count), names)


def score_delimiter(block: RowBlock, delimiter: str) -> tuple[bool, bool, bool, int]:
    """Prefer a delimiter that splits all rows alike, and of those not the comma or space, which cells contain."""
    counts = np.diff(block.cell_offsets)[np.diff(block.byte_offsets) > 1]
    is_uniform = bool(counts.min() == counts.max() > 1)
    return is_uniform, is_uniform and delimiter not in ", ", is_uniform and delimiter != " ", int(counts[0])


def is_space_delimited(text: bytes) -> bool:
    """Whether spaces split the first rows of `text` alike, and into numbers, which words of a sentence are not."""
    block = split_rows(text, " ", BLOCK_CELLS)
    rows = [
        cells for index in range(min(len(block), 20)) if (cells := list(filter(None, block.get_cells(index))))
    ]
    if len(rows) < 2 or len(set(map(len, rows[1:]))) > 1 or abs(len(rows[0]) - len(rows[1])) > 1:
        return False
    number_counts = [sum(parse_number(cell, False) is not None for cell in row) for row in rows[1:]]
    has_other_delimiter = any(re.fullmatch("[,;|]|.*[\\d\t][,;|]|.*\t.*", cell) for cell in rows[1])
    return max(number_counts) >= (1 if len(rows[1]) > 2 else 2) and not has_other_delimiter


def has_row_names(block: RowBlock, name_count: int) -> bool:
    """Whether most rows have one cell more than the header's `name_count`, and not for a trailing delimiter."""
    last_cells = block.cells[block.cell_offsets[1:][np.diff(block.cell_offsets) == name_count + 1] - 1]
    row_count = np.count_nonzero(np.diff(block.byte_offsets) > 1)
    return bool(2 * len(last_cells) > row_count and (last_cells.ends > last_cells.starts).any())
