"""The [Optimizer] section. An optimizer is a list of state tensors and the update of one weight."""

from collections.abc import Sequence
from typing import ClassVar

from nntrainer_cli.config.properties import Configurable, prop
from nntrainer_cli.config.registry import Registry
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.update import AdamUpdate, SgdUpdate


class Optimizer(Configurable):
    #: Whether layers' `weight_decay` and `bias_decay` are added to the gradient.
    applies_layer_decay: ClassVar[bool] = True

    learning_rate: float = prop(
        0.001, min=0, doc="Set the learning rate. A [LearningRateScheduler] section overrides it."
    )
    decay_rate: float | None = prop(
        None,
        above=0,
        doc="Decay the learning rate exponentially, by this factor over `decay_steps` iterations.",
    )
    decay_steps: int | None = prop(
        None, min=1, doc="Set the number of iterations over which the learning rate decays by `decay_rate`."
    )
    warmup_steps: int = prop(
        0, min=0, doc="Warm up the learning rate over this many iterations, as in [LearningRateScheduler]."
    )

    @property
    def slots(self) -> Sequence[str]:
        """Names of the state tensors kept for each trainable weight. They have its shape and start at zero."""
        return ()

    def decay_of(self, weight: Weight) -> float:
        return weight.l2norm + (weight.decay if self.applies_layer_decay and weight.decay > 1e-8 else 0.0)

    def update(
        self, decay: float, gradient: Tensor, factor: Tensor | None, step: Tensor, *tensors: Tensor
    ) -> None:
        """Trace the update of `tensors`, the weight and then its slots: see `ops.update.Update`."""
        raise NotImplementedError


OPTIMIZERS: Registry[Optimizer] = Registry("optimizer")
register_optimizer = OPTIMIZERS.register


@register_optimizer("sgd")
class Sgd(Optimizer):
    """weight -= rate * g. With momentum, velocity = momentum * velocity + g takes the place of g."""

    learning_rate: float = prop(
        0.0001, min=0, doc="Set the learning rate. A [LearningRateScheduler] section overrides it."
    )
    momentum: float = prop(
        0.0,
        min=0,
        below=1,
        doc="Set the momentum factor, as PyTorch defines it. With 0, the optimizer keeps no state.",
    )

    @property
    def slots(self) -> Sequence[str]:
        return ("velocity",) if self.momentum else ()

    def update(
        self, decay: float, gradient: Tensor, factor: Tensor | None, step: Tensor, *tensors: Tensor
    ) -> None:
        velocity = tensors[1] if self.momentum else None
        SgdUpdate(decay, self.momentum).emit(gradient, factor, step, tensors[0], velocity)


@register_optimizer("adam")
class Adam(Optimizer):
    """Adam, in the form that Keras has."""

    beta1: float = prop(0.9, min=0, below=1, doc="Set the decay rate of the first moment estimate.")
    beta2: float = prop(0.999, min=0, below=1, doc="Set the decay rate of the second moment estimate.")
    epsilon: float = prop(1e-7, above=0, doc="Add this value to the square root of the second moment.")
    torch_ref: bool = prop(False, doc="Add epsilon after the bias correction, as PyTorch does.")

    @property
    def slots(self) -> Sequence[str]:
        return "m", "v"

    def kernel(self, decay: float) -> AdamUpdate:
        return AdamUpdate(decay, self.beta1, self.beta2, self.epsilon, self.torch_ref)

    def update(
        self, decay: float, gradient: Tensor, factor: Tensor | None, step: Tensor, *tensors: Tensor
    ) -> None:
        self.kernel(decay).emit(gradient, factor, step, *tensors)


@register_optimizer("adamw")
class AdamW(Adam):
    """Adam after weight *= 1 - rate * weight_decay, which takes the place of the layers' decay keys."""

    applies_layer_decay = False

    epsilon: float = prop(1e-8, above=0, doc="Add this value to the square root of the second moment.")
    torch_ref: bool = prop(False, doc="This key has no effect, as in NNTrainer.")
    weight_decay: float = prop(
        0.0, min=0, doc="Apply this decoupled weight decay to every trainable weight, including biases."
    )

    def kernel(self, decay: float) -> AdamUpdate:
        return AdamUpdate(decay, self.beta1, self.beta2, self.epsilon, decoupled_decay=self.weight_decay)
