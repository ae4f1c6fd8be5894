"""Scaling, and random mirroring and shifting."""

from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.preprocess import MinMaxScale, RandomFlip, RandomShift, UnitLength, UnitLengthGradient
from nntrainer_cli.ops.tensor import Tensor


@implements(RandomFlip, RandomShift)
def _augment(kernel: RandomFlip | RandomShift, *tensors: Tensor) -> Launch:
    arguments = vars(kernel) | named("x[images,channels,height,width] step y", tensors)
    noise, routine = (
        arguments.pop("noise"),
        "random_flip" if isinstance(kernel, RandomFlip) else "random_shift",
    )
    return Launch(
        routine, stream=noise.stream, sample_size=2 * arguments["images"] // noise.samples, **arguments
    )


add_routine(MinMaxScale, "min_max_scale", "x[width] y", lambda kernel: {"rows": 1})
add_routine(UnitLength, "unit_length", "x[rows,width] y norms")
add_routine(UnitLengthGradient, "unit_length_gradient", "dy[rows,width] x kept y")
