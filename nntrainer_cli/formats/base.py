"""The starting weights of `weights` in [Model], or of `keep_apart`. A save holds only what differs from them."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weight_file import WeightFile
from nntrainer_cli.graph.network import NetworkGraph

_SAMPLE_COUNT, _SAMPLE_BYTES = 2048, 64


@dataclass
class _BaseFile:
    file: WeightFile

    @cached_property
    def fingerprint(self) -> str:
        """`SIZE-SAMPLED-FULL`: the size, the CRC-32 of evenly spaced samples, and the CRC-32 of all bytes.

        A cryptographic hash would cost three times as long, or 4 MiB of resident memory for OpenSSL.
        """
        file, sampled = self.file, 0
        for offset in range(0, file.size_bytes, max(_SAMPLE_BYTES, file.size_bytes // _SAMPLE_COUNT)):
            sampled = zlib.crc32(file.read_bytes(offset, _SAMPLE_BYTES), sampled)
        return f"{file.size_bytes}-{sampled:08x}-{file.compute_crc32(file.size_bytes):08x}"


#: Each graph keeps the base file that it opened first, even if another file takes its name later.
_opened: WeakKeyDictionary[NetworkGraph, _BaseFile] = WeakKeyDictionary()


def _open_base(graph: NetworkGraph) -> _BaseFile:
    assert graph.base is not None
    if graph not in _opened:
        _opened[graph] = _BaseFile(WeightFile(graph.base.weights))
    return _opened[graph]


def get_base_fingerprint(graph: NetworkGraph) -> str:
    """Return the fingerprint of the base file that `graph` loads. The file is read for it once."""
    return _open_base(graph).fingerprint


def matches_fingerprint(stored: object, current: str) -> bool:
    """Files of weight record 1 and checkpoint 2 may store a fingerprint without its last field."""
    return stored in (current, current.rpartition("-")[0])


def require_same_base(graph: NetworkGraph, file: WeightFile) -> None:
    """Make sure that `file`, from which the base weights are about to be loaded, has the graph's fingerprint."""
    base = _open_base(graph)
    if not base.file.is_same_version(file) and _BaseFile(file).fingerprint != base.fingerprint:
        raise InputError(f"{file.path}: the file was replaced while it was in use; load the model again")
