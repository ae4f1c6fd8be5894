"""Upsampling images by whole factors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.shape import resized
from nntrainer_cli.ops.tensor import Array, Spec, Tensor, split_shape
from nntrainer_cli.ops.window import Pair


@dataclass(frozen=True)
class Resampling(Kernel):
    """Each pixel along `axis` of a small tensor stands for `factor` of a large one: its phases."""

    axis: int
    factor: int
    linear: bool

    def get_sizes(self, x: Tensor, y: Tensor) -> dict[str, int]:
        """The sizes and settings of a call from `x` to `y`, under the names that launches give them."""
        outer, count, inner = split_shape((x if x.size < y.size else y).shape, self.axis)
        return {"outer": outer, "count": count, "inner": inner, "factor": self.factor, "linear": self.linear}

    def _views(self, large: Array, *small: Array) -> list[Array]:
        outer, pixels, inner = split_shape(small[0].shape, self.axis)
        return [large.reshape(outer, pixels, -1, inner), *(x.reshape(outer, pixels, inner) for x in small)]

    def _blends(self) -> Iterator[tuple[int, float, slice, slice]]:
        """Each phase, the nearer neighbour's share in it, the pixels that have one, and those neighbours."""
        early, late = slice(None, -1), slice(1, None)
        for phase in range(self.factor if self.linear else 0):
            offset = (phase + 0.5) / self.factor - 0.5
            yield (phase, offset, early, late) if offset >= 0 else (phase, -offset, late, early)


class Upsample(Resampling):
    """Repeats each pixel or, if `linear`, takes output o from x at (o + 0.5) / factor - 0.5, clamped."""

    along_axis = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [resized(x, self.axis, x.shape[self.axis] * self.factor)]

    def scratch(self, x: Tensor) -> list[Spec]:
        return [x.spec] if self.linear else []

    def run(self, x: Array, y: Array, *scratch: Array) -> None:
        y, x, *changes = self._views(y, x, *scratch)
        y[...] = x[:, :, None]
        for phase, share, pixels, neighbours in self._blends():
            change, result = changes[0][:, pixels], y[:, pixels, phase]
            np.subtract(x[:, neighbours], x[:, pixels], out=change)
            change *= share
            result += change

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [UpsampleGradient(self.axis, self.factor, self.linear)(dy)]


class UpsampleGradient(Resampling):
    def outputs(self, dy: Tensor) -> list[Spec]:
        return [resized(dy, self.axis, dy.shape[self.axis] // self.factor)]

    def scratch(self, dy: Tensor) -> list[Spec]:
        return self.outputs(dy) if self.linear else []

    def run(self, dy: Array, dx: Array, *scratch: Array) -> None:
        dy, dx, *changes = self._views(dy, dx, *scratch)
        np.sum(dy, axis=2, out=dx)
        for phase, share, pixels, neighbours in self._blends():
            moved = np.multiply(dy[:, pixels, phase], share, out=changes[0][:, pixels])
            np.subtract(dx[:, pixels], moved, out=dx[:, pixels])
            np.add(dx[:, neighbours], moved, out=dx[:, neighbours])


def upsample(x: Tensor, factors: Pair, *, bilinear: bool) -> Tensor:
    """The width goes first, while there are fewest of its short runs."""
    for axis, factor in ((3, factors[1]), (2, factors[0])):
        if factor > 1:
            x = Upsample(axis, factor, bilinear)(x)
    return x
