"""Image augmentation and min-max scaling."""

from typing import Any

from nntrainer_cli.engines.gpu.lowerings.elementwise import get_noise_arguments
from nntrainer_cli.engines.gpu.routines import for_each, group_size, implements, two_floats
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.preprocess import MinMaxScale, RandomFlip, RandomShift
from nntrainer_cli.ops.tensor import Tensor


@implements(RandomFlip, RandomShift)
def _lower_augmentation(
    device: Device, kernel: RandomFlip | RandomShift, x: Tensor, step: Tensor, y: Tensor
) -> Launch:
    arguments: dict[str, Any] = named("channels height width", x.shape[1:]) | {
        "count": x.size,
        "x": x,
        "y": y,
    }
    arguments |= get_noise_arguments(kernel.noise, 2 * x.shape[0], step)
    if isinstance(kernel, RandomFlip):
        arguments |= {"vertical": kernel.vertical, "horizontal": kernel.horizontal}
        return for_each(device, x.size, "preprocess.flip", **arguments)
    for name, size in zip(("range_y", "range_x"), x.shape[2:], strict=True):
        arguments |= two_floats(name, float(kernel.fraction * size))
    return for_each(device, x.size, "preprocess.shift", backward=kernel.backward, **arguments)


@implements(MinMaxScale)
def _lower_min_max_scale(device: Device, kernel: MinMaxScale, x: Tensor, y: Tensor) -> Launch:
    return Launch("preprocess.min_max_scale", groups=1, THREADS=group_size(device), count=x.size, x=x, y=y)
