"""Labels that are class names, from a table's column or from directory names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import Dialect, is_blank, is_missing, require_decoded
from nntrainer_cli.data.classes import (
    NameIndex,
    are_numbers,
    class_name,
    fold_spelling,
    get_spelling,
    name_classes,
    sorted_classes,
    unknown_class,
)
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.features.class_id import ClassIdFeature
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.ops.tensor import Array

#: Classes that are counted beyond the model's outputs, so that the error can give both numbers.
_MAX_SURPLUS_CLASSES = 200


class DistinctSpellingsError(Exception):
    """The model has an output for each spelling in `column`, so the column must be read again without folding."""

    def __init__(self, column: str) -> None:
        super().__init__(column)
        self.column = column


class ClassNameFeature(ClassIdFeature):
    """`parse` numbers the classes in order of appearance, and `fit` maps those ids to outputs.

    A split is stratified by the stored ids, so it is the same whether the classes are fitted or come with the weights.
    """

    is_tabular = True

    def __init__(
        self,
        dims: Dims,
        column: str,
        classes: Sequence[str],
        dialect: Dialect | None = None,
        *,
        stores_output_ids: bool = False,
        is_inherited: bool = False,
        is_training: bool = False,
        is_exact: bool = False,
        allows_missing: bool = False,
        missing_error: str = "",
    ) -> None:
        """Empty `classes` are fitted. With `stores_output_ids`, the stored ids are their indices from the start.

        `is_inherited` says that they came with the starting weights. A blank cell is the error `missing_error`, if
        that is set, or NaN with `allows_missing`. With `is_exact`, every spelling is a class, also `NA`.
        """
        super().__init__(dims)
        self.columns, self.classes, self._dialect = (column,), tuple(classes), dialect
        self._is_inherited, self._is_training = is_inherited, is_training
        self._allows_missing, self._missing_error = allows_missing, missing_error
        self._is_exact, self._index = is_exact, NameIndex(self.classes, is_exact)
        #: While the classes are fitted: the id of each folded spelling; the shortest spelling of each id, in lower
        #: case if there is one; and all spellings, until they outnumber the outputs.
        self._ids: dict[str, int] = {}
        self._names: list[str] = []
        self._spellings: set[str] = set()
        #: For each of the given classes that is a number, its first spelling in the training data.
        self._number_spellings: dict[int, str] = {}
        self._stored_ids = {index: index for index in range(len(classes) if stores_output_ids else 0)}

    def parse(self, batch: SourceBatch) -> Array:
        ids = batch.map_to_numbers(self.columns[0], self.parse_cell, self)
        return ids if self._allows_missing else ids.astype(np.int32)

    def _is_blank(self, cell: str) -> bool:
        if cell.strip() and cell.strip() in self.classes:
            return False
        is_declared = self._allows_missing and self._dialect and self._dialect.is_declared_missing(cell)
        return bool(is_declared) or (not cell.strip() if self._is_exact else is_blank(cell))

    def parse_cell(self, cell: str) -> float:
        if (self._missing_error or self._allows_missing) and self._is_blank(cell):
            if self._missing_error:
                raise InputError(self._missing_error)
            return math.nan
        decimal_comma = bool(self._dialect and self._dialect.decimal_comma)
        name, index = get_spelling(cell, decimal_comma), self._index.find_class(cell, decimal_comma)
        if index is None:
            index = self._add_spelling(name)
        elif self._is_training and name and are_numbers([name, self.classes[index]]):
            self._require_one_spelling(index, name)
        return self._stored_ids.setdefault(index, len(self._stored_ids))

    def _require_one_spelling(self, index: int, name: str) -> None:
        """A number may stand for a class of the same value, but `1.1` and `1.10` cannot both train one class."""
        first = self._number_spellings.setdefault(index, name)
        if fold_spelling(first) != fold_spelling(name):
            raise InputError(
                f"{name!r} and {first!r} would both be the class {self.classes[index]!r}; list both in 'classes', "
                "or spell them alike"
            )

    def _add_spelling(self, name: str) -> int:
        """Return the id of the class of `name`, which is none of the given classes."""
        if is_missing(name) and not (name and self._is_exact):
            hint = ", or 'exact_spelling' if that is a class" if name and not self.classes else ""
            raise InputError(f"the label is missing ({name!r}); see the key 'skip_unlabelled'{hint}")
        require_decoded(name)
        if len(name) > MAX_CLASS_NAME_CHARACTERS:
            raise InputError(f"a class's name may have at most {MAX_CLASS_NAME_CHARACTERS} characters")
        if self.classes:
            raise InputError(f"{name!r} is {unknown_class(name, self.classes, self._is_inherited)}")
        index = self._ids.setdefault(name if self._is_exact else fold_spelling(name), len(self._ids))
        if index == self.class_count + _MAX_SURPLUS_CLASSES:
            self._ids.popitem()
            raise InputError(f"over {index} classes, but the model has {self.dims.width} outputs")
        if index == len(self._names):
            self._names.append(name)
        self._names[index] = min(self._names[index], name, key=lambda each: (len(each), each.swapcase()))
        if len(self._spellings) <= self.class_count:
            self._spellings.add(name)
        return index

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        """All rows count, since validation needs its classes too."""
        if self.classes:
            self.renumbering = np.array(list(self._stored_ids))
            return
        origin, output_count = values.origin, self.dims.width
        names = name_classes(self._names)
        classes = [str(index) for index in range(self.class_count)]
        indices = list(map(class_name, names))
        if len(set(indices)) == len(names) < self.class_count and set(indices) <= set(classes):
            names = indices
        if not set(names) <= set(classes):
            classes = sorted_classes(names)
            actual = f"has {len(classes)} classes ({', '.join(map(repr, classes[:100])):.300})"
            if len(classes) < len(self._spellings) == self.class_count:
                raise DistinctSpellingsError(self.columns[0])
            if len(classes) != self.class_count:
                raise origin.error(f"{actual}, but the model has {output_count} outputs")
            if are_numbers(names) and not self._is_training:
                raise origin.error(f"{actual}; expected class numbers from 0, or the key 'classes'")
        elif self._is_training and len(names) < self.class_count:
            warn(
                origin.about(f"the model has {output_count} outputs, but the labels use {len(names)} classes")
            )
        outputs = {name: index for index, name in enumerate(classes)}
        self.classes, self.renumbering = tuple(classes), np.array([outputs[name] for name in names])

    def get_state(self) -> dict[str, Any]:
        return {"classes": self.classes}
