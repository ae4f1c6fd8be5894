"""The table that the modules of `lowerings` fill, and the usual ways to deal work out to threads."""

from typing import Any

import numpy as np

from nntrainer_cli.engines.registry import Registry
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor

#: Its functions take the `Device` before the kernel.
ROUTINES = Registry(f"{__package__}.lowerings", ("dense", "loss", "elementwise"))
implements = ROUTINES.implements


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that reaches `count`."""
    return 1 << max(count - 1, 0).bit_length()


def group_size(device: Device, maximum: int = 256) -> int:
    """A power of two."""
    return min(maximum, 1 << device.group_threads.bit_length() - 1)


def for_each(device: Device, items: int, routine: str, /, **arguments: Any) -> Launch:
    """A thread for each item."""
    threads = group_size(device)
    return Launch(routine, groups=divide_up(items, threads), THREADS=threads, **arguments)


def get_subgroup_arguments(device: Device, rows: int, width: int) -> dict[str, int]:
    """A subgroup of threads for each row. Its size, and so the order of a row's sums, depends on the width alone."""
    threads = group_size(device)
    subgroup_size = min(threads, 4 if width <= 32 else 32 if width <= 1024 else 256)
    return {
        "groups": divide_up(rows, threads // subgroup_size),
        "THREADS": threads,
        "subgroup_size": subgroup_size,
        "rows": rows,
        "width": width,
    }


def for_each_row(device: Device, like: Tensor, routine: str, /, **arguments: Any) -> Launch:
    return Launch(
        routine, **get_subgroup_arguments(device, like.size // like.shape[-1], like.shape[-1]), **arguments
    )


def two_floats(name: str, value: float) -> dict[str, float]:
    """A number as the sum of two floats, for a routine that needs more digits than one has."""
    rounded = float(np.float32(value))
    return {name: rounded, f"{name}_rest": value - rounded}


def all_float32(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.dtype == "float32" for tensor in tensors)
