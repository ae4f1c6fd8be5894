"""In a plan that does not train, a weight matrix is stored in the order in which the matmul reads it.

That order is in "panels": the first few columns, row by row, then the next few. It takes no more memory, saves a copy
at each use, and changes no bit of a result. Only the weights' uses decide it, so it is the same for any batch size.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer


def _axis_of(call: Call) -> int | None:
    """A call in another type runs its kernel's NumPy body, which knows no panels."""
    return call.kernel.panel_axis if call.is_float32 else None


def choose_panels(schedules: Iterable[Schedule], options: CompileOptions) -> None:
    """Store in panels each weight that has several whole ones, and whose readers all take them."""
    parameters, columns = options.parameters, options.engine.panel_columns
    requested: defaultdict[Buffer, set[int | None]] = defaultdict(set)
    for call in (call for schedule in schedules for call in schedule.calls):
        for position, x in enumerate(call.inputs):
            if x and x.buffer.kind == "weight":
                whole = position == 1 and x == parameters.tensors[x.buffer.name]
                requested[x.buffer].add(_axis_of(call) if whole else None)
    for buffer, axes in requested.items():
        axis = axes.pop() if len(axes) == 1 else None
        if axis is None:
            continue
        width = parameters.tensors[buffer.name].shape[axis]
        if width > columns and width % columns == 0:
            parameters.store_in_panels(buffer.name, axis, columns)


def read_panels(schedule: Schedule, options: CompileOptions) -> None:
    """Let kernels take the panels themselves, in place of the matrix that the trace makes from them."""
    tensors, panelled = options.parameters.tensors, options.parameters.panelled
    stored = {tensors[name].buffer: name for name in panelled}
    matrices = {
        call.outputs[0].buffer: stored[x.buffer]
        for call in schedule.calls
        for x in call.reads
        if x.buffer in stored
    }
    for call in schedule.calls:
        if _axis_of(call) is None or not (name := matrices.get(call.inputs[1].buffer)):
            continue
        shape, _, axis = panelled[name]
        if (call.inputs[1].shape, call.kernel.panel_axis) == (shape, axis):
            call.kernel = replace(call.kernel, panel=options.engine.panel_columns)  # type: ignore[type-var]
            call.inputs = (call.inputs[0], tensors[name].reshape(*shape), *call.inputs[2:])
