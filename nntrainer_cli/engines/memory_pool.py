"""A block of an engine's memory. This one is an anonymous mapping in the process itself."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import BudgetError
from nntrainer_cli.ops.tensor import Array, Spec

#: An offset and a size, in bytes.
Span = tuple[int, int]


@dataclass(eq=False, slots=True)
class HostView:
    """An array through which the rest of the program sees one tensor of a pool.

    Call `send` after writing it and `fetch` before reading it. Both are None where the array is the tensor.
    """

    array: Array
    send: Callable[[], object] | None = None
    fetch: Callable[[], object] | None = None

    def fetched(self) -> Array:
        if self.fetch:
            self.fetch()
        return self.array

    def sent(self) -> None:
        if self.send:
            self.send()


def host_bytes(size_bytes: int) -> Array:
    """Zeros in a mapping of their own, which the system gets back when the last view is gone."""
    try:
        mapping = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise BudgetError(f"the system refuses {format_size(size_bytes)} of memory: {error}") from None
    # Huge pages only ever cover whole aligned spans inside the mapping, so they add nothing to its size.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, size_bytes)


class MemoryPool:
    """Zero at first."""

    def __init__(self, size_bytes: int) -> None:
        self._bytes = host_bytes(size_bytes)

    def view(self, spec: Spec, offset_bytes: int) -> Any:
        """A tensor in the form that `Engine.bind` takes. Only the engine may look into it."""
        return np.ndarray(spec.shape, spec.dtype, self._bytes, offset_bytes)

    def host_view(self, spec: Spec, offset_bytes: int) -> HostView:
        return HostView(self.view(spec, offset_bytes))

    def filler(self, offset_bytes: int, size_bytes: int, byte: int) -> Callable[[], object]:
        """What sets these bytes to one value."""
        return partial(self._bytes[offset_bytes : offset_bytes + size_bytes].fill, byte)
