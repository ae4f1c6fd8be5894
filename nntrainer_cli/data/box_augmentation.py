"""Random changes to training images that their boxes follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.data.augment import Augmentation, draw
from nntrainer_cli.data.sources.annotations.annotation import DIFFICULT, OBJECT
from nntrainer_cli.ops.tensor import Array

#: An object of which less stays in the image is neither a target nor background.
_MIN_VISIBLE_FRACTION = 0.4
_RESOLUTION = 4096


def _draw_symmetric(key: int, purpose: str, indices: Array) -> Array:
    """Return a number from -1 to 1 for each sample."""
    return np.array(draw(key, purpose, indices, 2 * _RESOLUTION + 1)) / _RESOLUTION - 1


def _resample_axis(plane: Array, axis: int, scale: float, offset: float) -> Array:
    """Move the content at the fraction x of `axis` to scale * x + offset, interpolating linearly. The rest is 0."""
    size = plane.shape[axis]
    positions = ((np.arange(size) + 0.5) / size - offset) / scale * size
    is_inside = (positions >= 0) & (positions <= size)
    positions = (positions - 0.5).clip(0, size - 1).round(4)
    lower, shape = positions.astype(np.intp), (-1, 1) if axis == 0 else (-1,)
    fractions = (positions - lower).astype(np.float32)
    result: Array = plane.take(lower, axis)
    result *= ((1 - fractions) * is_inside).reshape(shape)
    if fractions.any():
        result += plane.take(lower + 1, axis, mode="clip") * (fractions * is_inside).reshape(shape)
    return result


def _move_boxes(rows: Array, scales: Array, offsets: Array) -> None:
    """Map the corners of the label's `rows` [n, 6] by x -> scale * x + offset, with a value for x and one for y."""
    corners = np.sort(rows[:, 1:5].reshape(-1, 2, 2) * scales + offsets, axis=1)
    clipped = corners.clip(0, 1)
    areas, visible_areas = ((each[:, 1] - each[:, 0]).prod(axis=1) for each in (corners, clipped))
    rows[:, 1:5] = clipped.reshape(-1, 4)
    rows[(rows[:, 5] == OBJECT) & (visible_areas < _MIN_VISIBLE_FRACTION * areas), 5] = DIFFICULT
    rows[(visible_areas == 0) | (rows[:, 5] == 0)] = 0


@dataclass(frozen=True)
class BoxAugmentation(Augmentation):
    """For one image and its label of boxes. What moves into view has the image's mean colour.

    Repeating the edge would stretch an object that touches it beyond its box.
    """

    flip_vertical: bool = False
    #: The largest factor by which an image is enlarged or reduced.
    zoom: float = 1
    #: The largest relative change of the pixels' values.
    brightness: float = 0
    #: For each channel, the input's value for a pixel of 0.
    black_levels: tuple[float, ...] = (0,)

    def _draw_transforms(self, key: int, indices: Array, size: Array) -> tuple[Array, Array]:
        """Return the scales and the offsets [samples, 2] for x and y. A negative scale mirrors."""
        flips = np.transpose([draw(key, each, indices, 2) for each in ("flip", "flip_vertical")])
        zooms = self.zoom ** _draw_symmetric(key, "zoom", indices)[:, None]
        scales = zooms * (1 - 2 * flips * [self.flip, self.flip_vertical])
        shifts = np.transpose([draw(key, each, indices, 2 * self.shift + 1) for each in ("right", "down")])
        # The centre of a zoom is random, so that an enlarged image shows its edges too.
        anchors = np.transpose([_draw_symmetric(key, each, indices) for each in ("anchor_x", "anchor_y")])
        return scales, (1 - scales + anchors * (zooms - 1)) / 2 + (shifts - self.shift) / size

    def apply(self, key: int, indices: Array, arrays: Sequence[Array]) -> None:
        images, *labels = arrays
        scales, offsets = self._draw_transforms(key, indices, np.array(images.shape[:1:-1]))
        gains = 1 + self.brightness * _draw_symmetric(key, "brightness", indices)
        for sample, (scale, offset, gain) in enumerate(zip(scales, offsets, gains.tolist(), strict=True)):
            for plane, black in zip(
                images[sample], np.resize(self.black_levels, len(images[0])), strict=True
            ):
                mean = float(plane.mean())
                moved = _resample_axis(plane - mean, 0, scale[1], offset[1])
                np.multiply(_resample_axis(moved, 1, scale[0], offset[0]), gain, out=plane)
                plane += float(black + gain * (mean - black))
            for label in labels:
                _move_boxes(label[sample, 0], scale, offset)
