"""Kernels that span the processes which share a batch."""

from dataclasses import dataclass

from nntrainer_cli.ops.kernel import Kernel


@dataclass(frozen=True)
class AllReduce(Kernel):
    """y = the sum of every process's x. It has no NumPy body: a run binds it to its group of processes.

    All must reach the call, so it is never dropped, moved or replayed.
    """

    in_place = ((0, 0),)
    has_effect = True
    differentiable = False
