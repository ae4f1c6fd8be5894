"""A plug-in with a layer, a loss with kernels of its own, and an optimizer.

nntrainer train examples/plugin.ini --plugin examples/plugin.py
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nntrainer_cli import plugin
from nntrainer_cli.plugin import Array, Call, Gradients, InitContext, RunContext, Spec, Tensor, prop


@plugin.register("prelu")
class ParametricRelu(plugin.Layer):
    """y = x where x > 0, else slope * x. Made of existing kernels, so its gradient is derived."""

    shared_slope: bool = prop(False, doc="One slope for all columns, instead of one for each.")

    def finalize(self, ctx: InitContext) -> None:
        ctx.request_weight("slope", (1 if self.shared_slope else ctx.input.width,), "zeros")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        positive = plugin.activate(x, "relu")
        negative = plugin.combine("subtract", x, positive)
        slope = ctx.weight("slope").reshape(1, 1, 1, -1)
        return plugin.combine("add", positive, plugin.combine("multiply", negative, slope))


@dataclass(frozen=True)
class HuberSum(plugin.Kernel):
    """The sum of e^2 / 2 over the errors e up to delta, and of delta * (|e| - delta / 2) over the others."""

    delta: float
    batch_sums = (0,)  # output 0 is a sum over samples, so a batch may be split over processes

    def outputs(self, x: Tensor, label: Tensor) -> list[Spec]:
        return [plugin.SCALAR]

    def run(self, x: Array, label: Array, total: Array) -> None:
        total[0] = 0
        for xs, labels in plugin.blocks(x, label):  # keeps NumPy's temporaries small
            error = np.abs(xs - labels)
            inner = np.minimum(error, self.delta)
            total += np.sum(inner * (error - inner / 2), dtype=np.float64)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [HuberGradient(self.delta)(*call.inputs, dtotal)]


@dataclass(frozen=True)
class HuberGradient(plugin.Kernel):
    delta: float
    in_place = ((0, 0),)  # the planner may put output 0 where input 0 is

    def run(self, x: Array, label: Array, dtotal: Array, dx: Array) -> None:
        np.subtract(x, label, out=dx)
        np.clip(dx, -self.delta, self.delta, out=dx)
        dx *= dtotal.item()


@plugin.register("huber")
class HuberLoss(plugin.Layer):
    """The mean Huber loss. The output is the input."""

    takes_label = True
    delta: float = prop(1.0, above=0, doc="The error at which the square turns into a line.")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        ctx.add_loss(HuberSum(self.delta)(x, ctx.label(x.shape)), divisor=x.size // x.shape[0])
        return x

    def classifies(self, input_activation: str, output: plugin.Dims) -> bool:
        return input_activation == "softmax"


@dataclass(frozen=True)
class SignumUpdate(plugin.Update):
    momentum: float
    mutates = (3, 4)  # the weight and its average

    def run(self, gradient: Array, factor: Array | None, step: Array, weight: Array, average: Array) -> None:
        rate = float(step[plugin.Step.LEARNING_RATE])
        for gradients, weights, averages in plugin.blocks(gradient, weight, average):
            averages += (1 - self.momentum) * (self.effective(gradients, factor, weights) - averages)
            weights -= rate * np.sign(averages)


@plugin.register_optimizer("signum")
class Signum(plugin.Optimizer):
    """Moves each weight by the learning rate, against the sign of a moving average of its gradient."""

    momentum: float = prop(0.9, min=0, below=1, doc="The share of the average that a step keeps.")

    @property
    def slots(self) -> Sequence[str]:
        return ("average",)

    def update(
        self, decay: float, gradient: Tensor, factor: Tensor | None, step: Tensor, *tensors: Tensor
    ) -> None:
        SignumUpdate(decay, self.momentum).emit(gradient, factor, step, *tensors)
