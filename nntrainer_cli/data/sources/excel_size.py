"""The memory that loading a workbook takes, which must be known before: calamine holds a whole sheet at once."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, TYPE_CHECKING

from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, Origin, size_bytes
from nntrainer_cli.data.limits import MAX_WORKBOOK_BYTES
from nntrainer_cli.data.sources.compressed import open_archive
from nntrainer_cli.data.sources.corruption import report_corruption
from nntrainer_cli.data.sources.detection import detect_signature
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import Stamp, stamp_of

if TYPE_CHECKING:
    from zipfile import ZipFile

#: The column and the row of a cell that has content, and the index of a cell's shared string.
_REFERENCE = re.compile(rb' r="([A-Z]{1,7})(\d{1,10})"[^>/]*>')
_SHARED_STRING = re.compile(rb' t="s"[^>]*>\s*<[\w:]*v>(\d{1,10})')
#: A slot of the dense grid, which spans all cells that have content.
_SLOT_BYTES = 32
#: The XML of a cell with a number has at least so many bytes that are not content.
_CELL_MARKUP_BYTES = 14


def _read_chunks(archive: ZipFile, name: str, closing_tag: bytes) -> Iterator[bytes]:
    """Yield the member `name` in chunks that end in `closing_tag`, where one is near."""
    rest = b""
    with archive.open(name) as member:
        while content := member.read(CHUNK_BYTES):
            chunk, tag, tail = (rest + content).rpartition(closing_tag)
            chunk, rest = (chunk + tag, tail) if tag else (tail, b"")
            yield chunk
    yield rest


def _measure_strings(archive: ZipFile, name: str) -> list[int]:
    """Return an upper bound on the length of each shared string."""
    lengths = [0]
    for chunk in _read_chunks(archive, name, b"si>"):
        first, *others = map(len, re.split(rb"</[\w:]*si>|<[\w:]*si/>", chunk))
        lengths[-1] += first
        lengths += others
    return lengths


def _estimate_sheet_bytes(archive: ZipFile, name: str, string_lengths: list[int]) -> int:
    cell_count = text_bytes = row_count = column_count = 0
    for chunk in _read_chunks(archive, name, b"c>"):
        count = chunk.count(b"</c>") + chunk.count(b":c>")
        cell_count, text_bytes = cell_count + count, text_bytes + len(chunk) - _CELL_MARKUP_BYTES * count
        text_bytes += sum(map(string_lengths.__getitem__, map(int, _SHARED_STRING.findall(chunk))))
        if references := _REFERENCE.findall(chunk):
            columns, rows = map(set, zip(*references, strict=True))
            numbers = (
                sum((letter - 64) * 26**power for power, letter in enumerate(each[::-1])) for each in columns
            )
            row_count, column_count = max(row_count, *map(int, rows)), max(column_count, *numbers)
    slot_count = max(cell_count, row_count * column_count)
    return _SLOT_BYTES * slot_count + overheads.BYTES_PER_WORKBOOK_CELL * cell_count + 2 * text_bytes


def _estimate_archive_bytes(archive: ZipFile) -> int:
    """Return early, with more than `MAX_WORKBOOK_BYTES`, if the XML alone is larger."""
    sizes = {each.filename: each.file_size for each in archive.infolist() if each.filename.endswith(".xml")}
    if sum(sizes.values()) > MAX_WORKBOOK_BYTES:
        return sum(sizes.values())
    strings = next((name for name in sizes if name.lower().endswith("/sharedstrings.xml")), None)
    lengths = _measure_strings(archive, strings) if strings else []
    sheets = [name for name in sizes if re.fullmatch(r"xl/worksheets/[^/]+", name)]
    sheet_bytes = sum(_estimate_sheet_bytes(archive, name, lengths) for name in sheets)
    return sheet_bytes + sum(lengths) + 96 * len(lengths) + sizes.get("xl/styles.xml", 0)


@lru_cache(maxsize=4)
def _estimate_content_bytes(path: str, stamp: Stamp) -> int:
    """`stamp` identifies the file's version in the cache."""
    with open(path, "rb") as file:
        if detect_signature(file) != "zip":
            return overheads.BYTES_PER_XLS_BYTE * size_bytes(file)
        with open_archive(file, Origin(path)) as archive:
            return _estimate_archive_bytes(archive) + size_bytes(file)


def estimate_workbook_bytes(file: IO[bytes], origin: Origin) -> int:
    with report_corruption(origin, "an Excel workbook"):
        content_bytes = _estimate_content_bytes(file.name, stamp_of(file.fileno()))
    if content_bytes > MAX_WORKBOOK_BYTES:
        raise origin.error(
            f"would take {content_bytes >> 20} MiB to load, and the limit is {MAX_WORKBOOK_BYTES >> 20} MiB; "
            "delete any cell far outside the table, or save the table as CSV"
        )
    return overheads.WORKBOOK_LIBRARY_BYTES + content_bytes
