"""Kernels that work along the last axis: softmax, lengths and maxima."""

from typing import Any

from nntrainer_cli.engines.gpu.routines import for_each_row, implements
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.activation import LogSoftmax, LogSoftmaxGradient, Softmax, SoftmaxGradient
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.pooling import GlobalMaxPool, GlobalMaxPoolGradient
from nntrainer_cli.ops.preprocess import UnitLength, UnitLengthGradient
from nntrainer_cli.ops.tensor import Tensor


@implements(Softmax, LogSoftmax)
def _softmax(device: Device, kernel: Kernel, x: Tensor, y: Tensor) -> Launch:
    return for_each_row(device, x, "rows.softmax", LOGARITHM=isinstance(kernel, LogSoftmax), x=x, y=y)


@implements(SoftmaxGradient, LogSoftmaxGradient)
def _softmax_gradient(device: Device, kernel: Kernel, dy: Tensor, y: Tensor, dx: Tensor) -> Launch:
    logarithm = isinstance(kernel, LogSoftmaxGradient)
    return for_each_row(device, y, "rows.softmax_gradient", LOGARITHM=logarithm, dy=dy, y=y, dx=dx)


@implements(UnitLength)
def _unit_length(device: Device, kernel: UnitLength, *tensors: Tensor) -> Launch:
    arguments = named("x y norms", tensors)
    return for_each_row(device, tensors[0], "rows.unit_length", epsilon=float(kernel.epsilon), **arguments)


@implements(UnitLengthGradient)
def _unit_length_gradient(device: Device, kernel: UnitLengthGradient, *tensors: Tensor) -> Launch:
    arguments = named("dy y norms dx", tensors)
    return for_each_row(
        device, tensors[0], "rows.unit_length_gradient", epsilon=float(kernel.epsilon), **arguments
    )


@implements(GlobalMaxPool)
def _maximum(device: Device, kernel: GlobalMaxPool, x: Tensor, y: Tensor) -> Launch:
    return for_each_row(device, x.reshape(y.size, -1), "rows.maximum", x=x, y=y)


@implements(GlobalMaxPoolGradient)
def _maximum_gradient(
    device: Device, kernel: GlobalMaxPoolGradient, x: Tensor, y: Tensor, *others: Any
) -> Launch:
    return for_each_row(
        device, x.reshape(y.size, -1), "rows.maximum_gradient", x=x, y=y, **named("dy dx", others)
    )
