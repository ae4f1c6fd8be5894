"""The checkpoint file: safetensors, with a record in its metadata and a CRC-32 in its last four bytes."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.formats.safetensors import open_safetensors, write_safetensors
from nntrainer_cli.formats.weight_file import Chunks, WeightFile
from nntrainer_cli.ops.tensor import Array, Shape

FORMAT_VERSION = 2
_RECORD_KEY = "nntrainer_checkpoint"
_CHECKSUM = "crc32"
_CHECKSUM_BYTES = 4


class _Summing:
    """Stands in for a file that is being written, and keeps the checksum of what has gone into it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)


def write_checkpoint(
    path: Path, record: Mapping[str, Any], tensors: Mapping[str, tuple[Shape, str]], chunks: Chunks
) -> None:
    with atomic_write(path) as file:
        summing = _Summing(file)

        def with_checksum(name: str) -> Iterable[Array]:
            if name != _CHECKSUM:
                return chunks(name)
            return [np.frombuffer(summing.checksum.to_bytes(_CHECKSUM_BYTES, "little"), np.uint8)]

        write_safetensors(
            cast(BinaryIO, summing),
            {**tensors, _CHECKSUM: ((_CHECKSUM_BYTES,), "U8")},
            with_checksum,
            _RECORD_KEY,
            {"version": FORMAT_VERSION, **record},
        )


def corruption_error(path: Path, how: str) -> InputError:
    return InputError(
        f"{path}: the checkpoint is corrupt: {how}. Restore it from a copy, or remove it and start "
        "from the saved weights with --weights"
    )


def open_checkpoint(path: Path) -> tuple[WeightFile, dict[str, Any]]:
    """The tensors and the record, after checking every byte."""
    whole = WeightFile(path)
    end = max(whole.size_bytes - _CHECKSUM_BYTES, 0)
    checksum = whole.compute_crc32(end)
    if whole.read_bytes(end, _CHECKSUM_BYTES) != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
        raise corruption_error(path, "its checksum does not match")
    file, metadata = open_safetensors(path)
    try:
        record = json.loads(metadata[_RECORD_KEY])
        later = record["version"] > FORMAT_VERSION
    except KeyError, TypeError, ValueError, RecursionError:
        raise corruption_error(path, "it has no record of a run") from None
    if later:
        raise InputError(
            f"{path}: written by a later release (format {record['version']}); upgrade nntrainer"
        )
    return file, record
