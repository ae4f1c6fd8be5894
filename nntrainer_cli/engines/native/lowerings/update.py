"""Optimizer steps."""

from typing import Any

from nntrainer_cli.engines.native import bf16
from nntrainer_cli.engines.native.lowerings.dense import matmul_arguments
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.fused import UpdateFromMatMul
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.update import Accumulate, AdamUpdate, SgdUpdate

RULES = ("sgd", "adam")  # as in csrc/update.c


def _rule_arguments(
    kernel: SgdUpdate | AdamUpdate, step: Tensor, weight: Tensor, first: Any, second: Any = None
) -> dict[str, Any]:
    shared = {"decay": kernel.decay, "step": step, "weight": weight, "first": first}
    if isinstance(kernel, SgdUpdate):
        return {**shared, "rule": RULES.index("sgd"), "beta1": kernel.momentum}
    names = ("beta1", "beta2", "epsilon", "torch_ref", "decoupled_decay")
    settings = {name: getattr(kernel, name) for name in names}
    return {**shared, "rule": RULES.index("adam"), "second": second, **settings}


@implements(SgdUpdate, AdamUpdate)
def _update(kernel: SgdUpdate | AdamUpdate, gradient: Tensor, factor: Tensor | None, *others: Any) -> Launch:
    return Launch(
        "update", count=gradient.size, gradient=gradient, factor=factor, **_rule_arguments(kernel, *others)
    )


@implements(UpdateFromMatMul)
def _update_from_matmul(kernel: UpdateFromMatMul, a: Tensor, b: Tensor, *others: Any) -> list[Launch]:
    arguments = matmul_arguments(kernel.matmul, a, b) | _rule_arguments(kernel.update, *others)
    launch = Launch("update_from_matmul", **arguments)
    return bf16.on_rounded_copies(launch, "a", "b") if kernel.matmul.bf16 else [launch]


add_routine(Accumulate, "accumulate", "x step y[count]")
