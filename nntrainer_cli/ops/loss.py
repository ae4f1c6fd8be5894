"""Losses and the count of correct predictions. Each gives a float64 sum over the batch, not yet divided."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from nntrainer_cli.ops.activation import sigmoid, softmax, softplus
from nntrainer_cli.ops.blocks import blocks, row_blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Step
from nntrainer_cli.ops.tensor import INDEX, Array, Spec, Tensor

SCALAR = Spec((1,), np.float64)
#: Added to a probability before its logarithm, as in NNTrainer. It caps one term near 46.05.
TINY = 1e-20
EmptyRows = Literal["first_class", "ignored", "only"]
#: In the order of the engines' enums.
EMPTY_ROWS = get_args(EmptyRows)


class ScalarKernel(Kernel):
    """Its output is one float64 number."""

    def outputs(self, *inputs: Tensor | None) -> list[Spec]:
        return [SCALAR]


@dataclass(frozen=True)
class Formula:
    """The terms of a loss and their derivative, for rows of inputs x and labels y."""

    terms: Callable[[Array, Array], Any]
    derivative: Callable[[Array, Array], Any]


FORMULAS = {
    "mse": Formula(lambda x, y: (x - y) ** 2, lambda x, y: 2 * (x - y)),
    "mae": Formula(lambda x, y: np.abs(x - y), lambda x, y: np.sign(x - y)),
    "cross_sigmoid": Formula(lambda x, y: softplus(x) - x * y, lambda x, y: sigmoid(x) - y),
    "cross_softmax": Formula(
        lambda x, y: -y * np.log(softmax(x) + TINY),
        lambda x, y: softmax(x) * y.sum(axis=1, keepdims=True) - y,
    ),
    "kld": Formula(lambda x, y: y * (np.log(y + TINY) - np.log(x + TINY)), lambda x, y: -y / (x + TINY)),
}


@dataclass(frozen=True)
class _Compares(Kernel):
    """The label is shaped like x or, for `cross_softmax`, may be a class id for each row of x."""

    formula: str
    #: The share of a class id's weight that is spread over all classes.
    smoothing: float = 0.0

    def shares(self, labels: Array, xs: Array) -> Array:
        """The labels of a block of rows, in its shape."""
        if labels.dtype != INDEX:
            return labels
        shares: Array = (labels == np.arange(xs.shape[1], dtype=INDEX)).astype(xs.dtype)
        shares *= 1 - self.smoothing
        shares += self.smoothing / xs.shape[1]
        return shares


class Loss(_Compares, ScalarKernel):
    """The sum of a formula's terms. `row_weights` is None, or [rows, 1] with a factor for each last axis."""

    batch_sums = (0,)

    def run(self, x: Array, label: Array, row_weights: Array | None, total: Array) -> None:
        total[0] = 0
        for xs, labels, weights in row_blocks(x, label, row_weights):
            terms = FORMULAS[self.formula].terms(xs, self.shares(labels, xs))
            total += np.sum(terms if weights is None else terms * weights, dtype=np.float64)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [LossGradient(self.formula, self.smoothing)(*call.inputs, dtotal)]


class LossGradient(_Compares):
    """dx = dtotal * row weight * the formula's derivative."""

    in_place = ((0, 0),)
    needs_exact_inputs = True

    def run(self, x: Array, label: Array, row_weights: Array | None, dtotal: Array, dx: Array) -> None:
        factor = float(dtotal[0])
        for xs, labels, weights, dxs in row_blocks(x, label, row_weights, dx):
            derivative = FORMULAS[self.formula].derivative(xs, self.shares(labels, xs))
            np.multiply(derivative, factor if weights is None else factor * weights, out=dxs)


@dataclass(frozen=True)
class ConstantLoss(ScalarKernel):
    """1 for each sample, with a derivative of 1 everywhere once the sum is divided by the batch size."""

    batch_sums = (0,)

    def run(self, x: Array, step: Array, total: Array) -> None:
        total[0] = len(x)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [ConstantLossGradient()(*call.inputs, dtotal)]


@dataclass(frozen=True)
class ConstantLossGradient(Kernel):
    in_place = ((0, 0),)

    def run(self, x: Array, step: Array, dtotal: Array, dx: Array) -> None:
        dx.fill(dtotal[0] * step[Step.SAMPLES])


@dataclass(frozen=True)
class RowWeights(Kernel):
    """The weight of each label row's class. A label of one unit is the share of class 1 among two."""

    differentiable = False

    def outputs(self, label: Tensor, class_weights: Tensor) -> list[Spec]:
        return [class_weights.like(label.size // label.shape[-1], 1)]

    def index_limits(self, label: Tensor, class_weights: Tensor) -> dict[int, int]:
        return {0: class_weights.size} if label.dtype == INDEX else {}

    def run(self, label: Array, class_weights: Array, row_weights: Array) -> None:
        for labels, weights in row_blocks(label, row_weights):
            if labels.dtype == INDEX:
                weights[...] = class_weights[labels]
                continue
            shares = np.hstack([1 - labels, labels]) if labels.shape[1] == 1 else labels
            weights[...] = (shares * class_weights).sum(axis=1, keepdims=True)


def predicted_classes(rows: Array) -> Any:
    """The class of each row: the first largest entry or, for a single unit, whether it reaches 0.5."""
    if rows.dtype == INDEX:
        return rows[:, 0]
    return (rows[:, 0] >= 0.5).astype(np.intp) if rows.shape[1] == 1 else rows.argmax(axis=1)


@dataclass(frozen=True)
class CountCorrect(ScalarKernel):
    """The number of rows whose predicted class is the label's."""

    #: What a label row of zeros, which is no class id, means. `only` counts those rows, in place of the correct ones.
    empty_rows: EmptyRows = "first_class"

    differentiable = False
    batch_sums = (0,)

    def run(self, output: Array, label: Array, count: Array) -> None:
        count[0] = 0
        for outputs, labels in row_blocks(output, label):
            is_counted = predicted_classes(outputs) == predicted_classes(labels)
            if self.empty_rows != "first_class":
                is_empty = ~labels.any(axis=1)
                is_counted = is_empty if self.empty_rows == "only" else is_counted & ~is_empty
            count += np.count_nonzero(is_counted)


@dataclass(frozen=True)
class SumOfSquares(ScalarKernel):
    differentiable = False

    def run(self, x: Array, total: Array) -> None:
        total[0] = sum(np.square(xs, dtype=np.float64).sum() for (xs,) in blocks(x))
