"""A model file in the making, with the reasons for it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nntrainer_cli.config.ini import plain_name
from nntrainer_cli.interchange.ini_text import ini_bytes

#: The lists of [train_set] that a template has made of the items of `--set` and of what was detected.
_EXTENDED_KEYS = ("missing_values", "thousands", "units", "exact_spelling", "features")


class Noted(NamedTuple):
    """A value, and the comment beside it."""

    value: object
    remark: str


def listed(items: Iterable[object]) -> str:
    text = ", ".join(f"{item:.6g}" if isinstance(item, float) else str(item) for item in items)
    return f"[{text}]" if text.startswith("[") and text.endswith("]") else text


def class_list(names: Sequence[str]) -> str | None:
    """The value of `classes`. None if a list cannot hold them, and the reader must find them."""
    writable = not any(re.search(r'[,|"\0-\x1f]|^\s|\s$', name) for name in names)
    return listed(names) if writable else None


def few(names: Sequence[str], maximum: int = 8) -> str:
    """For a message."""
    return ", ".join(name[:40] for name in names[:maximum]) + f" and {len(names) - maximum} more" * (
        len(names) > maximum
    )


def describe_classes(names: Sequence[str]) -> str:
    return f"into {len(names)} classes: {few(names)}"


@dataclass
class ModelTemplate:
    #: What the model does, in a sentence.
    title: str
    #: What was decided, by topic.
    decided: dict[str, str] = field(default_factory=dict)
    #: What of the data is not used, with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: Whether opening the data is quick, so that `init` does it once as a check.
    opens_quickly: bool = False
    #: The contents of a tokenizer.json, to lie beside the model file.
    tokenizer: bytes | None = None
    sections: dict[str, dict[str, str]] = field(default_factory=dict)
    _remarks: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, section: str, /, **keys: object) -> str:
        """Add a section, or keys to it. None, an empty text and False are not written. Returns its name."""
        entries = self.sections.setdefault(section, {})
        for key, given in keys.items():
            value, remark = given if isinstance(given, Noted) else (given, "")
            if value is not None and value is not False and value != "":
                entries[key], self._remarks[section, key] = "true" if value is True else str(value), remark
        return section

    def override(self, overrides: Mapping[str, str]) -> None:
        for target, text in overrides.items():
            name, _, key = plain_name(target).rpartition(".")
            if name == "train_set" and key in _EXTENDED_KEYS and key in self.sections.get(name, ()):
                continue
            self.add(next((own for own in self.sections if own.lower() == name), name), **{key: text.strip()})

    def content(self) -> bytes:
        """The sections that say how to train come first, then the data, then the layers in their order."""
        first = ("Model", "Optimizer", "LearningRateScheduler", "train_set", "valid_set", "test_set")
        sections = {name: self.sections[name] for name in first if name in self.sections} | self.sections
        lines = [self.title, "Written by 'nntrainer init'; change whatever you like."]
        lines += [f"Left out: {name}, {reason}." for name, reason in self.left_out.items()]
        return ini_bytes(sections, "\n".join(" ".join(line.split()) for line in lines), self._remarks)
