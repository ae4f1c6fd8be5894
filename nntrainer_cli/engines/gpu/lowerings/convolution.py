"""Convolution and pooling of channels-last images."""

import math
from typing import Any

from nntrainer_cli.engines.gpu.lowerings.sums import sums
from nntrainer_cli.engines.gpu.routines import divide_up, for_each, implements
from nntrainer_cli.engines.gpu.tiles import PLAIN, finish, get_bf16_macros, tiled
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.channels_last import Convolve, ConvolveFilterGradient, Geometry, Pool, PoolGradient
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor

_WINDOW = ("rows", "columns", "stride_y", "stride_x", "dilation_y", "dilation_x")
#: A group with at most this many pairs of a channel and a filter is not worth a tile.
_THIN_PAIRS = 16


def _is_thin(kernel: Convolve | ConvolveFilterGradient) -> bool:
    geometry = kernel.geometry
    return not kernel.bf16 and geometry.channels * geometry.filters <= _THIN_PAIRS * geometry.groups**2


def _sizes(geometry: Geometry, constants: bool = False) -> dict[str, Any]:
    """With `constants` the window is compiled in, so that loops over it unroll."""
    sizes = geometry.arguments()
    sizes["channel_groups"] = sizes.pop("groups")
    return {name.upper() if constants and name in _WINDOW else name: size for name, size in sizes.items()}


@implements(Convolve)
def _convolve(device: Device, kernel: Convolve, a: Tensor, b: Tensor, *others: Any) -> list[Launch]:
    geometry, (*tensors, y) = kernel.geometry, others
    epilogue = named("scale shift residual gate", tuple(tensors)) | {"FUNCTION": f"{kernel.activation}_value"}
    if kernel.capped and not kernel.relu:
        epilogue["GATE_LIMIT"] = 6
    name, arguments = (
        "transposed" if kernel.transposed else "forward",
        _sizes(geometry, _is_thin(kernel)) | {"a": a, "b": b},
    )
    if _is_thin(kernel):
        return [
            for_each(device, y.size, f"thin_convolution.{name}", WHOLE_Y=False, y=y, **arguments, **epilogue)
        ]
    channels, filters = geometry.channels // geometry.groups, geometry.filters // geometry.groups
    cells, matmul_count = math.prod(geometry.window.size), geometry.groups
    if kernel.transposed:
        phases = math.prod(geometry.window.stride)
        pixels = math.prod(map(divide_up, geometry.image, geometry.window.stride, strict=True))
        sizes, matmul_count = (
            (geometry.batch * pixels, channels, divide_up(cells, phases) * filters),
            matmul_count * phases,
        )
    else:
        sizes = geometry.batch * math.prod(geometry.positions), filters, cells * channels
    arguments |= {
        "WHOLE_A": (filters if kernel.transposed else channels) % 4 == 0,
        "WHOLE_B": filters % 4 == 0,
        **get_bf16_macros(kernel.bf16),
    }
    return tiled(device, f"convolution.{name}", sizes, matmul_count, y, epilogue, arguments)


@implements(ConvolveFilterGradient)
def _filter_gradient(
    device: Device, kernel: ConvolveFilterGradient, x: Tensor, dy: Tensor, dw: Tensor
) -> list[Launch]:
    geometry = kernel.geometry
    arguments = _sizes(geometry, _is_thin(kernel)) | {"a": x, "b": dy}
    if _is_thin(kernel):
        splits = min(geometry.batch * geometry.positions[0], divide_up(2048 * device.units, dw.size))
        parts, routine = temporary(splits, dw.size), "thin_convolution.filter_gradient"
        return [
            for_each(
                device,
                parts.size,
                routine,
                FUNCTION="none_value",
                WHOLE_Y=False,
                splits=splits,
                y=parts,
                **arguments,
            ),
            finish(device, parts, splits, dw, PLAIN),
        ]
    channels, filters = geometry.channels // geometry.groups, geometry.filters // geometry.groups
    sizes = dw.size // geometry.filters, filters, dy.size // geometry.filters
    arguments |= {"WHOLE_A": channels % 4 == 0, "WHOLE_B": filters % 4 == 0, **get_bf16_macros(kernel.bf16)}
    return tiled(device, "convolution.filter_gradient", sizes, geometry.groups, dw, PLAIN, arguments)


@implements(Pool)
def _pool(
    device: Device, kernel: Pool, x: Tensor, y: Tensor, max_indices: Tensor | None
) -> Launch | list[Launch]:
    geometry, pixels = kernel.geometry, math.prod(kernel.geometry.image)
    if kernel.average and geometry.window.size == geometry.image and not any(geometry.window.padding):
        return sums(
            device, "plain", (geometry.batch, pixels, geometry.channels, 1), x=x, first=y, number=1 / pixels
        )
    return for_each(
        device,
        y.size,
        "pooling.pool",
        **_sizes(geometry),
        relu=kernel.relu,
        x=x,
        y=y,
        max_indices=max_indices,
    )


@implements(PoolGradient)
def _pool_gradient(
    device: Device, kernel: PoolGradient, dy: Tensor, max_indices: Tensor | None, dx: Tensor
) -> Launch:
    return for_each(
        device, dx.size, "pooling.gradient", **_sizes(kernel.geometry), dy=dy, max_indices=max_indices, dx=dx
    )
