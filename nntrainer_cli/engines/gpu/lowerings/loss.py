"""Losses, and the scalars that steer a step."""

from collections.abc import Sequence
from typing import Any

from nntrainer_cli.engines.gpu.routines import (
    divide_up,
    for_each,
    get_subgroup_arguments,
    group_size,
    implements,
    two_floats,
)
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.control import (
    GradientFactor,
    GradientOverflowError,
    LossNotFiniteError,
    LossSeed,
    RequireFinite,
    TotalLoss,
)
from nntrainer_cli.ops.launch import Launch, named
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

_RUN_LENGTH = 512  # stands in for the width where rows do not matter, which may be very short or very long
_SQUARES_EACH = 16


def summed(device: Device, routine: str, total: Tensor, **arguments: Any) -> list[Launch]:
    """Each group of the routine gives a part of the total."""
    count = arguments["groups"]
    if count == 1:
        return [Launch(routine, parts=total, **arguments)]
    parts = temporary(count, dtype=total.dtype)
    adding = Launch("loss.total", groups=1, THREADS=group_size(device), count=count, parts=parts, total=total)
    return [Launch(routine, parts=parts, **arguments), adding]


def _comparing(
    device: Device, kernel: Loss | LossGradient, x: Tensor, label: Tensor, row_weights: Tensor | None
) -> dict[str, Any]:
    softmax, spread = kernel.formula == "cross_softmax", kernel.smoothing / x.shape[-1]
    width = x.shape[-1] if softmax or row_weights else _RUN_LENGTH
    return {
        **get_subgroup_arguments(device, divide_up(x.size, width), width),
        "FORMULA": kernel.formula,
        "SOFTMAX": softmax,
        "CLASSES": label.dtype == INDEX,
        "GRADIENT": isinstance(kernel, LossGradient),
        "count": x.size,
        "kept": 1.0 - kernel.smoothing,
        "spread": spread,
        "x": x,
        "label": label,
        "row_weights": row_weights,
    }


@implements(Loss)
def _loss(device: Device, kernel: Loss, *tensors: Any) -> list[Launch]:
    *compared, total = tensors
    return summed(device, "loss.loss", total, **_comparing(device, kernel, *compared))


@implements(LossGradient)
def _loss_gradient(device: Device, kernel: LossGradient, *tensors: Any) -> Launch:
    *compared, dtotal, dx = tensors
    return Launch("loss.loss", **_comparing(device, kernel, *compared), dtotal=dtotal, dx=dx)


@implements(CountCorrect)
def _count_correct(
    device: Device, kernel: CountCorrect, x: Tensor, label: Tensor, total: Tensor
) -> list[Launch]:
    rows = get_subgroup_arguments(device, x.size // x.shape[-1], x.shape[-1])
    flags = {"CLASSES": label.dtype == INDEX, "EMPTY_ROWS": EMPTY_ROWS.index(kernel.empty_rows)}
    return summed(device, "loss.count_correct", total, **rows, **flags, x=x, label=label)


@implements(RowWeights)
def _row_weights(
    device: Device, kernel: RowWeights, label: Tensor, class_weights: Tensor, y: Tensor
) -> Launch:
    arguments = {
        "rows": y.size,
        "width": label.shape[-1],
        "label": label,
        "class_weights": class_weights,
        "y": y,
    }
    return for_each(device, y.size, "loss.row_weights", CLASSES=label.dtype == INDEX, **arguments)


def sum_of_squares(device: Device, x: Tensor, total: Tensor) -> list[Launch]:
    threads = group_size(device)
    grid = {"groups": divide_up(x.size, threads * _SQUARES_EACH), "THREADS": threads, "EACH": _SQUARES_EACH}
    return summed(
        device, "loss.sum_of_squares", total, **grid, HALVES=x.dtype == "float16", count=x.size, x=x
    )


@implements(SumOfSquares)
def _sum_of_squares(device: Device, kernel: SumOfSquares, x: Tensor, total: Tensor) -> list[Launch]:
    return sum_of_squares(device, x, total)


def _once(routine: str, **arguments: Any) -> Launch:
    return Launch(f"control.{routine}", groups=1, THREADS=1, **arguments)


def _weighted_sum(
    factors: Sequence[float], terms: Sequence[Tensor], total: Tensor, guarded: bool
) -> list[Launch]:
    return [
        _once(
            "add_term",
            is_first=number == 1,
            guards=guarded and number == len(terms),
            term=term,
            total=total,
            **two_floats("factor", factor),
        ).stopping_with(LossNotFiniteError)
        for number, (factor, term) in enumerate(zip(factors, terms, strict=True), 1)
    ]


@implements(TotalLoss, any_type=True)
def _total_loss(device: Device, kernel: TotalLoss, *tensors: Tensor) -> list[Launch]:
    *terms, total = tensors
    if not terms:
        return [Launch("loss.total", groups=1, THREADS=1, count=0, parts=total, total=total)]
    return _weighted_sum(kernel.factors, terms, total, kernel.guarded)


@implements(LossSeed, any_type=True)
def _loss_seed(device: Device, kernel: LossSeed, step: Tensor, seed: Tensor) -> Launch:
    return _once("loss_seed", divisor=float(kernel.divisor), step=step, seed=seed)


@implements(RequireFinite, any_type=True)
def _require_finite(device: Device, kernel: RequireFinite, *scalars: Tensor) -> list[Launch]:
    return [_once("require_finite", value=value).stopping_with(GradientOverflowError) for value in scalars]


@implements(GradientFactor, any_type=True)
def _gradient_factor(device: Device, kernel: GradientFactor, step: Tensor, *tensors: Tensor) -> list[Launch]:
    *squares, factor = tensors
    last = _once(
        "gradient_factor", limit=float(kernel.limit), has_squares=bool(squares), step=step, factor=factor
    )
    return [*_weighted_sum([1.0] * len(squares), squares, factor, False), last]


@implements(ConstantLoss)
def _lower_constant_loss(
    device: Device, kernel: ConstantLoss, x: Tensor, step: Tensor, total: Tensor
) -> Launch:
    return _once("constant_loss", samples=x.shape[0], total=total)


@implements(ConstantLossGradient)
def _lower_constant_gradient(
    device: Device, kernel: ConstantLossGradient, x: Tensor, *others: Tensor
) -> Launch:
    return for_each(device, x.size, "loss.constant_gradient", count=x.size, **named("step dtotal dx", others))
