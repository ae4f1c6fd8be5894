"""From Arrow arrays to our columns, without a Python object for each cell.

arro3 gives NumPy only numbers without nulls, so the buffers are copied through Arrow's C data interface.
"""

import ctypes
import json
from functools import partial
from typing import Any

import numpy as np
from arro3.core import Array as ArrowArray
from arro3.core import DataType

from nntrainer_cli.data.sources.byte_column import PADDING_BYTES, ByteColumn
from nntrainer_cli.data.sources.decimals import MAX_EXACT_INTEGER
from nntrainer_cli.data.sources.float32 import widen_decimals
from nntrainer_cli.data.sources.float_column import FloatColumn
from nntrainer_cli.ops.tensor import Array

#: Writes the text of a list or a structure.
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_PADDING = b" " * PADDING_BYTES
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ExportedArray(ctypes.Structure):
    """The leading fields of `struct ArrowArray`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    )


def _copy_buffers(array: Any, dtype: type[np.generic]) -> tuple[Array, Array | None, bytes]:
    """Return the 8-byte values of `array`, its null mask and its texts' bytes. With int64, the values are offsets."""
    capsule = array.__arrow_c_array__()[1]  # It owns the buffers.
    exported = _ExportedArray.from_address(_get_capsule_pointer(capsule, b"arrow_array"))
    start, stop, has_offsets = exported.offset, exported.offset + exported.length, dtype is np.int64
    items = np.frombuffer(ctypes.string_at(exported.buffers[1], 8 * (stop + has_offsets)), dtype)[start:]
    is_null = None
    if exported.null_count:
        validity = np.frombuffer(ctypes.string_at(exported.buffers[0], (stop + 7) // 8), np.uint8)
        is_null = np.unpackbits(validity, bitorder="little")[start:stop] == 0
    return items, is_null, ctypes.string_at(exported.buffers[2], int(items[-1])) if has_offsets else b""


def _read_numbers(array: Any) -> Array | None:
    """Return float64 with NaN for null, or None unless `array` holds numbers that float64 keeps distinct."""
    if not DataType.is_numeric(array.type):
        return None
    is_float = DataType.is_floating(array.type)
    is_float32 = DataType.is_float32(array.type)
    if DataType.is_decimal(array.type):  # Arrow's direct cast rounds twice.
        array = array.cast(DataType.string())
    values, is_null, _ = _copy_buffers(array.cast(DataType.float64()), np.float64)
    if is_null is not None:
        values = np.where(is_null, np.nan, values)
    if is_float32:
        return widen_decimals(values)
    return values if is_float or not (np.abs(values) >= MAX_EXACT_INTEGER).any() else None


def _cast_to_bytes(array: Any) -> Any:
    if DataType.is_nested(array.type):
        array = ArrowArray(
            [None if value is None else _JSON_ENCODER.encode(value) for value in array.to_pylist()],
            DataType.string(),
        )
    elif not (DataType.is_binary(array.type) or DataType.is_large_binary(array.type)):
        array = array.cast(DataType.large_string())
    return array.cast(DataType.large_binary())


def _read_texts(array: Any) -> ByteColumn:
    offsets, is_null, content = _copy_buffers(_cast_to_bytes(array), np.int64)
    starts, ends = offsets[:-1] + PADDING_BYTES, offsets[1:] + PADDING_BYTES
    buffer = b"".join((_PADDING, content, _PADDING))
    return ByteColumn(buffer, starts, ends if is_null is None else np.where(is_null, starts, ends))


def _read_times(array: Any) -> ByteColumn:
    """Return ISO 8601 texts. Formatting is slow, so each distinct time is formatted once."""
    ticks, is_null, _ = _copy_buffers(array.cast(DataType.int64()), np.uint64)
    ticks = ticks if is_null is None else np.where(is_null, np.uint64(2**63), ticks)
    _, first_indices, inverse = np.unique(ticks, return_index=True, return_inverse=True)
    cells: ByteColumn = _read_texts(array.take(ArrowArray.from_numpy(first_indices)))[inverse]
    return cells


def _format_numbers(values: Array, decimal_mark: bytes) -> ByteColumn:
    """Return the shortest texts. A whole number has no `.0`, since it may be a class, and NaN is empty."""
    if np.isnan(values).all():  # As are the cells that a parser asks about.
        return ByteColumn(2 * _PADDING, *np.full((2, len(values)), PADDING_BYTES))
    cells = _read_texts(ArrowArray.from_numpy(np.ascontiguousarray(values)))
    characters = np.frombuffer(cells.buffer, np.uint8)
    is_whole = (characters.take(cells.ends - 2) == ord(".")) & (characters.take(cells.ends - 1) == ord("0"))
    ends = np.where(np.isnan(values), cells.starts, cells.ends - 2 * is_whole)
    buffer = cells.buffer if decimal_mark == b"." else cells.buffer.replace(b".", decimal_mark)
    return ByteColumn(buffer, cells.starts, ends)


#: By whether the decimal mark is a comma. Columns that share one are formatted together.
_FORMATTERS = {
    False: partial(_format_numbers, decimal_mark=b"."),
    True: partial(_format_numbers, decimal_mark=b","),
}


def convert_array(array: Any, decimal_comma: bool) -> ByteColumn:
    """Numbers give a `FloatColumn`, and any other type becomes text. A null is a missing cell."""
    if DataType.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if DataType.is_timestamp(array.type) or DataType.is_date(array.type):
        return _read_times(array)
    if (values := _read_numbers(array)) is None:
        return _read_texts(array)
    return FloatColumn(values, _FORMATTERS[decimal_comma])
