"""The safetensors format: a length, a JSON header, the tensors' bytes.

The `safetensors` library loads a whole tensor even to read a slice of it, and writes only from tensors
that are all in memory at once. Both would count as resident memory, so this module reads and writes the
format in chunks.
"""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weight_file import DTYPES, STORAGE_BY_DTYPE, Chunks, StoredTensor, WeightFile
from nntrainer_cli.ops.tensor import Shape

#: The format's own limit.
MAX_HEADER_BYTES = 100_000_000
Record = Mapping[str, Any] | str
_JSON_CHUNK_ITEMS = 32
_LENGTH = struct.Struct("<Q")


def open_safetensors(path: Path) -> tuple[WeightFile, dict[str, str]]:
    """The file and its metadata."""
    file = WeightFile(path)
    length = int.from_bytes(file.read_bytes(0, _LENGTH.size), "little")
    start = _LENGTH.size + length
    try:
        if start > file.size_bytes or length > MAX_HEADER_BYTES:
            raise ValueError(
                f"a header of {length} bytes, in a file of {file.size_bytes}; at most {MAX_HEADER_BYTES}"
            )
        header = json.loads(file.read_bytes(_LENGTH.size, length))
        if not isinstance(header, dict):
            raise ValueError("the header is not a JSON object")
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
            raise ValueError("the metadata must be text")
        end = 0
        for span, name, shape, dtype in sorted(_entry(name, entry) for name, entry in header.items()):
            if span[0] != end:
                raise ValueError(f"'{name}' does not start where the tensor before it ends")
            file.tensors[name], end = StoredTensor(shape, dtype, start + span[0]), span[1]
        if start + end != file.size_bytes:
            raise ValueError(f"the header describes {start + end} bytes, and the file has {file.size_bytes}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a valid safetensors file: {error}") from None
    file.text_bytes = length
    return file, metadata


def _entry(name: str, entry: Any) -> tuple[tuple[int, int], str, Shape, str]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(end)]} if (
            first <= end and len(shape) <= 16 and all(type(size) is int and size >= 0 for size in shape)
        ):
            if dtype in STORAGE_BY_DTYPE and dtype not in DTYPES:
                raise ValueError(f"'{name}' has the type {dtype}, which the format does not have")
            if dtype in DTYPES and end - first != math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize:
                raise ValueError(f"'{name}' has {end - first} bytes for {dtype} {shape}")
            return (first, end), name, tuple(shape), dtype
    raise ValueError(f"'{name}' needs a dtype, a shape and two data offsets")


def _encode_json(value: Any) -> Iterator[str]:
    """Yield `json.dumps(value)` in pieces. `iterencode` would run Python code for each item of a list."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (", " if index else "{") + json.dumps({key: 0})[1:-2]
            yield from _encode_json(item)
        yield "}"
    elif isinstance(value, list | tuple) and value:
        is_nested = isinstance(value[0], dict | list | tuple)
        for index, items in enumerate(batched(value, 1 if is_nested else _JSON_CHUNK_ITEMS, strict=False)):
            yield ", " if index else "["
            yield from _encode_json(items[0]) if is_nested else [json.dumps(items)[1:-1]]
        yield "]"
    else:
        yield json.dumps(value)


def header_chunks(tensors: Mapping[str, tuple[Shape, str]], key: str, record: Record) -> Iterator[bytes]:
    """In pieces, because the record has the name of every class."""
    yield b'{"__metadata__":{%s:"' % json.dumps(key).encode()
    for chunk in [record] if isinstance(record, str) else _encode_json(record):
        yield json.dumps(chunk)[1:-1].encode()
    yield b'"}'
    end = 0
    for name, (shape, dtype) in tensors.items():
        start, end = end, end + math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        entry = {name: {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}}
        yield b"," + json.dumps(entry, separators=(",", ":"))[1:-1].encode()
    yield b"}"


def header_bytes(tensors: Mapping[str, tuple[Shape, str]], key: str, record: Record) -> int:
    """Without padding. Raises InputError for a header that could not be read back."""
    length = sum(map(len, header_chunks(tensors, key, record)))
    if length > MAX_HEADER_BYTES:
        raise InputError(
            f"the names of the classes, columns and tensors take {length} bytes in a weight file, which has room "
            f"for {MAX_HEADER_BYTES}; shorten them"
        )
    return length


def write_safetensors(
    file: BinaryIO, tensors: Mapping[str, tuple[Shape, str]], chunks: Chunks, key: str, record: Record
) -> None:
    """`tensors` gives the shape and the type (a key of DTYPES) of each. The metadata is `record`: text, or JSON."""
    length = header_bytes(tensors, key, record)
    file.write(_LENGTH.pack(length + -length % 8))
    for text in header_chunks(tensors, key, record):
        file.write(text)
    file.write(b" " * (-length % 8))
    for name, (_, dtype) in tensors.items():
        for chunk in chunks(name):
            file.write(chunk.astype(DTYPES[dtype], copy=False).data)
