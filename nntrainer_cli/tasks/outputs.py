"""The columns that a task decodes from a model's outputs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from nntrainer_cli.ops.tensor import Array, Shape

#: The value of a column for one sample.
#: - scalar: a number, a bool or a string.
#: - list: strings. CSV joins them with `|`.
#: - object: a dict of numbers, for JSON alone. See `NamedValues`.
#: - records: a list of dicts of scalars, such as an image's boxes. CSV has a row for each, so a task has at most one.
#: - ranking: for each position, the index, name and score of the best classes. The shape is (positions, classes).
#: - values: the arrays of all the model's outputs.
#: - mask: a class index for each pixel, for `--masks` alone.
type ColumnKind = Literal["scalar", "list", "object", "records", "ranking", "values", "mask"]


class OutputOptions(NamedTuple):
    """What the caller of `infer` asks for."""

    #: The number of classes to rank, in place of the values.
    top: int | None = None
    #: Whether the model was cut before its head.
    embeddings: bool = False


class OutputColumn(NamedTuple):
    name: str
    kind: ColumnKind = "scalar"
    shape: Shape = ()
    #: For `values`: the header of each number. For `records`: the keys of a record.
    headers: Sequence[str] = ()


class LazyColumn[T](Sequence[T]):
    """Computes a row's value when it is read, so that a batch's values are never all in memory."""

    def __init__(self, function: Callable[[Any], T], rows: Sequence[Any] | Array) -> None:
        self._function, self._rows = function, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._function(self._rows[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._rows)


class NamedValues(LazyColumn[dict[str, Any]]):
    """A column of objects, each of which maps `names` to the values of one sample in the float32 array `values`."""

    def __init__(self, names: Sequence[str], values: Array) -> None:
        super().__init__(lambda row: dict(zip(names, row.flat, strict=True)), values)
        self.names, self.values = names, values
