"""Batch normalisation."""

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.graph.weight import Initializer, default_fans
from nntrainer_cli.ops.batch_norm import Moments, Normalize, StoredMoments, UpdateMoving
from nntrainer_cli.ops.tensor import Tensor


@register("batch_normalization")
class BatchNormalization(Layer):
    """y = gamma * (x - mean) / sqrt(variance + epsilon) + beta, with statistics over all axes but one.

    Weights: `moving_mean`, `moving_variance`, `gamma`, `beta`. Training uses the batch's mean and biased
    variance and moves the stored ones towards them; inference and a frozen layer use the stored ones.
    """

    epsilon: float = prop(0.001, above=0, doc="Add this value to the variance.")
    momentum: float = prop(
        0.99, above=0, below=1, doc="Keep this fraction of the running statistics in each step."
    )
    axis: int | None = prop(
        None,
        min=0,
        max=3,
        doc="Compute separate statistics along this axis. The default is 1 if the input has several channels, "
        "and otherwise 3.",
    )
    update_statistics: bool = prop(
        False, doc="Use and store the statistics of each batch even if the layer is frozen."
    )
    moving_mean_initializer: Initializer = prop("zeros", doc="Select the initialiser of `moving_mean`.")
    moving_variance_initializer: Initializer = prop(
        "ones", doc="Select the initialiser of `moving_variance`."
    )
    gamma_initializer: Initializer = prop("ones", doc="Select the initialiser of `gamma`.")
    beta_initializer: Initializer = prop("zeros", doc="Select the initialiser of `beta`.")
    weight_decay: float = prop(
        0.0, min=0, doc="Apply weight decay: add this value times gamma to its gradient."
    )
    bias_decay: float = prop(0.0, min=0, doc="Apply weight decay: add this value times beta to its gradient.")

    def kept_axis(self, channels: int) -> int:
        return self.axis or (1 if channels > 1 else 3)

    def finalize(self, ctx: InitContext) -> None:
        if self.axis == 0:
            raise self.error("axis", "weights cannot depend on the batch size; expected 1, 2 or 3")
        axis = self.kept_axis(ctx.input.channel)
        shape = (ctx.input[axis - 1],)
        fans = default_fans(shape + (1,) * (3 - axis))
        ctx.request_weight("moving_mean", shape, self.moving_mean_initializer, trainable=False, fans=fans)
        ctx.request_weight(
            "moving_variance", shape, self.moving_variance_initializer, trainable=False, fans=fans
        )
        ctx.request_weight("gamma", shape, self.gamma_initializer, decay=self.weight_decay, fans=fans)
        ctx.request_weight("beta", shape, self.beta_initializer, decay=self.bias_decay, fans=fans)

    def obstacle(self, inputs: tuple[Dims, ...], samples: int) -> str | None:
        values = samples * inputs[0].size // inputs[0][self.kept_axis(inputs[0].channel) - 1]
        if values > 1 or not (self.trainable or self.update_statistics):
            return None
        return (
            "normalises over one value in a batch of 1, so its output does not depend on its input; "
            "raise 'batch_size' (or 'micro_batch'), freeze it, or use layer_normalization"
        )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        axis = self.kept_axis(x.shape[1])
        moving = ctx.weight("moving_mean"), ctx.weight("moving_variance")
        of_batch = ctx.training and (self.trainable or self.update_statistics)
        moments = Moments(axis)(x) if of_batch else StoredMoments()(*moving)
        if of_batch:
            ctx.after_step(UpdateMoving(self.momentum), moments, *moving)
        return Normalize(axis, self.epsilon, of_batch)(x, moments, ctx.weight("gamma"), ctx.weight("beta"))
