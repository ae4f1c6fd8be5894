"""Telling a file's format from its first bytes and its name."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, cast

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.suffixes import JSON_SUFFIXES, get_content_suffix

_FORMAT_BY_SIGNATURE = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\3\4": "zip",
    b"PAR1\x15": "parquet",
    b"\xd0\xcf\x11\xe0": "excel",
}


def _peek_start(file: IO[bytes]) -> bytes:
    return cast(io.BufferedReader, file).peek(1)[:4096]


def detect_signature(file: IO[bytes]) -> str:
    start = _peek_start(file)
    return next((name for signature, name in _FORMAT_BY_SIGNATURE.items() if start.startswith(signature)), "")


def detect_binary_format(file: IO[bytes], origin: Origin) -> str:
    """Return `parquet`, `excel`, `compressed` or, for plain text, an empty string."""
    if not (signature := detect_signature(file)):
        return ""
    if not file.seekable() or file.fileno() == 0:  # Its memory was not planned, and most formats must seek.
        raise origin.error(
            f"is not plain text ({signature}); pass the file by its name, or decompress it first"
        )
    if signature in ("parquet", "excel"):
        return signature
    from nntrainer_cli.data.sources.compressed import is_workbook

    return "excel" if signature == "zip" and is_workbook(file, origin) else "compressed"


@contextmanager
def open_content(file: IO[bytes], origin: Origin) -> Iterator[tuple[IO[bytes], PurePath, str]]:
    """Yield the decompressed content of `file`, the name of that content, and its format if that is not text."""
    if (format_name := detect_binary_format(file, origin)) != "compressed":
        yield file, PurePath(origin.name), format_name
        return
    from nntrainer_cli.data.sources.compressed import open_compressed

    with open_compressed(file, detect_signature(file), origin) as (content, name):
        if signature := detect_signature(content):
            raise origin.error(f"holds a file that is not plain text ({signature}); unpack it first")
        yield content, name, ""


def detect_text_format(file: IO[bytes], name: PurePath) -> str:
    """Return `json` for an array of objects, `jsonl` or `csv`."""
    start = re.sub(rb"[\s\0\xef\xbb\xbf\xfe\xff]", b"", _peek_start(file))  # Also in UTF-16, and after a BOM.
    suffix = get_content_suffix(name)
    if start.startswith((b'[{"', b"[{}")) or (suffix == ".json" and start.startswith(b"[")):
        return "json"
    return "jsonl" if start.startswith((b'{"', b"{}")) or start == b"{" or suffix in JSON_SUFFIXES else "csv"
