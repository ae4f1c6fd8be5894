"""The sizes of a Parquet file's pages, which decide the memory that reading it takes.

They are in Thrift structures, by field number. arro3 does not expose them, and PyArrow takes 42 MiB to import.
"""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_PARQUET_PAGE_BYTES
from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import Stamp, stamp_of

#: The size of a decoded batch, unless one row is larger, and its rows.
_BATCH_BYTES, _MAX_BATCH_ROWS = 512 << 10, 8192
_DICTIONARY_PAGE = 2

type _Struct = dict[int, Any]


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        value |= ((byte := file.read(1)[0]) & 127) << shift
        if byte < 128:
            return value
    raise ValueError("an integer in its metadata is too long")


def _read_list_header(file: IO[bytes]) -> tuple[int, int]:
    """Return the number of elements and their type."""
    count, element_type = divmod(file.read(1)[0], 16)
    return _read_varint(file) if count == 15 else count, element_type


def _read_fields(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the number and type of each field of a structure, but for booleans. The caller reads the value."""
    number = 0
    while byte := file.read(1)[0]:
        delta, value_type = divmod(byte, 16)
        number = number + delta if delta else _read_varint(file) >> 1
        if value_type > 2:
            yield number, value_type


def _read_value(file: IO[bytes], value_type: int = 12) -> Any:
    """Read a value of Thrift's compact protocol, by default a structure. Strings and floats are skipped."""
    match value_type:
        case 4 | 5 | 6:
            return (value := _read_varint(file)) >> 1 ^ -(value & 1)
        case 1 | 2 | 3:
            return file.read(1)[0]
        case 7 | 8:
            file.seek(8 if value_type == 7 else _read_varint(file), os.SEEK_CUR)
            return None
        case 9 | 10:
            count, element_type = _read_list_header(file)
            if element_type == 7:
                raise ValueError("its metadata has a list of an unknown type")
            return [_read_value(file, element_type) for _ in range(count)]
        case 12:
            return {number: _read_value(file, field_type) for number, field_type in _read_fields(file)}
    raise ValueError("its metadata has a field of an unknown type")


def _read_row_groups(file: IO[bytes]) -> Iterator[_Struct]:
    """`file` is at the footer. The caller may move it between row groups."""
    for number, value_type in _read_fields(file):
        if number != 4:
            _read_value(file, value_type)
            continue
        for _ in range(_read_list_header(file)[0]):
            row_group, position = _read_value(file), file.tell()
            yield row_group
            file.seek(position)


def _measure_chunk(file: IO[bytes], chunk: _Struct) -> tuple[int, float]:
    """Return the memory of the largest page and the dictionary of a column chunk, and the most bytes per value."""
    position = min(chunk[9], chunk.get(11) or chunk[9])
    end, page_bytes, dictionary_bytes, value_bytes = position + chunk[7], 0, 0, 0.0
    while position < end:
        file.seek(position)
        header = _read_value(file)
        size_bytes, compressed_bytes = header[2], header[3]
        value_count = (header.get(5) or header.get(7) or header.get(8) or {1: 1})[1]
        if (
            not 0
            <= min(size_bytes, compressed_bytes)
            <= max(size_bytes, compressed_bytes)
            <= MAX_PARQUET_PAGE_BYTES
        ):
            raise ValueError(f"a page has {size_bytes} bytes, and the limit is {MAX_PARQUET_PAGE_BYTES}")
        if header[1] == _DICTIONARY_PAGE:
            dictionary_bytes = size_bytes + 4 * min(value_count, size_bytes)
        else:
            page_bytes = max(page_bytes, size_bytes)
        value_bytes = max(value_bytes, size_bytes / max(1, value_count))
        position = file.tell() + compressed_bytes
    return page_bytes + dictionary_bytes, value_bytes


@dataclass(frozen=True)
class ParquetLayout:
    #: The rows to decode at a time.
    batch_rows: int
    #: The memory of the footer, the pages and a batch.
    resident_bytes: int
    row_count: int


@lru_cache(maxsize=4)
def _read_layout(path: str, stamp: Stamp) -> ParquetLayout:
    """`stamp` identifies the file's version in the cache."""
    page_bytes, row_bytes, row_count = Counter[int](), Counter[int](), 0
    with open(path, "rb") as file:
        footer_end = file.seek(-8, os.SEEK_END)
        footer_bytes = int.from_bytes(file.read(4), "little")
        if file.read(4) != b"PAR1":
            raise ValueError("it has no footer")
        file.seek(footer_end - footer_bytes)
        for row_group in _read_row_groups(file):
            row_count += row_group[3]
            for index, column in enumerate(row_group[1] if row_group[3] else ()):
                chunk_bytes, value_bytes = _measure_chunk(file, column[3])
                values_per_row = column[3][5] / row_group[3]
                page_bytes[index] = max(page_bytes[index], chunk_bytes)
                row_bytes[index] = max(row_bytes[index], int((8 + value_bytes) * values_per_row))
    batch_bytes = max(
        _BATCH_BYTES, page_bytes.total() // 16
    )  # Else a wide table would have few rows in a batch.
    batch_rows = min(_MAX_BATCH_ROWS, max(1, batch_bytes // max(1, row_bytes.total())))
    # While a column changes pages, the old one and the new one's compressed copy are resident too.
    resident_bytes = (
        overheads.BYTES_PER_PARQUET_FOOTER_BYTE * footer_bytes
        + overheads.BYTES_PER_PARQUET_COLUMN * len(page_bytes)
        + page_bytes.total()
        + 3 * max(page_bytes.values(), default=0)
        + 4 * batch_rows * row_bytes.total()
    )
    return ParquetLayout(batch_rows, resident_bytes, row_count)


def read_layout(file: IO[bytes], origin: Origin) -> ParquetLayout:
    with report_corruption(origin, "Parquet"):
        return _read_layout(file.name, stamp_of(file.fileno()))


def estimate_parquet_bytes(file: IO[bytes], origin: Origin) -> int:
    return overheads.PARQUET_LIBRARY_BYTES + read_layout(file, origin).resident_bytes
