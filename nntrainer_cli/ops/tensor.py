"""Symbolic tensors: a shape over a buffer that has no address until the arena is allocated."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nntrainer_cli.errors import InternalError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
Shape = tuple[int, ...]
#: The type of token ids, class ids and other indices.
INDEX = np.dtype(np.int32)

Kind = Literal[
    "weight", "optimizer", "state", "input", "label", "activation", "derivative", "gradient", "scratch"
]
#: Kinds that outlive a step. They live in the pool that all schedules share, and only they may be mutated.
PERSISTENT_KINDS: frozenset[Kind] = frozenset({"weight", "optimizer", "state"})


class Spec(NamedTuple):
    """What a kernel asks for as an output or as scratch."""

    shape: Shape
    dtype: DTypeLike

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def split_shape(shape: Shape, axis: int) -> tuple[int, int, int]:
    """Return the product of the sizes before `axis`, its own size, and the product of those after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of elements: the unit of planning. Compared by identity."""

    name: str
    kind: Kind
    size: int
    dtype: np.dtype[Any]
    layer: str = ""
    #: Whether it is one stay in the arena of a persistent tensor that otherwise lives on storage.
    swapped: bool = False

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def persistent(self) -> bool:
        return self.kind in PERSISTENT_KINDS and not self.swapped


@dataclass(slots=True, unsafe_hash=True)  # never changed; `frozen` would make each one twice as slow to build
class Tensor:
    """A row-major view of one whole buffer. Reshaping is free and adds no call to a schedule."""

    buffer: Buffer
    shape: Shape

    @staticmethod
    def new(name: str, kind: Kind, spec: Spec, layer: str = "") -> Tensor:
        shape = tuple(spec.shape)
        return Tensor(Buffer(name, kind, math.prod(shape), np.dtype(spec.dtype), layer), shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return self.buffer.size

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def like(self, *shape: int) -> Spec:
        """A request for another shape of this tensor's type."""
        return Spec(shape, self.dtype)

    def reshape(self, *shape: int) -> Tensor:
        """The same elements under another shape, of which one size may be -1."""
        if -1 in shape:
            rest = self.size // -math.prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        if math.prod(shape) != self.size:
            raise InternalError(f"cannot view {self.buffer.name} {self.shape} as {shape}")
        return Tensor(self.buffer, shape)
