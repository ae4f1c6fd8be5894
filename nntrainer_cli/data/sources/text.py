"""The text of a language model: nested records, or one plain text in chunks."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

from nntrainer_cli.data.cells import DELIMITERS, Dialect
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.limits import MAX_UNUSED_COLUMNS
from nntrainer_cli.data.progress import report_file_position
from nntrainer_cli.data.sources.detection import detect_text_format, open_content
from nntrainer_cli.data.suffixes import TEXT_SUFFIXES, get_content_suffix, get_table_suffix

MAX_LINE_CHARACTERS = 1 << 18
#: A plain file is read in chunks of about this many characters.
CHUNK_CHARACTERS = 1 << 14
DEFAULT_DIALECT = Dialect(list(DELIMITERS.values()), False, 0, MAX_LINE_CHARACTERS, MAX_UNUSED_COLUMNS)
_NON_JSON_STARTS = {"[": "an array", "```": "a Markdown code fence", "#": "a comment", "//": "a comment"}


def holds_records(path: Path) -> bool:
    """Whether the name of `path` is that of JSON or of a table, as opposed to plain text."""
    return bool(get_table_suffix(path)) and not (is_text_file(path) or path.is_dir())


def is_text_file(path: Path | str) -> bool:
    return get_content_suffix(Path(path)) in TEXT_SUFFIXES


def list_text_files(path: Path, get_origin: Callable[[Path], Origin]) -> Iterator[Path]:
    """Yield a file itself, or the text files under a directory by name, with a warning that counts the others."""
    if not path.is_dir():
        yield path
        return
    from nntrainer_cli.data.sources.directory import FileKind, list_directory

    with list_directory(
        path, get_origin, FileKind("text or Markdown file", "'type = text'", is_text_file)
    ) as listing:
        yield from listing.files(path)


def _decode_content(content: IO[bytes], encoding: str) -> IO[str]:
    return TextIOWrapper(content, "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")


def read_text(path: Path, origin: Origin, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the chunks of a plain text."""
    with open_regular(path, origin) as file, open_content(file, origin) as (content, _, binary_format):
        if binary_format:
            raise origin.error(
                f"is not text, but in the format {binary_format}; give it that format's suffix"
            )
        for chunk in read_chunks(_decode_content(content, encoding), origin):
            report_file_position(origin.name, file)
            yield chunk


def _require_utf8(text: str, line: int, origin: Origin) -> None:
    """`line` is the number of the first."""
    try:
        text.replace("\0", "\udc00").encode()  # UTF-16 without its mark is full of zeros
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        cause = ", as it holds a zero byte" if text[error.start] == "\0" else ""
        raise origin.error(f"line {line} is not UTF-8 text{cause}; save the file as UTF-8") from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` alone would keep only the last value of a repeated key."""
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.100} occurs more than once in an object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def read_records(
    path: Path, origin: Origin, dialect: Dialect = DEFAULT_DIALECT, known_names: Collection[str] = ()
) -> Generator[tuple[int, Any]]:
    """Yield each record after the number of its line or, in an array or a binary format, of its row.

    A table's header is the first line that has one of `known_names`, if one does, and else its first line.
    """
    with open_regular(path, origin) as file, open_content(file, origin) as (content, name, binary_format):
        format_name = binary_format or detect_text_format(content, name)
        if format_name == "jsonl":
            for number, record in _read_json_lines(_decode_content(content, dialect.encoding), origin):
                report_file_position(origin.name, file)
                yield number, record
            return
        from nntrainer_cli.data.sources.text_rows import read_array, read_table_records

        if format_name == "json":
            records = read_array(content, origin, _DECODER, dialect)
        else:
            records = read_table_records(path, origin, dialect, known_names)
        for number, record in records:
            _require_utf8(_ENCODER.encode(record), number, origin)
            if format_name == "json":  # A table reports its own progress.
                report_file_position(origin.name, file)
            yield number, record


def read_lines(file: IO[str], origin: Origin) -> Iterator[tuple[int, str]]:
    """Yield each line after its number."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        _require_utf8(line, number, origin)
        if len(line) > MAX_LINE_CHARACTERS:
            raise origin.error(f"line {number} has over {MAX_LINE_CHARACTERS} characters; split it")
        yield number, line


def _read_json_lines(file: IO[str], origin: Origin) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(file, origin):
        try:
            if line.strip():
                yield number, _DECODER.decode(line.removeprefix("\ufeff"))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, ValueError) else "too deep"
            starts = filter(line.strip().startswith, _NON_JSON_STARTS)
            cause = next((f"it starts {_NON_JSON_STARTS[start]}" for start in starts), cause)
            raise origin.error(
                f"line {number} is not JSON: {cause}; expected one object on each line"
            ) from None
        except ValueError as error:
            raise origin.error(f"line {number}: {error}") from None


def read_chunks(file: IO[str], origin: Origin) -> Iterator[str]:
    """Cut, where there is such a position, before a space between two letters, across which no token reaches."""
    line, rest = 1, ""
    while more := file.read(CHUNK_CHARACTERS - len(rest)):
        _require_utf8(more, line, origin)
        if line == 1 and re.match(r'\s*{.*"(messages|conversations|instruction|prompt|text)"\s*:', more):
            raise origin.error("looks like JSON Lines, and would be learnt as plain text; name it .jsonl")
        line, text = line + more.count("\n"), rest + more
        spaces = (
            i for i in range(len(text) - 2, 0, -1) if text[i] == " " and text[i - 1 : i + 2 : 2].isalpha()
        )
        end = next(spaces, len(text)) if len(text) == CHUNK_CHARACTERS else len(text)
        yield text[:end]
        rest = text[end:]
    if rest:
        yield rest
