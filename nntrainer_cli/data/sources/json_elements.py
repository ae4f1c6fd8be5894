"""Reading the elements of a JSON array in fixed memory, which `json` can do only if it is given whole elements."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.byte_column import decode_cell
from nntrainer_cli.data.sources.text_reader import TextReader

#: The text that is decoded in one call, and after which a list of elements ends.
_CHUNK_BYTES, _BATCH_BYTES = 32 << 10, 80 << 10
_COMMA = re.compile(rb"\s*,")


def _peek_byte(text: TextReader) -> bytes:
    """Consume whitespace, and return the next byte; at the end, none."""
    while not (stripped := text.pending.lstrip()):
        text.consume(len(text.pending))
        if not text.read_block():
            return b""
    text.consume(len(text.pending) - len(stripped))
    return stripped[:1]


def _decode_chunk(content: bytes, decoder: json.JSONDecoder) -> tuple[list[Any], int]:
    """Return the elements up to a `}` near the end, and their size. If they parse, that brace ends an element."""
    stop = len(content)
    for _ in range(3):
        stop = content.rfind(b"}", 0, stop)
        with suppress(ValueError, RecursionError):
            return decoder.decode(f"[{decode_cell(content[: stop + 1])}]"), stop + 1
    return [], 0


def _decode_objects(text: TextReader, decoder: json.JSONDecoder, chunk_bytes: int) -> list[Any]:
    """Consume objects that have arrived. None has more than `chunk_bytes`."""
    elements: list[Any] = []
    start = end = 0
    while start < _BATCH_BYTES:
        chunk, size_bytes = _decode_chunk(text.pending[start : start + chunk_bytes], decoder)
        if not chunk:
            break
        elements += chunk
        end = start + size_bytes
        if not (comma := _COMMA.match(text.pending, end)):
            break
        start = comma.end()
    text.consume(end)
    return elements


def _decode_element(text: TextReader, decoder: json.JSONDecoder, max_characters: int) -> Any:
    """Consume one element, reading as needed. Raise ValueError with the cause."""
    size_bytes = 1024
    while True:
        content = decode_cell(text.pending[:size_bytes])
        try:
            element, end = decoder.raw_decode(content)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
        else:
            if end < len(content) and end <= max_characters:  # A number at the very end might continue.
                text.consume(len(content[:end].encode(errors="surrogateescape")))
                return element
            cause = "is not JSON (the array is not closed)"
        if len(content) > max_characters:
            raise ValueError(f"is not JSON, or is past the limit of {max_characters} characters in a row")
        if size_bytes < len(text.pending):
            size_bytes *= 2
        elif not text.read_block():
            raise ValueError(cause)


def _read_array(
    text: TextReader, decoder: json.JSONDecoder, max_characters: int, origin: Origin
) -> Generator[list[Any], None, int]:
    """Consume an array, and yield lists of its consecutive elements. Return their number."""
    count, separator = 0, b"["
    while _peek_byte(text) == separator:
        text.consume(1)
        if _peek_byte(text) == b"]" and not count:
            break
        try:
            elements = _decode_objects(text, decoder, min(_CHUNK_BYTES, max_characters)) or [
                _decode_element(text, decoder, max_characters)
            ]
        except ValueError as error:
            raise origin.within(f"row {count + 1}").error(str(error)) from None
        count, separator = count + len(elements), b","
        yield elements
    if _peek_byte(text) != b"]":
        raise origin.error(f"is not JSON: expected ',' or ']' after row {count}; is it truncated?")
    text.consume(1)
    return count


def read_elements(
    text: TextReader, decoder: json.JSONDecoder, max_characters: int, origin: Origin
) -> Iterator[list[Any]]:
    """Yield lists of consecutive elements of the array that is all of `text`."""
    count = yield from _read_array(text, decoder, max_characters, origin)
    if _peek_byte(text):
        raise origin.error(f"is not JSON: text follows the array, which ends after row {count}")


def read_member_elements(
    text: TextReader, max_characters: int, origin: Origin
) -> Iterator[tuple[str, int, Any]]:
    """For the object that is all of `text`, yield each element of each array in it, with the key and the index."""
    decoder, separator = json.JSONDecoder(), b"{"
    try:
        while _peek_byte(text) == separator:
            text.consume(1)
            key = _decode_element(text, decoder, max_characters) if _peek_byte(text) == b'"' else None
            if key is None or _peek_byte(text) != b":":
                raise ValueError("is not JSON: expected a key and a ':'")
            text.consume(1)
            if _peek_byte(text) == b"[":
                lists = _read_array(text, decoder, max_characters, origin.within(f"{key!r:.40}"))
                yield from ((key, index, each) for index, each in enumerate(chain.from_iterable(lists)))
            else:
                _decode_element(text, decoder, max_characters)
            separator = b","
    except ValueError as error:
        raise origin.error(str(error)) from None
    if separator == b"{" or _peek_byte(text) != b"}":
        raise origin.error("expected a JSON object; is it truncated?")
