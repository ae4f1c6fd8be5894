"""Activations and dropout."""

import math

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import MANY, ActivationName, Layer, register
from nntrainer_cli.ops.activation import LogSoftmax, activate
from nntrainer_cli.ops.dropout import create_dropout
from nntrainer_cli.ops.elementwise import Affine, add
from nntrainer_cli.ops.tensor import Tensor


def softmax_obstacle(dims: Dims) -> str | None:
    if dims.width > 1:
        return None
    hint = (
        "flatten it first, or use a sigmoid" if dims.size > 1 else "use a sigmoid, or a unit for each class"
    )
    return f"a softmax runs over the width, which is 1 in {dims}, so its output is always 1; {hint}"


@register("activation")
class Activation(Layer):
    """Applies a function to each element; `softmax` works along the width."""

    owns_activation = True
    activation: ActivationName = prop(doc="Select the activation function.")
    negative_slope: float | None = prop(None, doc="Set the slope of `leaky_relu` below 0, in place of 0.01.")

    def finalize(self, ctx: InitContext) -> None:
        if self.negative_slope is not None and self.activation != "leaky_relu":
            raise self.error("negative_slope", f"only leaky_relu has one, not {self.activation}")

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        return softmax_obstacle(inputs[0]) if self.activation == "softmax" else None

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if self.negative_slope is None:
            return activate(x, self.activation)
        from nntrainer_cli.ops.selection import Clip

        return add(activate(x, "relu"), Affine(self.negative_slope)(Clip(-math.inf, 0)(x)))


@register("log_softmax")
class LogSoftmaxLayer(Layer):
    """y = x - log(sum(exp(x))) along the width."""

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return LogSoftmax()(x)


@register("dropout")
class Dropout(Layer):
    """In training, zeroes elements at random and divides the rest by 1 - rate. n inputs give n outputs."""

    arity = (1, MANY)
    dropout_rate: float = prop(
        0.0,
        min=0,
        max=1,
        doc="Drop each element with this probability. A value up to 0.001 disables dropout.",
    )

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        return "drops every value; lower 'dropout_rate'" if self.dropout_rate == 1 else None

    def forward(self, ctx: RunContext, *inputs: Tensor) -> list[Tensor]:
        kernels = (create_dropout(self.dropout_rate, ctx.noise(i), ctx.training) for i in range(len(inputs)))
        return [dropout(x, ctx.step) if dropout else x for dropout, x in zip(kernels, inputs, strict=True)]
