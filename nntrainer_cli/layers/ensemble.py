"""The layer that joins the members of an ensemble."""

from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import MANY, Layer, register
from nntrainer_cli.ops.arithmetic import combine, mean_to
from nntrainer_cli.ops.shape import concat
from nntrainer_cli.ops.tensor import Tensor


@register("ensemble")
class Ensemble(Layer):
    """The mean of the inputs, each multiplied by its coefficient.

    Weights, which start at 1 and never train: `coefficients` [inputs], and `validation_coefficients` [inputs], which
    replace them when `eval` scores the validation split. `tune` sets those to 0 for members that trained on that split.
    """

    arity = (2, MANY)

    def finalize(self, ctx: InitContext) -> None:
        if len(set(ctx.inputs)) > 1:
            raise self.error(
                "input_layers", f"expected equal shapes, not {', '.join(map(str, dict.fromkeys(ctx.inputs)))}"
            )
        for role in ("coefficients", "validation_coefficients"):
            ctx.request_weight(role, (len(ctx.inputs),), "ones", trainable=False)

    def forward(self, ctx: RunContext, *inputs: Tensor) -> Tensor:
        shape = inputs[0].shape
        stacked = concat([x.reshape(shape[0], 1, 1, -1) for x in inputs], 2)
        weighted = combine("multiply", stacked, ctx.weight("coefficients").reshape(1, 1, -1, 1))
        return mean_to(weighted, (shape[0], 1, 1, stacked.shape[3])).reshape(*shape)
