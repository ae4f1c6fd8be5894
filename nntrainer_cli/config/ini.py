"""The INI syntax of NNTrainer."""

import re
from collections.abc import Iterator
from pathlib import Path

from nntrainer_cli.config import limits
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.system.heap import collection_paused

_HEADER = re.compile(r"\[([^\]]*)\]\s*(?:[#;].*)?")
_COMMENT = re.compile("[#;]")
_NEXT_PAIR = re.compile(r"\|(?= *\w[\w ]*=)")


def plain_name(text: str) -> str:
    """A section name or key as it is compared: NNTrainer ignores letter case and blanks in both."""
    return "".join(text.split()).lower()


def read_ini(path: Path, display_name: str = "") -> dict[str, Section]:
    """The sections of a file, in order."""
    try:
        # Bytes that are not UTF-8 pass through unchanged, so they do no harm in a comment or a path.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(limits.MAX_INI_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the model file: {error.strerror}") from None
    if len(text) > limits.MAX_INI_BYTES:
        raise InputError(
            f"a model file may have at most {limits.MAX_INI_BYTES >> 20} MiB", location=display_name or path
        )
    if "\0" in text:
        raise InputError(f"{path}: not a UTF-8 text file (it is UTF-16 or binary); save the model as UTF-8")
    with collection_paused():
        return _Parser(path, display_name).parse(text)


class _Parser:
    """No interpolation, no [DEFAULT], no meaning in indentation, and a line number for each key."""

    def __init__(self, path: Path, display_name: str) -> None:
        self._path = path
        self._display_name = display_name
        self._line = 1
        self._keys = 0
        self._sections: dict[str, Section] = {}

    def parse(self, text: str) -> dict[str, Section]:
        section = None
        for line in self._joined_lines(text):
            if line[0] == "[" and (header := _HEADER.fullmatch(line)):
                section = self._open(plain_name(header[1]))
                continue
            key, equals, value = line.partition("=")
            if not equals or not key or key[0] == "[":
                raise self._error(f"expected 'key = value', '[section]' or a '#' comment, not {line[:80]!r}")
            if section is None:
                self._count_key(self._keys)
                warn(f"{self._place}: '{key.strip()}' stands before the first section and has no effect")
                continue
            own, *further = _NEXT_PAIR.split(self._value(value.strip()))
            self._add(section, key, own)
            for pair in further:
                self._add(section, *pair.split("=", 1))
        return self._sections

    @property
    def _place(self) -> SourceLocation:
        return SourceLocation(self._path, self._line, self._display_name)

    def _open(self, name: str) -> Section:
        if not name:
            raise self._error("a section needs a name between its brackets")
        if len(self._sections) >= limits.MAX_SECTIONS:
            raise self._error(f"a model may have at most {limits.MAX_LAYERS} layers")
        if name in self._sections:
            raise self._twice(f"the section [{name}]", self._sections[name].location)
        self._sections[name] = section = Section(name, self._place)
        return section

    def _add(self, section: Section, written: str, value: str) -> None:
        key, entries = plain_name(written), section.entries
        if key in entries:
            raise self._twice(f"[{section.name}] {key}", entries[key].location)
        self._count_key(len(entries))
        entries[key] = Entry(value.strip(), self._place)

    def _count_key(self, earlier_in_section: int) -> None:
        self._keys += 1
        if earlier_in_section >= limits.MAX_SECTION_KEYS:
            raise self._error(f"a section may have at most {limits.MAX_SECTION_KEYS} keys")
        if self._keys > limits.MAX_FILE_KEYS:
            raise self._error(f"a model file may have at most {limits.MAX_FILE_KEYS} keys")

    def _twice(self, what: str, first: SourceLocation) -> InputError:
        return self._error(f"{what} is written twice, on lines {first.line} and {self._line}; keep one")

    def _error(self, message: str) -> InputError:
        return InputError(message, location=self._place)

    def _joined_lines(self, text: str) -> Iterator[str]:
        """Lines with content, a final backslash joining the next."""
        parts: list[str] = []
        comment_continues = False
        for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if not parts and (not line or line[0] in "#;"):
                comment_continues, self._line = line[-1:] == "\\", line_number
                continue
            if comment_continues:
                raise self._error(
                    "this comment ends in '\\', which hides the next line from NNTrainer; remove it"
                )
            if not parts:
                self._line = line_number
                if line[-1] != "\\":
                    yield line
                    continue
            parts.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                yield from filter(None, ["".join(parts).strip()])
                parts = []
        yield from filter(None, ["".join(parts).strip()])

    def _value(self, text: str) -> str:
        """A value without its quotes or its comment."""
        if text[:1] in ("'", '"'):
            value, _, rest = text[1:].partition(text[0])
            if rest.strip()[:1] not in ("", "#", ";"):
                raise self._error(f"{rest.strip()[:80]!r} follows the closing quote; quote the whole value")
            return value
        if not (comment := _COMMENT.search(text)):
            return text
        value, rest = text[: comment.start()], text[comment.start() :]
        if value[-1:].isdigit() and re.fullmatch(r"(;\s*[\d.]+)+\s*(#.*)?", rest):
            raise self._error(
                f"';' starts a comment, so {text[:80]!r} is ambiguous; separate numbers with ','"
            )
        if value[-1:].strip() and re.fullmatch(r"[#;]\S+", rest):
            warn(f"{self._place}: {rest[:80]!r} is read as a comment; quote the value if it belongs to it")
        return value.strip()
