"""Layer and RMS normalisation."""

import math
from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.graph.weight import Initializer
from nntrainer_cli.ops.arithmetic import combine
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.layer_norm import LayerNorm
from nntrainer_cli.ops.tensor import Shape, Tensor


class _Normalization(Layer):
    centred: ClassVar[bool]

    axis: tuple[int, ...] = prop((3,), min=0, max=3, doc="Compute the mean over these axes.")
    epsilon: float = prop(0.001, above=0, doc="Add this value before taking the square root.")
    gamma_initializer: Initializer = prop("ones", doc="Select the initialiser of `gamma`.")
    weight_decay: float = prop(
        0.0, min=0, doc="Apply weight decay: add this value times gamma to its gradient."
    )

    def weight_shape(self, ctx: InitContext) -> Shape:
        """The input's size on the listed axes and 1 elsewhere, from the first listed axis on."""
        shape = tuple(size if axis in self.axis else 1 for axis, size in enumerate(ctx.input, 1))
        return shape[min(set(self.axis) - {0}, default=3) - 1 :]

    @property
    def spans_samples(self) -> str | None:
        return "axis 0" if 0 in self.axis else None

    def finalize(self, ctx: InitContext) -> None:
        ctx.request_weight("gamma", self.weight_shape(ctx), self.gamma_initializer, decay=self.weight_decay)

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        if math.prod((samples, *inputs[0])[axis] for axis in set(self.axis)) > 1:
            return None
        return f"normalises over one value of its {inputs[0]} input, which erases it; choose another 'axis'"

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        gamma, beta = ctx.weight("gamma"), ctx.optional_weight("beta")
        if 0 not in self.axis:
            return self.normalize(x, gamma.reshape(-1), beta and beta.reshape(-1))
        shape = (1,) * (4 - len(gamma.shape)) + gamma.shape  # a row spans the samples, and the weights do not
        y = combine("multiply", self.normalize(x, None, None), gamma.reshape(*shape))
        return combine("add", y, beta.reshape(*shape)) if beta else y

    def normalize(self, x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        """Bring the listed axes to the end, where they make a row, unless they lie there already."""
        order = Permute(tuple(sorted(range(4), key=lambda axis: axis in self.axis)))
        moves = not order.is_reshape(x.shape)
        rows = order(x) if moves else x
        width = math.prod(x.shape[axis] for axis in set(self.axis))
        y = LayerNorm(self.epsilon, self.centred)(rows.reshape(-1, width), gamma, beta).reshape(*rows.shape)
        return order.inverse()(y) if moves else y


@register("layer_normalization")
class LayerNormalization(_Normalization):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, with mean and biased variance over `axis`.

    Weights: `gamma`, `beta`, with the input's size on the listed axes other than 0.
    """

    centred = True

    axis: tuple[int, ...] = prop(min=0, max=3, doc="Compute the mean and the variance over these axes.")
    beta_initializer: Initializer = prop("zeros", doc="Select the initialiser of `beta`.")
    bias_decay: float = prop(0.0, min=0, doc="Apply weight decay: add this value times beta to its gradient.")

    def finalize(self, ctx: InitContext) -> None:
        super().finalize(ctx)
        ctx.request_weight("beta", self.weight_shape(ctx), self.beta_initializer, decay=self.bias_decay)


@register("rms_normalization")
class RmsNormalization(_Normalization):
    """y = gamma * x / sqrt(mean(x^2) + epsilon), with the mean over `axis`.

    One weight, `gamma`, with the input's size on the listed axes other than 0.
    """

    centred = False

    group_width: int | None = prop(
        None,
        min=1,
        doc="Normalize each group of this many columns, such as a head, separately. `gamma` has this size.",
    )
    disable_gamma: bool = prop(False, doc="Only normalize, without the weight `gamma`.")

    def finalize(self, ctx: InitContext) -> None:
        if not self.disable_gamma:
            super().finalize(ctx)
        elif 0 in self.axis:
            raise self.error("disable_gamma", "does not go with axis 0")
        else:
            self.weight_shape(ctx)  # checks `group_width`

    def weight_shape(self, ctx: InitContext) -> Shape:
        if self.group_width and (self.axis != (3,) or ctx.input.width % self.group_width):
            raise self.error(
                "group_width", f"must divide the width, {ctx.input.width}, and goes with axis 3 alone"
            )
        return (self.group_width,) if self.group_width else super().weight_shape(ctx)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        groups = x.reshape(*x.shape[:2], -1, self.group_width or x.shape[3])
        y = self.normalize(groups, None, None) if self.disable_gamma else super().forward(ctx, groups)
        return y.reshape(*x.shape)
