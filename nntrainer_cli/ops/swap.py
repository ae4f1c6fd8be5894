"""Moving tensors between the arena and storage. A transfer starts in one call and is awaited in a later one."""

from dataclasses import dataclass

from nntrainer_cli.ops.kernel import KernelWithoutOutputs


@dataclass(frozen=True)
class Transfer(KernelWithoutOutputs):
    """These have no NumPy body: a run binds them to its storage. `slot` names the place there."""

    slot: str
    has_effect = True


@dataclass(frozen=True)
class SwapIn(Transfer):
    """Start reading the slot into the output. With `parts`, the input is the indices of a `Selection`."""

    parts: range | None = None


class SwapOut(Transfer):
    """Start writing the input to the slot."""


class Await(Transfer):
    """Wait until the transfer of the input has ended. Reading it here keeps its memory reserved until then."""
