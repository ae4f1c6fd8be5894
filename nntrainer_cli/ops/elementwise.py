"""Kernels that the passes themselves need: sums of equal shapes, copies, scaling and axis order."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor


@dataclass(frozen=True)
class Add(Kernel):
    """y = a + b, all of one shape."""

    in_place = ((0, 0), (0, 1))
    element_wise = True

    def run(self, a: Array, b: Array, y: Array) -> None:
        np.add(a, b, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return dy, dy


@dataclass(frozen=True)
class Affine(Kernel):
    """y = scale * x + shift. With the defaults it is a copy."""

    scale: float = 1.0
    shift: float = 0.0
    in_place = ((0, 0),)
    element_wise = True

    def run(self, x: Array, y: Array) -> None:
        np.multiply(x, self.scale, out=y)
        if self.shift:
            y += self.shift

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [dy if self.scale == 1 else Affine(self.scale)(dy)]


@dataclass(frozen=True)
class Permute(Kernel):
    """Axis i of the output is axis `axes[i]` of the input."""

    axes: tuple[int, ...]

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(*(x.shape[axis] for axis in self.axes))]

    def count_batch_axes(self, x: Tensor) -> dict[int, int]:
        return {0: next((axis for axis, source in enumerate(self.axes) if source != axis), len(self.axes))}

    def run(self, x: Array, y: Array) -> None:
        np.copyto(y, x.transpose(self.axes))

    def inverse(self) -> Permute:
        return Permute(tuple(self.axes.index(axis) for axis in range(len(self.axes))))

    def is_reshape(self, shape: Shape) -> bool:
        """Whether it moves only axes of size 1 in `shape`, and so no element."""
        long_axes = [axis for axis in self.axes if shape[axis] > 1]
        return long_axes == sorted(long_axes)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [self.inverse()(dy)]


def add(*terms: Tensor) -> Tensor:
    """The sum of tensors of one shape, from left to right."""
    return reduce(Add(), terms)
