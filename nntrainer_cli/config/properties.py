"""Typed properties. One declaration serves parsing, checking and the reference documentation."""

import operator
import os
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from nntrainer_cli.config.limits import MAX_CONNECTIONS
from nntrainer_cli.config.section import Section
from nntrainer_cli.config.values import BASIC_TYPES, Connection, ValueType, split_list
from nntrainer_cli.errors import InputError, suggest

REQUIRED: Any = object()
_PATH = ValueType("path", lambda text: Path(os.path.expanduser(text)))
_BOUNDS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt, "below": operator.lt}


@dataclass(frozen=True)
class Property:
    default: Any
    doc: str
    bounds: dict[str, float]
    aliases: tuple[str, ...]
    type: ValueType = BASIC_TYPES[str]

    @property
    def range(self) -> str:
        """The bounds in words; empty if there are none."""
        return " and ".join(f"{word} {bound:.10g}" for word, bound in self.bounds.items())

    def parse(self, text: str) -> Any:
        if not text:
            raise ValueError(f"the value is empty; expected {self.type.description}")
        value = self.type.parse(text)
        for item in value if isinstance(value, tuple) else (value,):
            if not all(_BOUNDS[word](item, bound) for word, bound in self.bounds.items()):
                raise ValueError(f"expected {self.range}")
        return value


def prop(
    default: Any = REQUIRED,
    *,
    doc: str = "",
    min: float | None = None,
    max: float | None = None,
    above: float | None = None,
    below: float | None = None,
    aliases: tuple[str, ...] = (),
) -> Any:
    """Declare an INI key on a `Configurable`. Without a default it is required.

    The attribute's annotation gives the syntax: bool, int, float, str, Path (relative to the INI file),
    Literal of words, Dims, Connection, Pair, Name, Size, `tuple[T, ...]` for a list, `T | None`, or
    `Annotated[T, ValueType(...)]`. Bounds hold for each item of a list.
    """
    bounds = dict(zip(_BOUNDS, (min, max, above, below), strict=True))
    return Property(
        default, doc, {word: bound for word, bound in bounds.items() if bound is not None}, aliases
    )


def choice(*words: str) -> ValueType:
    """One of `words`, written in any letter case."""
    by_lower = {word.lower(): word for word in words}

    def parse(text: str) -> str:
        if text.lower() not in by_lower:
            raise ValueError(f"unknown value; {suggest(text, words)}")
        return by_lower[text.lower()]

    return ValueType(", ".join(words), parse)


def _parse_list(item: ValueType, text: str) -> tuple[Any, ...]:
    if item is BASIC_TYPES[Connection] and text.count(",") >= MAX_CONNECTIONS:
        raise ValueError(f"expected at most {MAX_CONNECTIONS} connections")
    return tuple(map(item.parse, split_list(text)))


def _value_type(annotation: Any) -> ValueType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        own: ValueType = arguments[1]
        return own
    if origin is Union:
        return _value_type(arguments[0])
    if origin is Literal:
        return choice(*arguments)
    if origin is tuple:
        item = _value_type(arguments[0])
        return ValueType(f"list of {item.description}", partial(_parse_list, item))
    return _PATH if annotation is Path else BASIC_TYPES[annotation]


@cache
def _own_properties(cls: type) -> dict[str, Property]:
    declared = {key: value for key, value in vars(cls).items() if isinstance(value, Property)}
    hints = get_type_hints(cls, include_extras=True) if declared else {}
    return {key: replace(value, type=_value_type(hints[key])) for key, value in declared.items()}


class Configurable:
    """An object built from a section. Its `type` key, if any, chose the class."""

    def __init__(self, section: Section) -> None:
        self.section = section
        properties = self.properties()
        canonical = {name: key for key, declared in properties.items() for name in (key, *declared.aliases)}
        self._written: dict[str, str] = {}
        for written, entry in section.entries.items():
            if written == "type" and written not in canonical:
                continue
            if written not in canonical:
                raise section.error(written, f"unknown key; {suggest(written, properties)}")
            key = canonical[written]
            if key in self._written and entry.location.line is not None:
                raise section.error(written, f"means the same as '{self._written[key]}'; keep one")
            self._written[key] = written
            try:
                value = properties[key].parse(entry.text)
            except ValueError as error:
                raise section.error(written, str(error)) from None
            setattr(self, key, _beside(entry.location.file, value))
        for key, declared in properties.items():
            if key not in self._written:
                if declared.default is REQUIRED:
                    raise section.error(None, f"needs the key '{key}' ({declared.type.description})")
                setattr(self, key, declared.default)

    @classmethod
    def properties(cls) -> dict[str, Property]:
        """Every key, those of base classes first."""
        return {key: value for base in reversed(cls.__mro__) for key, value in _own_properties(base).items()}

    def given(self, key: str) -> bool:
        """Whether the key was written, as opposed to left at its default."""
        return key in self._written

    def about(self, key: str | None, message: str) -> str:
        """`message`, led by the place of `key` (of the section, for None or a key that was not written)."""
        return str(self.error(key, message))

    def error(self, key: str | None, message: str) -> InputError:
        return self.section.error(self._written.get(key or ""), message)


def _beside(file: Path, value: Any) -> Any:
    """Make paths relative to the file that names them, after following a link to it."""
    if isinstance(value, Path):
        return (file.resolve() if file.is_symlink() else file).parent / value
    if type(value) is tuple:
        return tuple(_beside(file, item) for item in value)
    return value
