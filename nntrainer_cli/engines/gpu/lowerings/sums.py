"""Sums over axes."""

from typing import Any

from nntrainer_cli.engines.axes import reductions
from nntrainer_cli.engines.gpu.routines import divide_up, group_size, implements, power_of_two
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.arithmetic import SumTo
from nntrainer_cli.ops.convolution import ChannelSum
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.linear import ColumnSum
from nntrainer_cli.ops.tensor import Tensor, split_shape

_ABSENT: dict[str, Any] = dict.fromkeys(("x", "dy", "moments", "first", "second", "wide")) | {"number": 1.0}
#: The terms of a sum that one launch takes alone, and the fewest for a thread where two share them.
_ALONE, _MIN_TERMS = 2048, 16


def around(x: Tensor, axis: int) -> tuple[int, int, int, int]:
    """The shape under which `sums` keeps this axis alone."""
    return 1, *split_shape(x.shape, axis)


def sums(device: Device, kind: str, shape: tuple[int, int, int, int], **given: Any) -> list[Launch]:
    """Over the second and the last axis of `shape`. kernels/sums.cl has the kinds, and what each is given.

    The scratch never grows as an axis shrinks, so a smaller batch finds room in the full one's.
    """
    planes, outer, channels, inner = shape
    threads = group_size(device)
    alone = outer * inner <= _ALONE
    lanes = min(threads, 8 if alone and outer > 256 else 32, power_of_two(channels)) if inner < 8 else 1
    blocks = planes * divide_up(channels, lanes)
    maximum = (
        divide_up(4 * device.units, divide_up(channels, lanes)) if planes == 1 else min(device.units, 16)
    )
    splits = 1 if alone else max(1, min(maximum, outer * inner * lanes // (threads * _MIN_TERMS)))
    arguments: dict[str, Any] = _ABSENT | given | {"THREADS": threads, "lanes": lanes, "KIND": kind}
    arguments |= {"outer": outer, "channels": channels, "inner": inner, "splits": splits}
    arguments["parts"] = temporary(planes, splits, channels, 2) if splits > 1 else None
    launches = [Launch("sums.sums", groups=blocks * splits, from_parts=False, **arguments)]
    if splits > 1:
        lanes = arguments["lanes"] = min(lanes, 8)
        launches.append(
            Launch("sums.sums", groups=planes * divide_up(channels, lanes), from_parts=True, **arguments)
        )
    return launches


@implements(ColumnSum, ChannelSum)
def _second_axis(device: Device, kernel: ColumnSum | ChannelSum, x: Tensor, y: Tensor) -> list[Launch]:
    return sums(device, "plain", around(x, 1), x=x, first=y)


@implements(SumTo)
def _sum_to(device: Device, kernel: SumTo, x: Tensor, y: Tensor) -> list[Launch]:
    return [
        launch
        for large, small, outer, count, inner in reductions(x, y)
        for launch in sums(device, "plain", (outer, count, inner, 1), x=large, first=small)
    ]
