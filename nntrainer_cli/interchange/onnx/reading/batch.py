"""Where the batch lies in a tensor. Layers see one sample, so no node may let the samples meet.

Exporters move it about: a recurrent layer wants it second, and attention joins it with the heads or the steps.
"""

import math
from typing import NamedTuple

import numpy as np

from nntrainer_cli.interchange.ir.node import UnsupportedError, require
from nntrainer_cli.ops.tensor import Array, Shape

MIXES = "it mixes the samples of a batch"
DIFFERS = "it treats the samples of a batch differently"


class BatchAxis(NamedTuple):
    """Along `axis` lie `runs` runs, in each of which the samples follow each other with their share of that axis."""

    axis: int = 0
    runs: int = 1

    def shifted(self, by: int) -> BatchAxis:
        return BatchAxis(self.axis + by, self.runs)

    def before(self, shape: Shape) -> int:
        """How many times the batch recurs in the order of the elements."""
        return math.prod(shape[: self.axis]) * self.runs

    def scaled(self, shape: Shape, factor: int) -> Shape:
        """The shape of a batch, from that of a sample."""
        return tuple(size * factor if axis == self.axis else size for axis, size in enumerate(shape))

    def of_sample(self, shape: Shape, batch: int) -> Shape:
        return tuple(size // batch if axis == self.axis else size for axis, size in enumerate(shape))


def find_batch_axis(shape: Shape, before: int, batch: int) -> BatchAxis:
    """In a tensor of this whole shape, in which the batch recurs `before` times."""
    for axis, size in enumerate(shape):
        runs, rest = divmod(before, math.prod(shape[:axis]))
        if runs and not rest and size % (runs * batch) == 0:
            return BatchAxis(axis, runs)
    raise UnsupportedError(MIXES)


def sample_of(constant: Array, batch_axis: BatchAxis, batch: int) -> Array:
    """Of a constant that has a part for each sample, such as a class token. They must all be the same."""
    require(constant.size and constant.shape[batch_axis.axis] % (batch_axis.runs * batch) == 0, DIFFERS)
    parts = constant.reshape(batch_axis.before(constant.shape), batch, -1)
    require(np.array_equal(parts, np.broadcast_to(parts[:, :1], parts.shape), equal_nan=True), DIFFERS)
    return parts[:, 0].reshape(batch_axis.of_sample(constant.shape, batch))


def picks_of_sample(
    positions: Array, shape: Shape, batch_axis: BatchAxis, batch: int
) -> tuple[Array, BatchAxis]:
    """`positions` count through a batch of tensors of `shape`. The same within a sample, and the batch's new place."""
    behind = math.prod(shape) // batch_axis.before(shape)
    rounds, within = np.divmod(positions, behind)
    run, sample = np.divmod(rounds, batch)
    length = int(np.argmax(sample.reshape(-1) != 0))
    require(length and positions.size % (length * batch) == 0, MIXES)
    require((sample.reshape(-1, batch, length) == np.arange(batch)[:, None]).all(), MIXES)
    new = find_batch_axis(positions.shape, positions.size // (length * batch), batch)
    return sample_of(run * behind + within, new, batch), new
