"""Reading the GGUF container: typed metadata, a list of tensors, their bytes.

The `gguf` library maps a whole file to read it, which would count as resident memory. The tests check this against it.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weight_file import StoredTensor, WeightFile
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_DEFAULT_ALIGNMENT = 32
#: The names of the storage types that a GGUF file can hold, by their `ggml_type`.
STORAGES = {each.ggml_id: name for name, each in QUANTIZATION_TYPES.items() if each.ggml_id is not None}
_MAX_HEADER_BYTES, _MAX_ITEMS, _MAX_ENTRIES = 48 << 20, 1 << 20, 1 << 16


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.position = file, 0

    def bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > _MAX_HEADER_BYTES:
            raise ValueError(f"the header is over {_MAX_HEADER_BYTES >> 20} MiB")
        if len(data := self._file.read(count)) < count:
            raise ValueError("it ends inside its header")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.bytes(struct.calcsize(code)))[0]

    def count(self, maximum: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > maximum:
            raise ValueError(f"a list has {count} items; the limit is {maximum}")
        return count

    def text(self) -> str:
        return self.bytes(self.number("Q")).decode()

    def value(self, kind: int, may_be_list: bool = True) -> Any:
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY and may_be_list:
            kind = self.number("I")
            return [self.value(kind, False) for _ in range(self.count(_MAX_ITEMS))]
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        value = self.number(_NUMBERS[kind])
        # A float32 becomes the shortest decimal that rounds to it, as it was written.
        return float(str(np.float32(value))) if kind == _FLOAT32 else value


def open_gguf(path: Path) -> tuple[WeightFile, dict[str, Any]]:
    """The tensors, with their shapes in NumPy's order, and the metadata."""
    weights = WeightFile(path)
    try:
        with path.open("rb") as file:
            header = _Header(file)
            if header.bytes(4) != b"GGUF" or header.number("I") not in (2, 3):
                raise ValueError("expected 'GGUF' and version 2 or 3 at its start")
            tensors, entries = header.count(_MAX_ENTRIES), header.count(_MAX_ENTRIES)
            metadata = {header.text(): header.value(header.number("I")) for _ in range(entries)}
            listed = []
            for _ in range(tensors):
                name, sizes = header.text(), [header.number("Q") for _ in range(header.count(4, "I"))]
                listed.append((name, sizes, header.number("I"), header.number("Q")))
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.50}")
        for name, sizes, kind, offset in listed:
            if kind not in STORAGES:
                from gguf import GGMLQuantizationType

                type_name = (
                    GGMLQuantizationType(kind).name if kind in GGMLQuantizationType else f"number {kind}"
                )
                raise InputError(
                    f"{path}: '{name}' has the type {type_name}; expected one of {', '.join(STORAGES.values())}"
                )
            shape = tuple(sizes[::-1])
            encoding = Encoding(STORAGES[kind], shape)
            start = header.position + -header.position % alignment + offset
            if not (shape and min(shape)) or shape[-1] % encoding.type.block_size:
                raise ValueError(f"'{name}' cannot be {encoding.storage} of shape {shape}")
            if start + encoding.code_bytes > weights.size_bytes:
                raise ValueError(f"it ends inside '{name}'")
            weights.tensors[name] = StoredTensor(shape, encoding.type.file_dtype, start)
    except ValueError as error:
        raise InputError(f"{path}: not a valid GGUF file: {error}") from None
    return weights, metadata
