"""Standardizing an input, and checking the results that the model uses as indices."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.data.features.transforms import Standardize
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.embedding import ToIndices, index_error
from nntrainer_cli.ops.tensor import INDEX, Array

#: Flat positions in a sample, each group with the op that uses its values as indices.
type IndexParts = Sequence[tuple[Array, ToIndices]]


def find_index_error(
    samples: Array, use: ToIndices | None, parts: IndexParts = (), first: int | None = 0
) -> str | None:
    """Describe an invalid index in the first of `samples` [n, size] that has one.

    With `use`, all values are indices; otherwise those of `parts`. `first` is the first sample's index, if known.
    """
    if use is None:
        errors = (find_index_error(samples[:, positions], own, (), first) for positions, own in parts)
        return next(filter(None, errors), None)
    if not (samples.size and (error := index_error(samples, use.limit, use.location))):
        return None
    if first is None:
        return str(error)
    row = bisect_left(
        range(len(samples)), True, key=lambda row: bool(index_error(samples[: row + 1], use.limit, ""))
    )
    subject = f"sample {first + row} (counting from 0)"
    return str(index_error(samples[row], use.limit, use.location, subject=subject))


@dataclass(frozen=True)
class Scaling:
    """Applies `transform`. With `index_use`, its results are indices; with `index_parts`, some of them are."""

    transform: Standardize
    index_use: ToIndices | None = None
    index_parts: IndexParts = ()

    @property
    def gives_indices(self) -> bool:
        return bool(self.index_use or self.index_parts)

    def with_statistics(self, mean: Array, std: Array) -> Scaling:
        return replace(
            self, transform=replace(self.transform, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
        )

    def _compute_flat(self, values: Array) -> Array:
        scaled = np.empty(values.shape, np.float32)
        self.transform.apply(values, scaled)
        return scaled.reshape(len(values), -1)

    def find_index_error(self, values: Array, first: int | None) -> str | None:
        """`values` [n, C, H, W] may be overwritten."""
        return find_index_error(self._compute_flat(values), self.index_use, self.index_parts, first)

    def apply(self, values: Array, out: Array) -> None:
        """`values` [n, C, H, W] may be `out` itself, and may be overwritten."""
        if self.index_use is None or out.dtype != INDEX:
            self.transform.apply(values, out)
            return
        indices = self._compute_flat(values)
        if message := find_index_error(indices, self.index_use, first=None):
            raise InputError(message)
        out[...] = indices.reshape(out.shape)
