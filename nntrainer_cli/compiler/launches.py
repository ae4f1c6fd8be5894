"""The last pass: the engine says how it carries out each call, and what scratch that takes."""

from collections.abc import Hashable

from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.engines.registry import Work
from nntrainer_cli.engines.target import PORTABLE
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.schedule import Schedule


def _is_comparable(kernel: Kernel) -> bool:
    """Whether equal kernels of this kind can stand in for each other.

    That is known only of our own. A plug-in's kernel may have state besides its fields, and a plug-in may give one of
    ours a list, which cannot be hashed.
    """
    try:
        hash(kernel)
    except TypeError:
        return False
    return type(kernel).__module__.startswith("nntrainer_cli.")


def _lower_call(call: Call, engine: Engine) -> Work:
    """Overlaps hold only for tasks that run in order, and only a microcontroller's arena is worth their search."""
    work = engine.work(call)
    if engine.target.instruction_set != PORTABLE:
        for launch in work.launches or ():
            launch.overlaps = ()
    return work


def choose_launches(schedule: Schedule, engine: Engine) -> None:
    """Give each call its launches and scratch. Equal calls share one kernel and its launches, which saves memory."""
    known: dict[Hashable, tuple[Kernel, Work]] = {}
    for call in schedule.calls:
        shapes = tuple(tensor and (tensor.shape, tensor.dtype) for tensor in (*call.inputs, *call.outputs))
        key = (call.kernel, shapes) if _is_comparable(call.kernel) else call
        if key not in known:
            known[key] = call.kernel, _lower_call(call, engine)
        call.kernel, (call.launches, specs) = known[key]
        if specs:
            with schedule.trace.at(call.layer, call.phase):
                label = f"{call.kernel.name}.scratch"
                call.scratch = tuple(schedule.trace.tensor(label, "scratch", spec) for spec in specs)
