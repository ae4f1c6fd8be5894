"""Optimizer steps."""

import math
from typing import Any

from nntrainer_cli.engines.gpu.routines import divide_up, for_each, implements
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.update import Accumulate, AdamUpdate, SgdUpdate


def rule_arguments(
    kernel: SgdUpdate | AdamUpdate, step: Tensor, first: Tensor | None, second: Tensor | None = None
) -> dict[str, Any]:
    """What GIVEN_RULE reads. Momentum takes the place of the first beta."""
    adam = kernel if isinstance(kernel, AdamUpdate) else AdamUpdate(kernel.decay, kernel.momentum, 0, 0)
    numbers = {"decay": adam.decay, "epsilon": adam.epsilon, "decoupled_decay": adam.decoupled_decay}
    for number, beta in enumerate((adam.beta1, adam.beta2), 1):
        logarithm = math.log(beta) if beta > 0 else -math.inf
        numbers |= {f"beta{number}": beta, f"rest{number}": 1 - beta, f"log_beta{number}": logarithm}
    tensors = {"step": step, "first": first, "second": second}
    floats = {name: float(value) for name, value in numbers.items()}
    return {"ADAM": adam is kernel, "torch_ref": adam.torch_ref, **floats, **tensors}


@implements(SgdUpdate, AdamUpdate)
def _update(device: Device, kernel: SgdUpdate | AdamUpdate, gradient: Tensor, *others: Any) -> Launch:
    factor, step, weight, *state = others
    arguments = {"gradient": gradient, "factor": factor, "weight": weight} | rule_arguments(
        kernel, step, *state
    )
    return for_each(device, divide_up(weight.size, 4), "update.update", count=weight.size, **arguments)


@implements(Accumulate)
def _accumulate(device: Device, kernel: Accumulate, x: Tensor, step: Tensor, total: Tensor) -> Launch:
    return for_each(device, x.size, "update.accumulate", count=x.size, x=x, step=step, total=total)
