"""Arithmetic with broadcasting, sums over axes, and batched matmuls."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.elementwise import Affine, add
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Trace
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor

Operation = Literal["add", "subtract", "multiply", "divide"]


@dataclass(frozen=True)
class Broadcast(Kernel):
    """Repeats x along its axes of size 1, up to `shape`."""

    shape: Shape

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(*self.shape)]

    def run(self, x: Array, y: Array) -> None:
        np.copyto(y, x)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [SumTo(call.inputs[0].shape)(dy)]


@dataclass(frozen=True)
class SumTo(Kernel):
    """Sums x over the axes on which `shape` is 1."""

    shape: Shape

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(*self.shape)]

    def count_batch_axes(self, x: Tensor) -> dict[int, int]:
        summed_axes = (axis for axis, size in enumerate(x.shape) if size != self.shape[axis])
        return {0: next(summed_axes, len(x.shape))}

    def run(self, x: Array, y: Array) -> None:
        np.sum(x, axis=tuple(axis for axis, size in enumerate(self.shape) if size == 1), keepdims=True, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        shape = call.inputs[0].shape
        return [dy if Trace.current().choose(dy.shape == shape) else Broadcast(shape)(dy)]


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    return x if Trace.current().choose(x.shape == shape) else SumTo(shape)(x)


def mean_to(x: Tensor, shape: Shape) -> Tensor:
    total = sum_to(x, shape)
    return Affine(total.size / x.size)(total)


@dataclass(frozen=True)
class Binary(Kernel):
    """y = a (operation) b. Either operand is repeated along its axes of size 1."""

    operation: Operation
    # Only tensors of one size are ever overlaid, so an operand that is repeated is never overwritten.
    in_place = ((0, 0), (0, 1))
    element_wise = True

    @property
    def needs_exact_inputs(self) -> bool:
        return self.operation == "divide"

    def outputs(self, a: Tensor, b: Tensor) -> list[Spec]:
        return [a.like(*map(max, a.shape, b.shape, strict=True))]

    def run(self, a: Array, b: Array, y: Array) -> None:
        getattr(np, self.operation)(a, b, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        a, b = call.inputs
        if self.operation == "multiply":
            return sum_to(self(dy, b), a.shape), sum_to(self(dy, a), b.shape)
        if self.operation == "divide":
            share = self(dy, b)
            return sum_to(share, a.shape), Affine(-1)(
                sum_to(combine("multiply", share, call.outputs[0]), b.shape)
            )
        db = sum_to(dy, b.shape)
        return sum_to(dy, a.shape), db if self.operation == "add" else Affine(-1)(db)


def combine(operation: Operation, a: Tensor, b: Tensor) -> Tensor:
    """a (operation) b, with broadcasting."""
    plain = operation == "add" and Trace.current().choose(a.shape == b.shape)
    return add(a, b) if plain else Binary(operation)(a, b)


#: Name -> (f, its slope), on blocks.
_FUNCTIONS: dict[str, tuple[np.ufunc, Callable[[Array], Array]]] = {
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 / np.square(np.cos(x))),
    "exp": (np.exp, np.exp),
}


@dataclass(frozen=True)
class Unary(Kernel):
    """y = f(x), for f one of sqrt, sin, cos, tan and exp."""

    function: str
    in_place = ((0, 0),)
    element_wise = True

    def run(self, x: Array, y: Array) -> None:
        _FUNCTIONS[self.function][0](x, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [UnaryGradient(self.function)(dy, call.inputs[0])]


@dataclass(frozen=True)
class UnaryGradient(Kernel):
    function: str
    in_place = ((0, 0), (0, 1))
    needs_exact_inputs = True

    def run(self, dy: Array, x: Array, dx: Array) -> None:
        for dys, xs, dxs in blocks(dy, x, dx):
            np.multiply(dys, _FUNCTIONS[self.function][1](xs), out=dxs)


@dataclass(frozen=True)
class Power(Kernel):
    """y = x ^ exponent."""

    exponent: float
    in_place = ((0, 0),)
    element_wise = True
    needs_exact_inputs = True

    def run(self, x: Array, y: Array) -> None:
        np.power(x, self.exponent, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        scaled = Affine(self.exponent)(dy)
        if self.exponent == 0:  # x ^ -1 would turn the zero slope into NaN at x = 0
            return [scaled]
        return [combine("multiply", scaled, Power(self.exponent - 1)(call.inputs[0]))]


@dataclass(frozen=True)
class RoundToHalf(Kernel):
    """The nearest float16 value, held in x's own type. The gradient passes unchanged."""

    in_place = ((0, 0),)
    converts = row_wise = True

    def run(self, x: Array, y: Array) -> None:
        for xs, ys in blocks(x, y):
            ys[...] = xs.astype(np.float16)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return [dy]


@dataclass(frozen=True)
class BatchedMatMul(Kernel):
    """y[n, c] = a[n, c] @ b[n, c], either transposed first. An operand with one channel serves all."""

    transpose_a: bool = False
    transpose_b: bool = False
    ignores_zero_rows = True

    def sizes(self, a: Tensor, b: Tensor) -> tuple[int, int, int]:
        """m, n and k."""
        m, k = a.shape[:1:-1] if self.transpose_a else a.shape[2:]
        return m, b.shape[2 if self.transpose_b else 3], k

    def outputs(self, a: Tensor, b: Tensor) -> list[Spec]:
        return [a.like(*map(max, a.shape[:2], b.shape[:2], strict=True), *self.sizes(a, b)[:2])]

    def flops(self, a: Tensor, b: Tensor) -> int:
        return 2 * math.prod(self.outputs(a, b)[0].shape) * self.sizes(a, b)[2]

    def run(self, a: Array, b: Array, y: Array) -> None:
        np.matmul(a.mT if self.transpose_a else a, b.mT if self.transpose_b else b, out=y)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        a, b = call.inputs
        ta, tb = self.transpose_a, self.transpose_b
        da = BatchedMatMul(tb, True)(b, dy) if ta else BatchedMatMul(False, not tb)(dy, b)
        db = BatchedMatMul(True, ta)(dy, a) if tb else BatchedMatMul(not ta, False)(a, dy)
        return sum_to(da, a.shape), sum_to(db, b.shape)
