"""Augmentation and scaling inside the model."""

from typing import Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.preprocess import RandomFlip, RandomShift, unit_length
from nntrainer_cli.ops.tensor import Tensor


@register("preprocess_flip")
class Flip(Layer):
    """In training, mirrors each sample along each permitted axis with probability one half."""

    moves_pixels = True
    flip_direction: Literal["horizontal", "vertical", "horizontal_and_vertical"] = prop(
        "horizontal_and_vertical",
        doc="Select the axis to mirror: `horizontal` is the width, and `vertical` is the height.",
    )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if not ctx.training:
            return x
        vertical, horizontal = self.flip_direction != "horizontal", self.flip_direction != "vertical"
        return RandomFlip(vertical, horizontal, ctx.noise())(x, ctx.step)


@register("preprocess_translate")
class Translate(Layer):
    """In training, moves each sample by a random integer offset in pixels, reflecting it at the borders."""

    moves_pixels = True
    random_translate: float = prop(
        doc="Set the maximum shift, as a fraction of the height and of the width. The sign is ignored."
    )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        fraction = abs(self.random_translate)
        return RandomShift(fraction, ctx.noise())(x, ctx.step) if ctx.training and fraction >= 1e-5 else x


@register("preprocess_l2norm")
class L2Norm(Layer):
    """y = x / (norm(x) + epsilon) for each `1:1:W` sample, in training and inference."""

    epsilon: float = prop(0.001, min=0, doc="Add this value to the norm.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error("input_layers", f"the input is {ctx.input}; expected 1:1:W, so flatten it first")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return unit_length(x, self.epsilon)
