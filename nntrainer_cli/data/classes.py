"""The names of classes and categories, and which spellings are the same value."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from nntrainer_cli.data.numbers import parse_number
from nntrainer_cli.errors import suggest

#: An integer as pandas writes it in a column that has missing values.
_INTEGER = re.compile(r"(?:\+|-(?=0(?:\.0*)?$))?(-?[0-9]+)(?:\.0*)?")
_ZERO_PADDED = re.compile(r"[-+]?0[0-9]")


def get_spelling(text: str, decimal_comma: bool = False) -> str:
    """Return `text` without surrounding whitespace, in composed form, and with a point as its decimal mark."""
    name = unicodedata.normalize("NFC", text.strip())
    return name.replace(",", ".") if decimal_comma and parse_number(name, True) is not None else name


def fold_text(name: str) -> str:
    """Remove the differences of letter case, spacing, character width and a final full stop."""
    name = " ".join(name.casefold().split())
    return unicodedata.normalize("NFKC", name).rstrip(".\0") or name


def fold_spelling(name: str) -> str:
    """Return the key that the spellings of one value share. `1.0` is `1`, but `1.10` is not `1.1`, nor `07` `7`."""
    return match[1] if (match := _INTEGER.fullmatch(name)) else fold_text(name)


def class_name(text: str, decimal_comma: bool = False) -> str:
    """Spell a number or a boolean by its value: `1.0` and `01` are `1`, and a spreadsheet's `TRUE` is `true`."""
    number = parse_number(text, decimal_comma)
    if number is not None and abs(number) < 1e15:
        return str(int(number)) if number.is_integer() else repr(number)
    name = get_spelling(text)
    return name.lower() if name.lower() in ("true", "false") else name


def name_classes(spellings: Sequence[str]) -> list[str]:
    """Return the name of each class: its spelling, unless all are distinct booleans or integers such as `1.0`."""
    values = [fold_spelling(class_name(name)) for name in spellings]
    are_plain = all(_INTEGER.fullmatch(value) or value in ("true", "false") for value in values)
    is_lossless = len(set(values)) == len(values) and not any(map(_ZERO_PADDED.match, spellings))
    return values if are_plain and is_lossless else list(spellings)


def are_numbers(names: Collection[str]) -> bool:
    return all(parse_number(name, False) is not None for name in names)


def sorted_classes(names: Collection[str]) -> list[str]:
    """By value if all are numbers."""
    return (
        sorted(sorted(names), key=lambda name: parse_number(name, False) or 0)
        if are_numbers(names)
        else sorted(names)
    )


class NameIndex:
    """Finds a spelling among `names`: itself, else the only one that folds alike, else the only equal number."""

    def __init__(self, names: Sequence[str], is_exact: bool = False) -> None:
        """With `is_exact`, spellings are not folded."""
        self._names, self._is_exact = names, is_exact
        self._indices = {name: index for index, name in enumerate(names)}

    def _group_indices(self, get_key: Callable[[str], str]) -> dict[str, int | None]:
        """Return the index for each key, or None if several names have it."""
        indices: dict[str, int | None] = {}
        for index, key in enumerate(map(get_key, self._names)):
            indices[key] = None if key in indices else index
        return indices

    @cached_property
    def _folded_indices(self) -> dict[str, int | None]:
        return {} if self._is_exact else self._group_indices(fold_spelling)

    @cached_property
    def _value_indices(self) -> dict[str, int | None]:
        return self._group_indices(class_name)

    def find_index(self, spelling: str) -> int | None:
        if spelling in self._indices:
            return self._indices[spelling]
        if (folded := fold_spelling(spelling)) in self._folded_indices:
            return self._folded_indices[folded]
        return self._value_indices.get(class_name(spelling))

    @cached_property
    def _has_numbers(self) -> bool:
        return any(parse_number(name, False) is not None for name in self._names)

    def find_class(self, cell: str, decimal_comma: bool = False) -> int | None:
        """As `find_index`. If no name is a number, `cell` may also be the index itself."""
        spelling = cell if cell in self._indices else get_spelling(cell, decimal_comma)
        if (index := self.find_index(spelling)) is not None or self._has_numbers:
            return index
        number = parse_number(spelling, False)
        return (
            int(number)
            if number is not None and number.is_integer() and 0 <= number < len(self._names)
            else None
        )


def unknown_class(name: str, classes: Iterable[str], inherited: bool) -> str:
    """`inherited`: the classes came with the weights that training starts from."""
    hint = (
        ". Those are the weights' own; to add one, list all in 'classes' and give the last layer a unit for each. "
        "For other classes, give the model a new head with --skip-weights LAYER, or set 'refit = classes'"
    )
    return f"not one of the classes; {suggest(name, classes)}{hint * inherited}"
