"""The numeric preprocessing of a model, as a closed set of frozen transforms.

Each maps a batch of samples to a batch of samples. Those that only tables need are in `column_transforms`.

A feature applies its list of them in NumPy. Each exporter translates the same list with one rule for each
transform, so a new transform needs a rule in every exporter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.features.column_transforms import EncodeColumns


@dataclass(frozen=True)
class Reshape:
    """Give each flat sample the shape `dims`. With `channels_last`, its values are in height, width, channel order."""

    dims: Dims
    channels_last: bool = False

    def apply(self, values: Array) -> Array:
        """Return a view [n, C, H, W]."""
        channel, height, width = self.dims
        if self.channels_last:
            return values.reshape(-1, height, width, channel).transpose(0, 3, 1, 2)
        return values.reshape(-1, channel, height, width)


@dataclass(frozen=True)
class Standardize:
    """(x * scale - mean) / std for samples of shape `dims`. An empty `mean` or `std` is skipped.

    `mean` and `std` hold one value, one for each channel, or values that repeat along the flattened sample.
    """

    dims: Dims
    scale: float = 1.0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    #: Whether float64 values are rounded to float32 first, as they are for an exported model.
    in_float32: bool = False

    def is_per_channel(self, values: Sequence[float]) -> bool:
        return len(values) in (1, self.dims.channel)

    def _broadcast(self, values: Sequence[float]) -> Array | None:
        if not values:
            return None
        return np.reshape(values, (-1, 1, 1)) if self.is_per_channel(values) else np.resize(values, self.dims)

    @cached_property
    def operands(self) -> tuple[Array | None, Array | None]:
        """`mean` and `std` as arrays that broadcast against a sample, or None if empty."""
        return self._broadcast(self.mean), self._broadcast(self.std)

    def apply(self, values: Array, out: Array) -> None:
        """Write the result to `out`. `values` [n, C, H, W] may be `out` itself, and may be overwritten."""
        mean, std = self.operands
        # The mean is subtracted before rounding to float32, so that a large offset does not cancel small changes.
        work = values if values.dtype == np.float64 and mean is not None and not self.in_float32 else out
        if work is not values:
            np.copyto(work, values, casting="unsafe")
        if self.scale != 1:
            work *= self.scale
        if mean is not None:
            work -= mean.astype(work.dtype, copy=False)
        if std is not None:
            work /= std.astype(work.dtype, copy=False)
        if work is not out:
            np.copyto(out, work, casting="unsafe")


@dataclass(frozen=True)
class Destandardize:
    """x * std + mean, which returns a prediction to its label's units. Their values repeat along a flattened sample."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, values: Array) -> Array:
        """Compute in float64, and return float32 of the same shape."""
        result: Array = (
            values.reshape(-1, max(len(self.mean), len(self.std))) * np.array(self.std) + self.mean
        )
        return result.astype(np.float32).reshape(values.shape)


type Transform = EncodeColumns | Reshape | Standardize | Destandardize


@dataclass(frozen=True)
class ModelTransforms:
    """The transforms of a model. The list of an input or a label is [EncodeColumns, Reshape,] Standardize."""

    #: For each input, from the caller's values to what the first layer reads.
    inputs: tuple[tuple[Transform, ...], ...]
    #: For each label, from the caller's values to what the loss reads.
    labels: tuple[tuple[Transform, ...], ...]
    #: From the first label's output to a prediction: empty, or Destandardize.
    output: tuple[Transform, ...]


def find_transform[T](transforms: Iterable[object], transform_type: type[T]) -> T | None:
    """Return the first transform of type `transform_type`, or None."""
    return next((each for each in transforms if isinstance(each, transform_type)), None)
