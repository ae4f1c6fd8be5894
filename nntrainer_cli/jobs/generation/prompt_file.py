"""Reads a file of independent prompts: a text with one on each line, or records."""

import re
import sys
from collections.abc import Iterator, Mapping
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any, NamedTuple

from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.sources import estimate_format_bytes
from nntrainer_cli.data.sources.detection import open_content
from nntrainer_cli.data.sources.text import MAX_LINE_CHARACTERS, holds_records, read_lines, read_records
from nntrainer_cli.data.text_columns import resolve_columns
from nntrainer_cli.data.text_records import Fields, RecordParser, is_empty
from nntrainer_cli.data.tokenizer import Messages
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.generate import parse_template_variables
from nntrainer_cli.jobs.generation.tools import Tools, parse_tools
from nntrainer_cli.system import overheads

#: The roles that may hold a record's prompt, in order of precedence.
_PROMPT_ROLES = ("messages", "prompt", "text")
_PARSER = RecordParser()


class PromptRecord(NamedTuple):
    prompt: str | Messages
    tools: Tools = ()
    template_variables: Mapping[str, Any] = {}
    seed: int | None = None


def _read_text_lines(file: IO[bytes], origin: Origin) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(TextIOWrapper(file, "utf-8-sig", "surrogateescape"), origin):
        if number == 1 and re.match(r'\s*{\s*"\w+"\s*:.*}\s*$', line):
            raise origin.error(
                "looks like JSON Lines, but is read as one prompt on each line; name it .jsonl"
            )
        if line.strip():
            yield number, line.removesuffix("\n")


def read_prompt_entries(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line or record of `path` after its number. `-` is standard input, which has lines."""
    origin = Origin(str(path))
    if origin.name == "-":
        yield from _read_text_lines(sys.stdin.buffer, Origin("standard input"))
    elif path.is_fifo():
        with path.open("rb") as pipe:
            yield from _read_text_lines(pipe, origin)
    elif holds_records(path):
        yield from read_records(path, origin)
    else:
        with open_regular(path, origin) as file, open_content(file, origin) as (content, _, _):
            yield from _read_text_lines(content, origin)


def estimate_reader_bytes(path: Path) -> int:
    """Return a bound on the reader's modules and buffers, with the Python objects of one record."""
    size_bytes = overheads.TEXT_READER_BYTES + overheads.SPOOL_IMPORT_BYTES
    if holds_records(path):
        size_bytes += overheads.TABLE_READER_BYTES + overheads.TABLE_BLOCK_BYTES + 32 * MAX_LINE_CHARACTERS
    return size_bytes + (estimate_format_bytes(path) if path.is_file() else 0)


def _read_prompt_fields(record: dict[str, Any]) -> Fields:
    """Parse `record` as a training sample, with an empty completion in place of any that it has."""
    mapping = resolve_columns([key for key, value in record.items() if not is_empty(value)], {})
    role = next(filter(mapping.__contains__, _PROMPT_ROLES), None)
    if role is None:
        raise InputError(f"expected a 'prompt' or 'messages' that is not empty; it has {list(record)!s:.200}")
    keys = [key for each in (role, "system", "history", "tools") for key in mapping.get(each, ())]
    sample = {key: record[key] for key in keys}
    if role == "text":
        sample["prompt"] = sample.pop(keys[0])
    return _PARSER.parse_record(sample if role == "messages" else sample | {"completion": ""})


def parse_prompt_entry(entry: Any) -> PromptRecord:
    """A record may come from a training file: its answer, and a chat's final assistant message, are left out."""
    if isinstance(entry, str):
        return PromptRecord(entry)
    record = entry if isinstance(entry, dict) else {"messages": entry}
    fields = _read_prompt_fields(record)
    prompt = fields.get("messages") or fields["prompt"]
    if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    seed = "" if is_empty(record.get("seed")) else str(record["seed"])
    if seed and not (seed.isdecimal() and len(seed) < 20 and int(seed) <= MAX_INTEGER):
        raise InputError(f"'seed' must be an integer from 0 to {MAX_INTEGER}, not {seed:.50}")
    return PromptRecord(
        prompt,
        parse_tools(fields["tools"]) if fields.get("tools") else (),
        parse_template_variables(record.get("chat_template_kwargs") or {}),
        int(seed) if seed else None,
    )
