"""Kernels that move along axes: repeating, reordering, joining, cutting and resampling."""

import math
from collections.abc import Sequence
from typing import Any

from nntrainer_cli.engines.gpu.routines import for_each, implements
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.arithmetic import Binary, Broadcast
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.image import Upsample, UpsampleGradient
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.selection import Compare, Where
from nntrainer_cli.ops.shape import Concat, Slice, Split
from nntrainer_cli.ops.tensor import INDEX, Shape, Tensor

_AXES = 5
_OPERANDS = ("x", "other", "third", "y")
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "=="}
_OPERATORS |= {"greater": ">", "greater_equal": ">=", "less": "<", "less_equal": "<="}


def get_strides(shape: Shape) -> list[int]:
    """0 along an axis of size 1, which is thereby repeated."""
    return [math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)]


def _strided(
    device: Device, formula: str, shape: Shape, strides: dict[str, Sequence[int]], **given: Any
) -> Launch | None:
    """Over `shape`, with strides for each operand. Axes along which all of them run on count as one."""
    axes: list[tuple[int, list[int]]] = []
    for axis in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        steps = [strides[name][axis] if name in strides else 0 for name in _OPERANDS]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = axes[-1][0] * shape[axis], axes[-1][1]
        else:
            axes.append((shape[axis], steps))
    if len(axes) > _AXES:
        return None
    arguments: dict[str, Any] = {"FORMULA": formula, "axes": len(axes), "x_start": 0, "y_start": 0}
    for index, (size, steps) in enumerate([*axes, *[(1, [0] * len(_OPERANDS))] * (_AXES - len(axes))]):
        arguments[f"size{index}"] = size
        arguments |= {f"{name}_stride{index}": step for name, step in zip(_OPERANDS, steps, strict=True)}
    count = math.prod(shape)
    return for_each(
        device, count, "elementwise.map_strided", count=count, **arguments | dict.fromkeys(_OPERANDS) | given
    )


def repeating(device: Device, formula: str, y: Tensor, **operands: Tensor | None) -> Launch | None:
    """y = `formula` of a, b and p: the elements of `x`, `other` and `third`, repeated along their axes of size 1."""
    strides: dict[str, Sequence[int]] = {
        name: get_strides(t.shape) for name, t in (operands | {"y": y}).items() if t
    }
    return _strided(device, formula, y.shape, strides, y=y, **operands)


def permuted(device: Device, axes: tuple[int, ...], x: Tensor, y: Tensor) -> Launch | None:
    strides = get_strides(x.shape)
    return _strided(
        device, "a", y.shape, {"x": [strides[axis] for axis in axes], "y": get_strides(y.shape)}, x=x, y=y
    )


@implements(Permute)
def _permute(device: Device, kernel: Permute, x: Tensor, y: Tensor) -> Launch | None:
    return permuted(device, kernel.axes, x, y)


@implements(Broadcast, any_type=True)
def _broadcast(device: Device, kernel: Broadcast, x: Tensor, y: Tensor) -> Launch | None:
    if x.dtype == INDEX:
        strides: dict[str, Sequence[int]] = {"x": get_strides(x.shape), "y": get_strides(y.shape)}
        return _strided(device, "a", y.shape, strides, x=x, y=y, COPIES_INDICES=True)
    return repeating(device, "a", y, x=x) if x.dtype == "float32" else None


@implements(Binary, Compare)
def _binary(device: Device, kernel: Binary | Compare, a: Tensor, b: Tensor, y: Tensor) -> Launch | None:
    operator = _OPERATORS[kernel.operation if isinstance(kernel, Binary) else kernel.relation]
    return repeating(device, f"a {operator} b", y, x=a, other=b)


@implements(Where)
def _where(
    device: Device, kernel: Where, condition: Tensor, a: Tensor | None, b: Tensor | None, y: Tensor
) -> Launch | None:
    return repeating(device, "p != 0 ? a : b", y, x=a, other=b, third=condition)


@implements(Concat, Split, Slice)
def _copy(device: Device, kernel: Concat | Split | Slice, *tensors: Tensor) -> list[Launch]:
    launches = []
    for copy in kernel.get_copies(*tensors):
        shape, widths = (copy.pop("rows"), copy.pop("count")), {n: copy.pop(f"{n}_width") for n in "xy"}
        launch = _strided(device, "a", shape, {n: (widths[n], 1) for n in "xy" if copy[n]}, **copy)
        assert launch is not None
        launches.append(launch)
    return launches


@implements(Upsample, UpsampleGradient)
def _resample(device: Device, kernel: Upsample | UpsampleGradient, x: Tensor, y: Tensor) -> Launch:
    routine = "resampling.upsample" if isinstance(kernel, Upsample) else "resampling.gradient"
    return for_each(device, y.size, routine, x=x, y=y, **kernel.get_sizes(x, y))
