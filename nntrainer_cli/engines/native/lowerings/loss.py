"""Losses, and the scalars that steer a step."""

from collections.abc import Sequence
from typing import Any

from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops import control
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.loss import (
    EMPTY_ROWS,
    ConstantLoss,
    ConstantLossGradient,
    CountCorrect,
    Loss,
    LossGradient,
    RowWeights,
    SumOfSquares,
)
from nntrainer_cli.ops.tensor import INDEX, Tensor

FORMULA_NAMES = ("mse", "mae", "cross_sigmoid", "cross_softmax", "kld")  # in the order of csrc/loss.c
_RUN_LENGTH = 1024  # stands in for the width where rows do not matter, which may be very short or very long


def _label(label: Tensor) -> dict[str, Any]:
    return {"classes" if label.dtype == INDEX else "label": label}


def _rows(
    kernel: Loss | LossGradient, x: Tensor, label: Tensor, row_weights: Tensor | None
) -> dict[str, Any]:
    by_rows = row_weights is not None or kernel.formula == "cross_softmax"
    return {
        "formula": FORMULA_NAMES.index(kernel.formula),
        "count": x.size,
        "width": x.shape[-1] if by_rows else _RUN_LENGTH,
        "x": x,
        **_label(label),
        "kept": 1.0 - kernel.smoothing,
        "spread": kernel.smoothing / x.shape[-1],
        "row_weights": row_weights,
    }


@implements(Loss)
def _loss(kernel: Loss, x: Tensor, label: Tensor, row_weights: Tensor | None, total: Tensor) -> Launch:
    return Launch("loss", **_rows(kernel, x, label, row_weights), total=total)


@implements(LossGradient)
def _loss_gradient(
    kernel: LossGradient, x: Tensor, label: Tensor, row_weights: Tensor | None, dtotal: Tensor, dx: Tensor
) -> Launch:
    return Launch("loss_gradient", **_rows(kernel, x, label, row_weights), dtotal=dtotal, dx=dx)


def _constant(value: float, total: Tensor) -> Launch:
    return Launch("add_term", first=True, factor=value, total=total)


@implements(ConstantLoss)
def _constant_loss(kernel: ConstantLoss, x: Tensor, step: Tensor, total: Tensor) -> Launch:
    return _constant(x.shape[0], total)


@implements(RowWeights)
def _row_weights(kernel: RowWeights, label: Tensor, class_weights: Tensor, row_weights: Tensor) -> Launch:
    sizes = {"rows": row_weights.size, "width": label.shape[-1], "limit": class_weights.size}
    return Launch(
        "row_weights", **sizes, **_label(label), class_weights=class_weights, row_weights=row_weights
    ).stopping_with(InputError)


@implements(CountCorrect)
def _count_correct(kernel: CountCorrect, output: Tensor, label: Tensor, count: Tensor) -> Launch:
    sizes = {
        "count": output.size,
        "width": output.shape[-1],
        "empty_rows": EMPTY_ROWS.index(kernel.empty_rows),
    }
    return Launch("count_correct", **sizes, x=output, **_label(label), total=count)


def _weighted_sum(factors: Sequence[float], terms: Sequence[Tensor], total: Tensor) -> list[Launch]:
    return [
        Launch("add_term", first=position == 0, factor=factor, term=term, total=total)
        for position, (factor, term) in enumerate(zip(factors, terms, strict=True))
    ]


@implements(control.TotalLoss, any_type=True)
def _total_loss(kernel: control.TotalLoss, *tensors: Tensor) -> list[Launch]:
    *terms, total = tensors
    if not terms:
        return [_constant(0, total)]
    launches = _weighted_sum(kernel.factors, terms, total)
    if kernel.guarded:
        launches.append(Launch("require_finite", value=total).stopping_with(control.LossNotFiniteError))
    return launches


@implements(control.LossSeed, any_type=True)
def _loss_seed(kernel: control.LossSeed, step: Tensor, seed: Tensor) -> Launch:
    return Launch("loss_seed", divisor=kernel.divisor, step=step, seed=seed)


@implements(control.RequireFinite, any_type=True)
def _require_finite(kernel: control.RequireFinite, *scalars: Tensor) -> list[Launch]:
    return [
        Launch("require_finite", value=value).stopping_with(control.GradientOverflowError)
        for value in scalars
    ]


@implements(control.GradientFactor, any_type=True)
def _gradient_factor(kernel: control.GradientFactor, step: Tensor, *tensors: Tensor) -> list[Launch]:
    *squares, factor = tensors
    total = factor if squares else None
    launch = Launch("gradient_factor", limit=kernel.limit, step=step, squares=total, factor=factor)
    return [*_weighted_sum([1] * len(squares), squares, factor), launch]


add_routine(ConstantLossGradient, "constant_loss_gradient", "_ step dtotal dx[count]")
add_routine(SumOfSquares, "sum_of_squares", "x[count] total")
