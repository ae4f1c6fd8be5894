"""An ensemble whose members share their matrices, as in TabM. Each member is a row of a `1:members:W` tensor."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.arithmetic import combine, mean_to
from nntrainer_cli.ops.tensor import Tensor


def _require_one_channel(layer: Layer, ctx: InitContext) -> None:
    if ctx.input.channel != 1:
        raise layer.error("input_layers", f"the input is {ctx.input}; expected 1:H:W, so flatten it first")


@register("member_scale")
class MemberScale(Layer):
    """y[k] = scale[k] * x[k] for each member k of an ensemble. An input of one row serves all members.

    Weight: `scale` [members, width], which starts standard normal, so that the members differ. Dense layers after it
    apply one matrix to all rows.
    """

    members: int | None = prop(
        None, min=1, max=1024, doc="Set the number of members. The default is the height of the input."
    )

    def finalize(self, ctx: InitContext) -> None:
        _require_one_channel(self, ctx)
        _, height, width = ctx.input
        if self.members and height not in (1, self.members):
            raise self.error("members", f"the input is {ctx.input}; expected a height of 1 or {self.members}")
        ctx.request_weight("scale", (self.members or height, width), "lecun_normal", fans=(1, 1))

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        scale = ctx.weight("scale")
        return combine("multiply", x, scale.reshape(1, 1, *scale.shape))


@register("member_mean")
class MemberMean(Layer):
    """The mean of the members of an ensemble, from `1:members:W` to `1:1:W`.

    In training, the layers after it run on each member instead, and each loss is the mean of the members' losses. A
    dense layer after it therefore averages the members' logits in inference.
    """

    def finalize(self, ctx: InitContext) -> None:
        _require_one_channel(self, ctx)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if ctx.training and ctx.text_count == 1 and not ctx.tokens:
            return x.reshape(-1, 1, 1, x.shape[3])  # See `graph.members`.
        return mean_to(x, (x.shape[0], 1, 1, x.shape[3]))
