"""The memory that reading a table section takes."""

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.data import limits
from nntrainer_cli.data.features.table import BIN_SAMPLE_BYTES
from nntrainer_cli.data.keys.table import (
    split_count,
)
from nntrainer_cli.data.sections.section import estimate_buffer_bytes
from nntrainer_cli.data.sources import estimate_format_bytes
from nntrainer_cli.data.suffixes import PLAIN_TABLE_SUFFIXES
from nntrainer_cli.system import overheads

if TYPE_CHECKING:
    from nntrainer_cli.data.sections.table import TableSection


def _measure_files(section: TableSection) -> tuple[Path, list[str], int]:
    """Return the directory of the files, their names, and their total size, which is 0 if it is unknown."""
    found = map(section.list_files, section.get_candidate_paths() if section.given("path") else ())
    directory, names = next((each for each in found if each[1]), (Path(), []))
    size_bytes = 0
    with suppress(OSError):
        size_bytes = sum((directory / name).stat().st_size for name in names)
    return directory, names, size_bytes


def _estimate_file_bytes(section: TableSection) -> int:
    """Return the memory that depends on the files' format and size. It is the maximum if the size is unknown.

    Of a pattern's files with a plain suffix, only the first is opened to see whether it is plain text.
    """
    directory, names, size_bytes = _measure_files(section)
    names[1:] = [name for name in names[1:] if not name.lower().endswith(PLAIN_TABLE_SUFFIXES)]
    format_bytes = max((estimate_format_bytes(directory / name) for name in names), default=0)
    # Without a split's name, the path stands for all of its type that a command names, and is not split.
    max_bytes = overheads.LARGE_TABLE_BYTES if section.split_name else overheads.TABLE_BLOCK_BYTES
    if format_bytes or not (size_bytes and (section.split_name or os.path.isfile(section.path))):
        return format_bytes + max_bytes
    return min(overheads.SMALL_TABLE_BYTES + overheads.BYTES_PER_TABLE_BYTE * size_bytes, max_bytes)


def estimate_table_bytes(section: TableSection) -> int:
    """Add a row and a header as Python objects, the names of a pattern's files, and the fitted state."""
    dialect = section.dialect
    is_encoded = any(
        (section.categories, section.bins, section.dates, section.time, section.fill_missing, section.fill)
    )
    return (
        estimate_buffer_bytes([section.table_dims, *section.first_label])
        + section.estimate_class_bytes(section.first_label)
        + _estimate_file_bytes(section)
        + 16 * dialect.max_row_characters
        + 400 * dialect.max_columns
        + (128 * limits.MAX_FILES if glob.has_magic(str(section.path)) else 0)
        + section.category_count * (4 * limits.MAX_CATEGORY_CHARACTERS + 512)
        + 256 * sum(split_count(spec)[1] for spec in section.bins)
        + (BIN_SAMPLE_BYTES if section.bins else 0)
        + overheads.DATABASE_BYTES * (bool(section.group) + bool(section.categories))
        + (overheads.FORMATTED_NUMBER_BYTES if section.thousands or section.units else 0)
        + (overheads.TABLE_ENCODING_BYTES if is_encoded else 0)
    )


def estimate_read_ahead_bytes(section: TableSection) -> int:
    _, names, size_bytes = _measure_files(section)
    is_large = size_bytes > limits.MIN_READ_AHEAD_BYTES * len(names)
    return overheads.TABLE_READ_AHEAD_BYTES if is_large else 0
