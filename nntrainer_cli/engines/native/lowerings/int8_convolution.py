"""Int8 convolution. The engine has chosen the routine with the kernel's packing."""

from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.int8_convolution import Int8Convolve
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor


@implements(Int8Convolve, any_type=True)
def _convolve(kernel: Int8Convolve, *tensors: Tensor | None) -> Launch | None:
    return kernel.packing.create_launch(kernel, *tensors)
