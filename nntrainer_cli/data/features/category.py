"""A column of categories, of which the most frequent are one-hot encoded."""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from nntrainer_cli.data.cells import Dialect, is_blank, require_decoded
from nntrainer_cli.data.classes import NameIndex, class_name, fold_spelling, fold_text, get_spelling
from nntrainer_cli.data.features.column import ColumnFeature
from nntrainer_cli.data.features.column_transforms import ColumnTransform, OneHot
from nntrainer_cli.data.limits import MAX_CATEGORY_CHARACTERS
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import suggest, warn
from nntrainer_cli.ops.tensor import Array

#: With at most this many categories, an unseen one is more likely misspelt than rare, and gets a warning.
_MAX_WARNED_WIDTH = 20
#: The code of a category that is not in the vocabulary, and whose hash is the code of one that is.
_COLLIDED_CODE = -1.0

#: `exact` keeps every spelling apart. `spelled` folds them. `value` also spells a number by its value, and
#: truncates a long text; `fit` replaces it by `spelled` if that would merge two categories of the data.
type Matching = Literal["value", "spelled", "exact"]


def normalize_category(cell: str, decimal_comma: bool, matching: Matching = "spelled") -> str:
    """Return the name of the category of `cell` in a vocabulary. That of a missing value is empty."""
    if matching != "exact" and is_blank(cell):
        return ""
    if matching == "value":
        return fold_text(class_name(cell, decimal_comma))[:MAX_CATEGORY_CHARACTERS]
    name = get_spelling(cell, decimal_comma)
    name = name if matching == "exact" else fold_spelling(name)
    if len(name) > MAX_CATEGORY_CHARACTERS:
        return f"{name[:MAX_CATEGORY_CHARACTERS]}#{int(_hash_name(name)):x}"
    return name


def _hash_name(name: str) -> float:
    """Return 53 bits, which are stored in place of `name` because the vocabulary is not known yet."""
    text = name.encode(errors="surrogatepass")
    return float(zlib.crc32(text) << 21 | zlib.crc32(text[::-1]) >> 11)


class CategoryFeature(ColumnFeature):
    """A rare or unseen category is encoded as all zeros. A row stores a code: the name's hash, unless that collides."""

    normalized_width = 0
    is_number = False
    #: Set while the vocabulary is being fitted. It assigns a code to an entry, or returns False if the code is taken.
    #: An entry is the name, a NUL, and the `spelled` name if that differs.
    on_category: Callable[[float, str], bool] | None = None

    def __init__(
        self,
        name: str,
        width: int,
        vocabulary: Sequence[str],
        dialect: Dialect,
        is_training: bool,
        matching: Matching = "value",
    ) -> None:
        super().__init__(name)
        self.width, self._dialect, self._is_training, self._matching = width, dialect, is_training, matching
        self._warns_unseen = not is_training and width <= _MAX_WARNED_WIDTH
        self._has_conflict = False
        self.set_vocabulary(vocabulary)

    def set_vocabulary(self, vocabulary: Sequence[str]) -> None:
        """While it is being fitted, `vocabulary` consists of entries. See `on_category`."""
        self._names_by_code: dict[float, str] = {}
        if self._has_conflict and self._matching == "value":
            self._matching = "spelled"
        for entry in vocabulary:
            if self.on_category:
                name, _, spelled = entry.rpartition("\0")
                code = self._assign_code(name, entry)
                self._names_by_code[code] = (self._has_conflict and spelled) or name
            else:
                code = _hash_name(entry)
                while code in self._names_by_code:
                    code += 1
                self._names_by_code[code] = entry
        self._codes = {name: code for code, name in self._names_by_code.items()}
        codes = np.array([*self._names_by_code, np.inf])
        self._vocabulary, self._indices = tuple(self._names_by_code.values()), np.argsort(codes)
        self._sorted_codes, self.on_category = codes[self._indices], None

    def _assign_code(self, name: str, entry: str) -> float:
        assert self.on_category
        code = _hash_name(name)
        while not self.on_category(code, entry):
            code, self._has_conflict = _hash_name(f"{code}{entry}"), True
        return code

    @cached_property
    def _name_index(self) -> NameIndex:
        return NameIndex(self._vocabulary, is_exact=True)

    def parse(self, batch: SourceBatch) -> Array:
        return batch.map_to_numbers(self.name, partial(self._parse_and_warn, batch), self)

    def parse_cell(self, cell: str) -> float:
        """Return the code of `cell`."""
        require_decoded(cell)
        cell, decimal_comma = (
            "" if self._dialect.is_declared_missing(cell) else cell,
            self._dialect.decimal_comma,
        )
        name = normalize_category(cell, decimal_comma, self._matching)
        if self.on_category:
            spelled = normalize_category(cell, decimal_comma) if self._matching == "value" else name
            return self._assign_code(name, f"{name}\0{'' if spelled == name else spelled.replace('\0', '?')}")
        if name in self._codes:
            return self._codes[name]
        # Another program may have rewritten `007` as `7`. In the training data, those are two categories.
        is_rewritable = self._matching != "value" and not self._is_training
        if is_rewritable and (index := self._name_index.find_index(name)) is not None:
            return self._codes[self._vocabulary[index]]
        code = _hash_name(name)
        return _COLLIDED_CODE if code in self._names_by_code else code

    def warns_about(self, value: float) -> bool:
        return self._warns_unseen and value not in self._names_by_code and value != _hash_name("")

    def _parse_and_warn(self, batch: SourceBatch, cell: str) -> float:
        code = self.parse_cell(cell)
        if self.warns_about(code):
            self._warns_unseen = False
            name = normalize_category(cell, self._dialect.decimal_comma, self._matching)
            cause = f"{name!r} is a category that training did not see, and counts as none"
            hint = suggest(name, filter(None, self._vocabulary))
            warn(batch.locate_cell(batch.find_row(self.name, cell), self.name).about(f"{cause}; {hint}"))
        return code

    def resolve_values(self, values: Array) -> None:
        positions = self._sorted_codes.searchsorted(values)
        values[...] = np.where(self._sorted_codes[positions] == values, self._indices[positions], -1)

    def get_transforms(self, index: int) -> list[ColumnTransform]:
        return [OneHot(index, self.width, self._vocabulary)]

    def get_state(self) -> dict[str, Any]:
        matching = {} if self._matching == "value" else {f"{self._matching}_categories": self.name}
        return {"vocabulary": self._vocabulary, **matching}
