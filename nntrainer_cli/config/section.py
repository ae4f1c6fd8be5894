"""Sections and entries of a model file, each knowing where it was written."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nntrainer_cli.errors import InputError


class SourceLocation(NamedTuple):
    """A line of a file. Without a line, the value came from an option or a caller and overrides the file."""

    file: Path
    line: int | None = None
    #: Replaces the path of a temporary file in messages.
    display_name: str = ""

    def __str__(self) -> str:
        name = self.display_name or self.file
        return f"{name}:{self.line}" if self.line else f"{name} (overridden)"


class Entry(NamedTuple):
    text: str
    location: SourceLocation


@dataclass
class Section:
    """Names and keys are lower case; values keep their case."""

    name: str
    location: SourceLocation
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Of a [Model] section: the files that its own extends, nearest first.
    bases: tuple[Path, ...] = ()
    #: Whether it is a copy of a section in a repeated block.
    repeated: bool = False

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def text(self, key: str, default: str = "") -> str:
        return self.entries[key].text if key in self.entries else default

    def set(self, key: str, text: str) -> None:
        """Add a derived value, which is blamed on the section's own line."""
        self.entries[key] = Entry(text, self.location)

    def only(self, *keys: str) -> Section:
        return replace(self, entries={key: entry for key, entry in self.entries.items() if key in keys})

    def without(self, *keys: str) -> Section:
        return replace(self, entries={key: entry for key, entry in self.entries.items() if key not in keys})

    def about(self, key: str | None, message: str) -> str:
        """`message`, led by the file, line, section, key and value that it is about."""
        return str(self.error(key, message))

    def error(self, key: str | None, message: str) -> InputError:
        if key not in self.entries:
            return InputError(f"[{self.name}] {message}", location=self.location)
        entry = self.entries[key]
        text = entry.text if len(entry.text) <= 200 else entry.text[:200] + "..."
        return InputError(f"[{self.name}] {key} = {text}: {message}", location=entry.location)
