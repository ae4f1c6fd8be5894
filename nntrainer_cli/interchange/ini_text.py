"""Writing sections in the INI dialect, so that they read back as they were."""

import re
from collections.abc import Mapping

from nntrainer_cli.config.limits import MAX_INI_BYTES
from nntrainer_cli.errors import InputError

Sections = Mapping[str, Mapping[str, str]]


def _quoted(section: str, key: str, text: str) -> str:
    quote = next((mark for mark in "\"'" if mark not in text), None)
    needs_quotes = re.search(r"[#;]|^['\"\s]|[\s\\]$", text)
    if re.search(r"[\n\r\0]|\|[\w ]+=", text) or (needs_quotes and not quote):
        raise InputError(f"[{section}] {key}: a model file has no way to write the value {text!r}")
    return f"{quote}{text}{quote}" if needs_quotes else text


def _line(section: str, key: str, text: str, remark: str) -> str:
    line = f"{key} = {_quoted(section, key, text)}"
    return f"{line:32}  # {remark}" if remark else line


def ini_bytes(
    sections: Sections, comment: str, remarks: Mapping[tuple[str, str], str] | None = None
) -> bytes:
    """`remarks` are comments beside keys, by section and key."""
    remarks = remarks or {}
    lines = [f"# {line}".rstrip("\\ ") for line in comment.splitlines()]
    for name, entries in sections.items():
        lines += ["", f"[{name}]"]
        lines += [_line(name, key, text, remarks.get((name, key), "")) for key, text in entries.items()]
    content = "\n".join([*lines, ""]).encode(errors="surrogateescape")
    if len(content) > MAX_INI_BYTES:
        raise InputError(
            f"the model file would take {len(content)} bytes, and one of over {MAX_INI_BYTES} is not read"
        )
    return content
