"""Image layers without weights."""

from typing import Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Pair
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.image import upsample
from nntrainer_cli.ops.tensor import Tensor


@register("upsample2d")
class Upsample2d(Layer):
    """Multiplies the height and the width by whole factors."""

    upsample: Literal["nearest", "bilinear"] = prop(
        doc="Select the interpolation method. `nearest` repeats pixels; "
        "`bilinear` is PyTorch's with `align_corners=False`."
    )
    kernel_size: Pair = prop(min=1, doc="Set the scale factors of the height and the width.")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return upsample(x, self.kernel_size, bilinear=self.upsample == "bilinear")


@register("channel_shuffle")
class ChannelShuffle(WeightedLayer):
    """Interleaves groups of channels: 6 in 2 groups become 0 3 1 4 2 5. Weight keys have no effect."""

    split_number: int = prop(min=1, doc="Set the number of groups.")

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel % self.split_number:
            raise self.error("split_number", f"must divide the {ctx.input.channel} channels of {ctx.input}")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        groups = x.reshape(x.shape[0], self.split_number, x.shape[1] // self.split_number, -1)
        return Permute((0, 2, 1, 3))(groups).reshape(*x.shape)
