"""Optimizer steps. Each reads the raw gradient and uses g = factor * gradient + decay * weight."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import KernelWithoutOutputs, Step
from nntrainer_cli.ops.tensor import Array


@dataclass(frozen=True)
class Update(KernelWithoutOutputs):
    """Inputs: gradient, factor (a float64 scalar, or None for 1), step, weight, then the optimizer's state."""

    decay: float

    def effective(self, gradient: Array, factor: Array | None, weight: Array) -> Any:
        if factor is not None:
            gradient = gradient * factor.item()
        return gradient + self.decay * weight if self.decay else gradient


@dataclass(frozen=True)
class SgdUpdate(Update):
    """weight -= rate * g; with a velocity, velocity = momentum * velocity + g stands in for g."""

    momentum: float = 0.0
    mutates = (3, 4)

    def run(
        self, gradient: Array, factor: Array | None, step: Array, weight: Array, velocity: Array | None
    ) -> None:
        rate = float(step[Step.LEARNING_RATE])
        for gradients, weights, velocities in blocks(gradient, weight, velocity):
            g = self.effective(gradients, factor, weights)
            if velocities is not None:
                velocities *= self.momentum
                velocities += g
                g = velocities
            weights -= rate * g


@dataclass(frozen=True)
class AdamUpdate(Update):
    """weight = weight * (1 - rate * decoupled_decay) - size * m / (sqrt(v) + epsilon).

    size = rate * sqrt(1 - beta2^t) / (1 - beta1^t). That is the Keras form; PyTorch's (`torch_ref`) is the
    same with epsilon multiplied by sqrt(1 - beta2^t).
    """

    beta1: float
    beta2: float
    epsilon: float
    torch_ref: bool = False
    decoupled_decay: float = 0.0
    mutates = (3, 4, 5)

    def run(
        self, gradient: Array, factor: Array | None, step: Array, weight: Array, m: Array, v: Array
    ) -> None:
        rate, t = float(step[Step.LEARNING_RATE]), float(step[Step.ITERATION]) + 1
        correction = math.sqrt(1 - self.beta2**t)
        size = rate * correction / (1 - self.beta1**t)
        epsilon = self.epsilon * correction if self.torch_ref else self.epsilon
        for gradients, weights, ms, vs in blocks(gradient, weight, m, v):
            g = self.effective(gradients, factor, weights)
            ms[...] = self.beta1 * ms + (1 - self.beta1) * g
            vs[...] = self.beta2 * vs + (1 - self.beta2) * g * g
            if self.decoupled_decay:
                weights *= 1 - rate * self.decoupled_decay
            weights -= size * ms / (np.sqrt(vs) + epsilon)


@dataclass(frozen=True)
class Accumulate(KernelWithoutOutputs):
    """total += gradient, starting afresh with the first part of a batch."""

    mutates = (2,)
    needs_batch_totals = True

    def run(self, gradient: Array, step: Array, total: Array) -> None:
        if step[Step.FIRST_PART]:
            np.copyto(total, gradient)
        else:
            total += gradient
