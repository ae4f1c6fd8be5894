"""Sums, scaling, dropout and the order of axes."""

import math
from typing import Any

from nntrainer_cli.engines.native.grid import AXES, grid_sizes, padded
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.elementwise import Add, Affine, Permute
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Shape, Tensor


@implements(Affine)
def _affine(kernel: Affine, x: Tensor, y: Tensor) -> Launch:
    return Launch("affine", count=y.size, scale=float(kernel.scale), shift=float(kernel.shift), x=x, y=y)


def get_dropout_arguments(dropout: Dropout | None, size: int) -> dict[str, Any]:
    """The settings of csrc/dropout.c and csrc/inner_dropout.h, for `size` values in all."""
    if dropout is None:
        return {}
    settings = dropout.noise.stream, size // dropout.noise.samples, dropout.rate, dropout.scale
    return named("stream sample_size rate scale", settings)


@implements(Dropout)
def _dropout(kernel: Dropout, x: Tensor, step: Tensor, y: Tensor) -> Launch:
    return Launch("dropout", count=x.size, **get_dropout_arguments(kernel, x.size), x=x, step=step, y=y)


def _merge_axes(shape: Shape, axes: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The same permutation without axes of size 1, and with those that stay neighbours as one."""
    kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in filter(kept.__contains__, axes):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    sources = sorted(runs)
    return [math.prod(shape[axis] for axis in run) for run in sources], [sources.index(run) for run in runs]


@implements(Permute, any_type=True)
def _permute(kernel: Permute, x: Tensor, y: Tensor) -> Launch | None:
    """Nearly every permutation comes down to a copy, or to the exchange of two axes."""
    if x.dtype == "int8":
        from nntrainer_cli.engines.native.lowerings.int8_copy import lower_permute

        return lower_permute(kernel, x, y)
    if x.dtype != "float32":
        return None
    shape, axes = _merge_axes(x.shape, kernel.axes)
    moved = [position for position, axis in enumerate(axes) if axis != position]
    if not moved:
        return _affine(Affine(), x, y)
    if len(moved) > 2:
        strides = {f"stride{i}": math.prod(shape[axis + 1 :]) for i, axis in enumerate(padded(axes))}
        sizes = grid_sizes([shape[axis] for axis in axes])
        return Launch("permute", **sizes, **strides, x=x, y=y) if len(axes) <= AXES else None
    first, second = moved
    return Launch(
        "swap_axes",
        outer=math.prod(shape[:first]),
        first=shape[first],
        middle=math.prod(shape[first + 1 : second]),
        second=shape[second],
        inner=math.prod(shape[second + 1 :]),
        x=x,
        y=y,
    )


add_routine(Add, "add", "x other y[count]")
