"""Random changes to training images, keyed by seed, epoch and sample so that any batching repeats them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.graph.pixel_grid import Grid
from nntrainer_cli.ops.random import hash_bits, make_key
from nntrainer_cli.ops.tensor import Array


def draw(key: int, purpose: str, indices: Array, choices: int) -> list[int]:
    """A number in range(choices) for each sample."""
    numbers: list[int] = (hash_bits(make_key(key, purpose), indices) % np.uint32(choices)).tolist()
    return numbers


@dataclass(frozen=True)
class Augmentation:
    flip: bool
    shift: int
    #: For each input and then each label, where its pixels lie; None for one that stays as it is.
    grids: tuple[Grid | None, ...]

    def apply(self, key: int, indices: Array, arrays: Sequence[Array]) -> None:
        """Change the inputs and labels [n, C, H, W] in place, all in the same way."""
        for array, grid in zip(arrays, self.grids, strict=False):
            if grid:
                self._move(key, indices, array.reshape(len(array), *grid[:3], -1))

    def _move(self, key: int, indices: Array, images: Array) -> None:
        if self.flip:
            for image, mirrored in zip(images, draw(key, "flip", indices, 2), strict=True):
                if mirrored:
                    image[...] = image[:, :, ::-1]
        if self.shift:
            choices = 2 * self.shift + 1
            moves = zip(
                draw(key, "down", indices, choices), draw(key, "right", indices, choices), strict=True
            )
            height, width = images.shape[2:4]
            rows, columns = (
                np.arange(-self.shift, size + self.shift).clip(0, size - 1) for size in (height, width)
            )
            for image, (top, left) in zip(images, moves, strict=True):
                image[...] = image.take(rows[top : top + height], 1).take(columns[left : left + width], 2)
