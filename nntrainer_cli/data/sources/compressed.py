"""Compressed text, which the standard library decompresses as it is read."""

import importlib
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import PurePath
from typing import IO, TYPE_CHECKING, Any

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.data.sources.detection import detect_signature
from nntrainer_cli.system import overheads

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

#: The state of a bzip2 decoder, at the largest block size.
_BZ2_BYTES = 3700 << 10
#: The base-2 logarithms of the window sizes that xz and zstd files may have. `zstd --long` has the largest.
_WINDOW_LOGS = range(20, 28)
#: What an xz decoder needs beside its window.
_LZMA_STATE_BYTES = 128 << 10


class _CheckedReader(io.RawIOBase):
    """Reports the errors of a decompressor as those of the file."""

    def __init__(self, content: Any, origin: Origin, description: str) -> None:
        self._content, self._origin, self._description = content, origin, description

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with report_corruption(self._origin, self._description):
            return int(self._content.readinto(buffer))


@contextmanager
def open_archive(file: IO[bytes], origin: Origin) -> Iterator[ZipFile]:
    """Afterwards `file` is at its start."""
    import zipfile

    with report_corruption(origin, "a zip archive"):
        archive = zipfile.ZipFile(file)
    with archive:
        # zipfile expands the other methods without a limit on the output.
        if {each.compress_type for each in archive.infolist()} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise origin.error("uses a zip compression method other than Deflate; unpack it first")
        yield archive
    file.seek(0)


def is_workbook(file: IO[bytes], origin: Origin) -> bool:
    with open_archive(file, origin) as archive:
        names = archive.namelist()
    if "xl/workbook.bin" in names or {"content.xml", "mimetype"}.issubset(names):
        raise origin.error(
            "is an .xlsb or OpenDocument file, which is not supported; save it as .xlsx or CSV"
        )
    return "xl/workbook.xml" in names


def _find_member(archive: ZipFile, origin: Origin) -> ZipInfo:
    """Return the only file, apart from hidden ones such as macOS adds."""
    members = [
        each for each in archive.infolist() if not (each.is_dir() or PurePath(each.filename).name[:1] == ".")
    ]
    if len(members) != 1:
        raise origin.error(f"holds {len(members)} files, but only a zip of one file is read; unpack it first")
    if members[0].flag_bits & 1:
        raise origin.error("is encrypted; unpack it first")
    return members[0]


def _find_window_bytes(file: IO[bytes], codec: str, origin: Origin) -> int:
    """Return the smallest window limit under which the `lzma` or `zstd` decoder accepts the start of `file`."""
    module, start = importlib.import_module(f"compression.{codec}"), file.read(4096)
    file.seek(0)
    with report_corruption(origin, f"{codec} data with a window of up to {1 << _WINDOW_LOGS[-1] - 20} MiB"):
        for log in _WINDOW_LOGS:
            if codec == "lzma":
                decoder = module.LZMADecompressor(memlimit=(1 << log) + _LZMA_STATE_BYTES)
            else:
                decoder = module.ZstdDecompressor(options={module.DecompressionParameter.window_log_max: log})
            with suppress(Exception) if log < _WINDOW_LOGS[-1] else nullcontext():
                decoder.decompress(start, 1)
                break
    return 1 << log


def estimate_decompression_bytes(file: IO[bytes], origin: Origin) -> int:
    codec = detect_signature(file)
    if codec in ("lzma", "zstd"):
        return overheads.DECOMPRESSOR_BYTES + _find_window_bytes(file, codec, origin)
    return overheads.DECOMPRESSOR_BYTES + {"bz2": _BZ2_BYTES, "zip": overheads.ZIP_READER_BYTES}.get(codec, 0)


@contextmanager
def open_compressed(file: IO[bytes], codec: str, origin: Origin) -> Iterator[tuple[IO[bytes], PurePath]]:
    """Yield the buffered content and its name. `codec` is `zip`, or a module of the package `compression`."""
    name, description = origin.name, f"{codec} data"
    with ExitStack() as resources:
        with report_corruption(origin, description):
            if codec == "zip":
                archive = resources.enter_context(open_archive(file, origin))
                member = _find_member(archive, origin)
                content, name = archive.open(member), member.filename
            else:
                if codec in ("lzma", "zstd"):
                    _find_window_bytes(file, codec, origin)
                content = importlib.import_module(f"compression.{codec}").open(file)
        with content, io.BufferedReader(_CheckedReader(content, origin, description)) as reader:
            yield reader, PurePath(name)
