"""Activation functions and softmax."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.activation import (
    Activation,
    ActivationGradient,
    LogSoftmax,
    LogSoftmaxGradient,
    Softmax,
    SoftmaxGradient,
)

_NAMES = (
    *("none", "relu", "relu6", "leaky_relu", "sigmoid", "hard_sigmoid", "tanh", "swish", "hard_swish"),
    *("gelu", "tanh_gelu", "sigmoid_gelu", "softplus", "elu", "selu", "mish"),
)
#: The values of `Activation` in csrc/activation.h.
ACTIVATION_CODES = {name: code for code, name in enumerate(_NAMES)}


def _get_function_code(kernel: Activation | ActivationGradient) -> dict[str, int]:
    return {"function": ACTIVATION_CODES[kernel.function]}


add_routine(Activation, "activation", "x[count] y", _get_function_code)
add_routine(ActivationGradient, "activation", "dy x[count] y", _get_function_code)
add_routine(Softmax, "softmax", "x[rows,width] y")
add_routine(SoftmaxGradient, "softmax", "dy x[rows,width] y")
add_routine(LogSoftmax, "log_softmax", "x[rows,width] y")
add_routine(LogSoftmaxGradient, "log_softmax", "dy x[rows,width] y")
