"""Declaring a field of `Preprocessing`. Storing, validating, inheriting and `refit` follow from the declaration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from nntrainer_cli.config.limits import MAX_INTEGER
from nntrainer_cli.config.properties import prop

#: Whether a JSON value from a weight file is valid.
type Check = Callable[[Any], bool]
#: A group of fields that is kept, or fitted again, as a whole.
Part = Literal["columns", "statistics", "classes", "files", "split"]


def is_valid(annotation: Any, value: Any) -> bool:
    """Whether the JSON `value` has the type `annotation`. An int is positive, and float32 can hold a float."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return isinstance(value, list | tuple) and all(is_valid(arguments[0], item) for item in value)
    if origin is Literal:
        return value in arguments
    if origin is Annotated and arguments[0] is str:
        try:
            return isinstance(value, str) and arguments[1].parse(value) == value
        except ValueError:
            return False
    if origin in (Annotated, Union):
        return is_valid(arguments[0], value)
    if annotation is float:
        return type(value) in (int, float) and abs(value) <= 3.5e38
    return type(value) is annotation and (annotation is not int or 0 < value <= MAX_INTEGER)


def are_positive(values: Any) -> bool:
    return all(value > 0 for value in values)


@dataclass
class StoredField:
    """In a class body, it enters itself in `FIELDS`, and leaves `declaration` as the attribute."""

    #: The state that holds it: a type of input feature, `head`, `later_heads` or `source`.
    state: str
    part: Part
    #: A `Property`, or the value before fitting.
    declaration: Any
    #: Applied to a value that has the annotated type.
    check: Check | None = None
    #: What training stores for an empty key, whose step it did not apply. With None, the key stays unfitted.
    unapplied: Any = None

    def __set_name__(self, owner: type, key: str) -> None:
        self.owner, self._key, FIELDS[key] = owner, key, self
        setattr(owner, key, self.declaration)

    def accepts(self, value: Any) -> bool:
        annotation = get_type_hints(self.owner, include_extras=True)[self._key]
        return (annotation is Any or is_valid(annotation, value)) and (not self.check or self.check(value))


FIELDS: dict[str, StoredField] = {}


class Stored(NamedTuple):
    """Declares fields of one `state` and `part`. A section that inherits their class stores and adopts them."""

    state: str
    part: Part

    def prop(self, default: Any, check: Check | None = None, unapplied: Any = None, **options: Any) -> Any:
        """Declare an INI key that is stored. `options` are those of `properties.prop`."""
        return StoredField(self.state, self.part, prop(default, **options), check, unapplied)

    def field(self, check: Check | None = None) -> Any:
        """Declare a value that is stored, and that no INI key sets. It is empty until it is fitted."""
        return StoredField(self.state, self.part, (), check)


#: The state of the first head's label feature and task. A task may add fields of its own.
HEAD = Stored("head", "classes")
#: The layout of the training files. Other files are expected to share it; new training files need not.
SOURCE = Stored("source", "files")
