"""The head of an autoencoder whose output is a score."""

from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.arithmetic import combine, mean_to
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.loss import Loss
from nntrainer_cli.ops.selection import Clip
from nntrainer_cli.ops.tensor import Tensor


@register("reconstruction_error")
class ReconstructionError(Layer):
    """The mean squared difference of a reconstruction and its target, as `1:1:1`. It is a sample's anomaly score.

    The loss is the score, unless the label is 1, which marks an anomaly. It is 0 for a normal sample, and -1 if that
    is not known. The target must not come from layers that train, or they would learn to make it constant.
    """

    arity = (2, 2)
    takes_label = True
    task_name = "anomaly"

    def finalize(self, ctx: InitContext) -> None:
        if (sizes := [dims.size for dims in ctx.inputs])[0] != sizes[1]:
            raise self.error(
                "input_layers", f"the reconstruction has {sizes[0]} values, but its target {sizes[1]}"
            )

    def forward(self, ctx: RunContext, reconstruction: Tensor, target: Tensor) -> Tensor:
        shape = (target.shape[0], 1, 1, 1)
        errors = combine("subtract", *(each.reshape(*shape[:3], -1) for each in (reconstruction, target)))
        scores = mean_to(combine("multiply", errors, errors), shape)
        is_counted = Clip(0.0, 1.0)(Affine(-1.0, 1.0)(ctx.label(shape)))
        ctx.add_loss(Loss("mae")(combine("multiply", scores, is_counted), Affine(0.0)(is_counted), None))
        return scores
