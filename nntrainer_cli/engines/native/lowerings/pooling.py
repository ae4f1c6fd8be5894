"""Pooling. What `Pool` does not stand in for is the maximum of a channel, or of a very large window."""

from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.channels_last import Geometry, Pool, PoolGradient
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.pooling import GlobalMaxPool, GlobalMaxPoolGradient, MaxPool2d, MaxPool2dGradient
from nntrainer_cli.ops.tensor import Tensor


def _get_settings(kernel: Pool | PoolGradient) -> dict[str, int]:
    return kernel.geometry.arguments() | {"planar": kernel.geometry.planar}


add_routine(Pool, "pool", "source result max_indices", lambda k: _get_settings(k) | {"relu": k.relu})
add_routine(PoolGradient, "pool_gradient", "source max_indices result", _get_settings)


def _wide(
    name: str, kernel: MaxPool2d | MaxPool2dGradient, image: Tensor, **tensors: Tensor
) -> Launch | None:
    batch, channels, height, width = image.shape
    geometry = Geometry(kernel.window, batch, (height, width), channels, channels)
    return Launch(name, **geometry.arguments(), **tensors) if kernel.cell_dtype == "uint32" else None


@implements(MaxPool2d)
def _wide_pool(kernel: MaxPool2d, x: Tensor, y: Tensor, max_indices: Tensor) -> Launch | None:
    return _wide("wide_pool", kernel, x, source=x, result=y, max_indices=max_indices)


@implements(MaxPool2dGradient)
def _wide_gradient(kernel: MaxPool2dGradient, dy: Tensor, max_indices: Tensor, dx: Tensor) -> Launch | None:
    return _wide("wide_pool_gradient", kernel, dx, source=dy, max_indices=max_indices, result=dx)


@implements(GlobalMaxPool)
def _maximum(kernel: GlobalMaxPool, x: Tensor, y: Tensor) -> Launch:
    return Launch("row_maximum", rows=y.size, width=x.size // y.size, x=x, y=y)


@implements(GlobalMaxPoolGradient)
def _maximum_gradient(kernel: GlobalMaxPoolGradient, x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> Launch:
    return Launch("row_maximum_gradient", rows=y.size, width=x.size // y.size, x=x, kept=y, dy=dy, y=dx)
