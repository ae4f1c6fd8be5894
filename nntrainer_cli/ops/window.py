"""The geometry of a window that slides over an image, shared by convolution and pooling."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

Pair = tuple[int, int]
Padding = tuple[int, int, int, int]  # top, bottom, left, right
Region = tuple[EllipsisType, slice, slice]


class Tap(NamedTuple):
    """One cell of the window, with the outputs for which it lies on the image and the pixels under it."""

    row: int
    column: int
    outputs: Region
    pixels: Region


@dataclass(frozen=True)
class Window:
    size: Pair
    stride: Pair = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    def _margin(self, axis: int) -> int:
        """By how much the padding of an axis exceeds the window's span."""
        span = (self.size[axis] - 1) * self.dilation[axis] + 1
        return self.padding[2 * axis] + self.padding[2 * axis + 1] - span

    def output_size(self, height: int, width: int) -> Pair:
        """The number of positions of the window. Under 1 where it does not fit the padded image."""
        return (
            (height + self._margin(0)) // self.stride[0] + 1,
            (width + self._margin(1)) // self.stride[1] + 1,
        )

    def image_size(self, rows: int, columns: int) -> Pair:
        """The smallest image on which the window has these many positions."""
        return (
            (rows - 1) * self.stride[0] - self._margin(0),
            (columns - 1) * self.stride[1] - self._margin(1),
        )

    def taps(self, height: int, width: int) -> Iterator[Tap]:
        """The cells that ever touch the image, in row-major order."""
        rows, columns = self.output_size(height, width)
        for row, output_rows, pixel_rows in self._along(0, height, rows):
            for column, output_columns, pixel_columns in self._along(1, width, columns):
                yield Tap(row, column, (..., output_rows, output_columns), (..., pixel_rows, pixel_columns))

    def _along(self, axis: int, pixels: int, positions: int) -> Iterator[tuple[int, slice, slice]]:
        stride, dilation, before = self.stride[axis], self.dilation[axis], self.padding[2 * axis]
        first_cell = max(0, (before - (positions - 1) * stride) // dilation)
        for cell in range(first_cell, min(self.size[axis], (before + pixels - 1) // dilation + 1)):
            offset = cell * dilation - before
            first = max(0, -(offset // stride))
            last = min(positions - 1, (pixels - 1 - offset) // stride)
            if first <= last:
                under = slice(first * stride + offset, last * stride + offset + 1, stride)
                yield cell, slice(first, last + 1), under
