"""Values that are read in pieces, from a file or made up, so that no large tensor is copied whole."""

from collections.abc import Callable, Iterable

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: Gives `count` elements of a tensor from element `start` on, in declared order.
WeightSource = Callable[[int, int], Array]

#: Loading, initialising and saving go in pieces of about this many elements, so they copy no large tensor.
CHUNK = 1 << 15


def array_source(array: Array) -> WeightSource:
    flat = array.reshape(-1)
    return lambda start, count: flat[start : start + count]


def source_chunks(source: WeightSource, size: int) -> Iterable[Array]:
    """All of a source, in flat pieces. An encoded one stays recognisable, so that its bytes can be kept."""
    if isinstance(source, Iterable):
        return source
    return (source(start, min(CHUNK, size - start)) for start in range(0, size, CHUNK))


def zeros(start: int, count: int) -> Array:
    return np.zeros(count, np.float32)
