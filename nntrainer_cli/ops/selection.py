"""Comparing, choosing and clipping. None of them rounds a value."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nntrainer_cli.ops.arithmetic import sum_to
from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

Relation = Literal["equal", "greater", "greater_equal", "less", "less_equal"]


@dataclass(frozen=True)
class Compare(Kernel):
    """y = 1 where a (relation) b holds, else 0. Either operand is repeated along its axes of size 1."""

    relation: Relation
    differentiable = False
    row_wise = True

    def outputs(self, a: Tensor, b: Tensor) -> list[Spec]:
        return [a.like(*map(max, a.shape, b.shape, strict=True))]

    def run(self, a: Array, b: Array, y: Array) -> None:
        getattr(np, self.relation)(a, b, out=y)


@dataclass(frozen=True)
class Where(Kernel):
    """y = a where the condition is not 0, else b. One of the two may be None, for zeros.

    Every operand is repeated along its axes of size 1.
    """

    row_wise = True

    def outputs(self, condition: Tensor, a: Tensor | None, b: Tensor | None) -> list[Spec]:
        choices = [each for each in (a, b) if each]
        return [choices[0].like(*map(max, condition.shape, *(each.shape for each in choices), strict=True))]

    def scratch(self, condition: Tensor, a: Tensor | None, b: Tensor | None) -> list[Spec]:
        return [Spec(condition.shape, np.bool_)]

    def run(self, condition: Array, a: Array | None, b: Array | None, y: Array, holds: Array) -> None:
        np.copyto(y, 0 if b is None else b)
        np.copyto(y, 0 if a is None else a, where=np.not_equal(condition, 0, out=holds))

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        condition, a, b = call.inputs
        da, db = self(condition, dy, None), self(condition, None, dy)
        return None, a and sum_to(da, a.shape), b and sum_to(db, b.shape)


@dataclass(frozen=True)
class Clip(Kernel):
    """Gives y = min(max(x, low), high), and a byte for each element: 1 if it lies within, both ends included.

    The gradient reads those bytes, since a value that was kept as float16 may have crossed a bound.
    """

    low: float
    high: float
    in_place = ((0, 0),)
    row_wise = True

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.spec, Spec(x.shape, np.uint8)]

    def run(self, x: Array, y: Array, within: Array) -> None:
        for xs, ys, flags in blocks(x, y, within):
            flags[...] = (self.low <= xs) & (xs <= self.high)
            np.clip(xs, self.low, self.high, out=ys)

    def gradient(self, call: Call, dy: Tensor, _: None) -> Gradients:
        return [Where()(call.outputs[1], dy, None)]
