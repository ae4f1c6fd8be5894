"""Scaling and random mirroring and shifting of samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from nntrainer_cli.ops.arithmetic import combine, mean_to
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.random import Noise
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class MinMaxScale(Kernel):
    """y = (x - min) / (max - min) over the whole batch; zeros if all values are equal."""

    in_place = ((0, 0),)
    mixes_samples = True

    def run(self, x: Array, y: Array) -> None:
        low, high = x.min(), x.max()
        np.subtract(x, low, out=y)
        if high != low:
            y /= high - low


@dataclass(frozen=True)
class UnitLength(Kernel):
    """y = x / (norm(x) + epsilon) for each row of a matrix; a row of zeros stays. Also gives the norms."""

    epsilon: float
    in_place = ((0, 0),)

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.spec, x.like(x.shape[0])]

    def run(self, x: Array, y: Array, norms: Array) -> None:
        for index, (row, result) in enumerate(zip(x, y, strict=True)):
            norms[index] = norm = math.sqrt(row @ row)
            np.divide(row, norm + self.epsilon or 1, out=result)

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        return [UnitLengthGradient(self.epsilon)(dy, *call.outputs)]


@dataclass(frozen=True)
class UnitLengthGradient(Kernel):
    """dx = dy / (norm + epsilon) - y (dy . y) / norm."""

    epsilon: float

    def run(self, dy: Array, y: Array, norms: Array, dx: Array) -> None:
        for derivative, row, norm, result in zip(dy, y, norms, dx, strict=True):
            divisor = norm + self.epsilon or 1
            np.multiply(row, -divisor * (derivative @ row) / (norm or 1), out=result)
            result += derivative
            result /= divisor


def unit_length(x: Tensor, epsilon: float) -> Tensor:
    """Each sample divided by its Euclidean norm plus epsilon."""
    return UnitLength(epsilon)(x.reshape(x.shape[0], -1)).reshape(*x.shape)


def standardize(x: Tensor) -> Tensor:
    """NNTrainer's formula: N d / norm(d), where d is a sample of N values less its mean."""
    centred = combine("subtract", x, mean_to(x, (x.shape[0], 1, 1, 1)))
    return Affine(x.size // x.shape[0])(unit_length(centred, 0.0))


def _draws(noise: Noise, step: Array, images: int) -> Iterator[Array]:
    """Two uniform numbers for each image: for its height and for its width."""
    for image in range(images):
        yield noise.uniform(step, 2 * images, 2 * image, 2)


@dataclass(frozen=True)
class RandomFlip(Kernel):
    """Mirrors each image along each permitted axis with probability one half."""

    vertical: bool
    horizontal: bool
    noise: Noise

    def run(self, x: Array, step: Array, y: Array) -> None:
        for image, result, (down, across) in zip(x, y, _draws(self.noise, step, len(x)), strict=True):
            rows = -1 if self.vertical and down < 0.5 else 1
            columns = -1 if self.horizontal and across < 0.5 else 1
            result[...] = image[:, ::rows, ::columns]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [self(dy, call.inputs[1])]


def _reflected_runs(size: int, shift: int) -> Iterator[tuple[slice, slice]]:
    """(output, input) ranges of an axis moved by `shift`, where abc continues as ...cba|abc|cba..."""
    position = 0
    while position < size:
        period, offset = divmod(position - shift, size)
        count = min(size - offset, size - position)
        if period % 2:
            end = size - 1 - offset - count
            source = slice(size - 1 - offset, end if end >= 0 else None, -1)
        else:
            source = slice(offset, offset + count)
        yield slice(position, position + count), source
        position += count


@dataclass(frozen=True)
class RandomShift(Kernel):
    """Moves each image by whole pixels, up to `fraction` of its size each way, reflecting at the borders."""

    fraction: float
    noise: Noise
    #: The transpose of the move, which sends each pixel back to where it came from.
    backward: bool = False

    def run(self, x: Array, step: Array, y: Array) -> None:
        y.fill(0)
        for image, result, draws in zip(x, y, _draws(self.noise, step, len(x)), strict=True):
            runs = [
                _reflected_runs(size, round((2 * float(draw) - 1) * self.fraction * size))
                for size, draw in zip(image.shape[1:], draws, strict=True)
            ]
            for rows, columns in product(*runs):
                to, source = (1, 0) if self.backward else (0, 1)
                region = result[:, rows[to], columns[to]]
                region += image[:, rows[source], columns[source]]

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [RandomShift(self.fraction, self.noise, not self.backward)(dy, call.inputs[1])]
