"""A launch: one compiled routine of an engine, with its arguments. A call is carried out by one or several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nntrainer_cli.errors import InternalError
from nntrainer_cli.ops.tensor import Buffer, Tensor


class Operand(NamedTuple):
    """Stands for the tensor at this position of `Call.operands`."""

    position: int


class Launch:
    """An engine writes it with tensors. A plan holds it with `Operand`s, so that calls of one shape share it."""

    __slots__ = ("arguments", "error", "overlaps", "routine")

    def __init__(self, routine: str, /, **arguments: Tensor | Operand | float | str | None) -> None:
        self.routine = routine
        self.arguments = arguments
        self.error: type[Exception] = InternalError
        self.overlaps: tuple[tuple[str, str, int], ...] = ()

    def stopping_with(self, error: type[Exception]) -> Launch:
        """Name what to raise when the routine stops the step. `InputError` stands for an index out of range."""
        self.error = error
        return self

    def allow_overlap(self, output_name: str, input_name: str, distance_bytes: int) -> Launch:
        """Declare that, on one thread, the output may start `distance_bytes` or more below the input.

        The routine then overwrites only bytes of the input that it will not read again. The names are arguments.
        It counts only on a call's first launch, and for an input that no later launch has.
        """
        self.overlaps += ((output_name, input_name, distance_bytes),)
        return self

    def get_overlap_distances(self) -> dict[tuple[int, int], int]:
        """Return each declared distance, by the positions of the output and the input in `Call.operands`."""
        return {
            (y.position, x.position): distance_bytes
            for output_name, input_name, distance_bytes in self.overlaps
            if isinstance(y := self.arguments[output_name], Operand)
            and isinstance(x := self.arguments.get(input_name), Operand)
        }

    def get_positions(self) -> set[int]:
        """Return the positions in `Call.operands` of the tensors that it reads or writes."""
        return {value.position for value in self.arguments.values() if isinstance(value, Operand)}

    def by_position(self, positions: Mapping[Buffer, int]) -> Launch:
        arguments = {
            name: Operand(positions[value.buffer]) if isinstance(value, Tensor) else value
            for name, value in self.arguments.items()
        }
        launch = Launch(self.routine, **arguments).stopping_with(self.error)
        launch.overlaps = self.overlaps
        return launch

    def arguments_over(self, views: Sequence[Any]) -> dict[str, Any]:
        """With each `Operand` replaced by the engine's view of that tensor."""
        return {
            name: views[value.position] if isinstance(value, Operand) else value
            for name, value in self.arguments.items()
        }


def named(names: str, values: Sequence[Any]) -> dict[str, Any]:
    """A kernel's operands or sizes under the names that its routine gives them. The name `_` omits one.

    `x[rows,width]` also names the sizes of the tensor `x`. The first is the product of all its leading axes.
    """
    arguments: dict[str, Any] = {}
    for entry, value in zip(names.split(), values, strict=True):
        name, _, axis_names = entry.removesuffix("]").partition("[")
        if axis_names:
            leading_count = len(value.shape) - axis_names.count(",")
            sizes = math.prod(value.shape[:leading_count]), *value.shape[leading_count:]
            arguments.update(zip(axis_names.split(","), sizes, strict=True))
        arguments[name] = value
    arguments.pop("_", None)
    return arguments
