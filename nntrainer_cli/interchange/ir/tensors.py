"""The tensors of another program's file, which are read in pieces where they can be."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from nntrainer_cli.formats.sources import WeightSource, array_source, source_chunks
from nntrainer_cli.ops.encoding import Encoded, Encoding
from nntrainer_cli.ops.tensor import Array, Shape

#: PyTorch's name for a layer's weight, where it is not ours.
TORCH_ROLES = {
    "filter": "weight",
    "gamma": "weight",
    "beta": "bias",
    "Embedding": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


@dataclass(frozen=True)
class ExternalTensor:
    """A tensor of another program's file."""

    shape: Shape
    source: WeightSource

    @staticmethod
    def of(array: Array) -> ExternalTensor:
        return ExternalTensor(array.shape, array_source(np.ascontiguousarray(array, np.float32)))

    @staticmethod
    def concatenate(parts: Sequence[ExternalTensor]) -> ExternalTensor:
        """Along the first axis. Parts of one encoding, which must be whole blocks, keep their bytes."""
        if len(parts) == 1:
            return parts[0]
        shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
        sources = (part.source for part in parts if part.storage == parts[0].storage)
        encoded = [each for each in sources if isinstance(each, Encoded) and not each.encoding.scale_count]
        if len(encoded) < len(parts):
            sizes = [math.prod(part.shape) for part in parts]
            return ExternalTensor(shape, _chain_sources([part.source for part in parts], sizes))
        codes = _chain_sources(
            [each.codes for each in encoded], [each.encoding.code_bytes for each in encoded]
        )
        origin = encoded[0].origin and f"{encoded[0].origin}, or a tensor that follows it,"
        return ExternalTensor(
            shape, Encoded(Encoding(parts[0].storage, shape), encoded[0].scales, codes, origin)
        )

    @property
    def storage(self) -> str:
        return self.source.encoding.storage if isinstance(self.source, Encoded) else "FP32"

    def chunks(self) -> Iterable[Array]:
        return source_chunks(self.source, math.prod(self.shape))

    def whole(self) -> Array:
        values, start = np.empty(math.prod(self.shape), np.float32), 0
        for chunk in self.chunks():
            values[start : start + chunk.size] = chunk
            start += chunk.size
        return values.reshape(self.shape)

    def mapped(self, function: Callable[[Array], Array]) -> ExternalTensor:
        """Computed now, and whole."""
        return ExternalTensor.of(function(self.whole()))

    def reshape(self, *shape: int) -> ExternalTensor:
        """The last axis must keep its size."""
        if isinstance(self.source, Encoded):
            return ExternalTensor(shape, replace(self.source, encoding=Encoding(self.storage, shape)))
        return ExternalTensor(shape, self.source)

    def rows(self, order: Sequence[int]) -> ExternalTensor:
        """Some rows, in some order. Encoded ones, which must be whole blocks, keep their bytes."""
        shape, source = (len(order), *self.shape[1:]), self.source
        if not isinstance(source, Encoded):
            return ExternalTensor(shape, _by_rows(source, math.prod(shape[1:]), order))
        codes = _by_rows(source.codes, source.encoding.code_bytes // self.shape[0], order)
        encoding = Encoding(self.storage, shape)
        return ExternalTensor(shape, replace(source, encoding=encoding, codes=codes, read_codes=None))


def _chain_sources(parts: Sequence[WeightSource], sizes: Sequence[int]) -> WeightSource:
    starts = list(accumulate(sizes, initial=0))

    def read(start: int, count: int) -> Array:
        chunks, end = [], start + count
        while start < end:
            index = bisect_right(starts, start) - 1
            chunks.append(parts[index](start - starts[index], min(end, starts[index + 1]) - start))
            start += len(chunks[-1])
        return np.concatenate(chunks)

    return read


def _by_rows(read: WeightSource, size: int, order: Sequence[int]) -> WeightSource:
    if isinstance(order, range):
        return lambda start, count: read(order.start * size + start, count)

    def gathered(start: int, count: int) -> Array:
        rows = order[start // size : -(-(start + count) // size)]
        return np.concatenate([read(row * size, size) for row in rows])[start % size :][:count]

    return gathered
