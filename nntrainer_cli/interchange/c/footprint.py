"""The RAM and the flash memory that a C export will take, from the model file alone."""

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.interchange.c.arena import plan_arena
from nntrainer_cli.interchange.c.summary import count_ram_bytes
from nntrainer_cli.interchange.c.targets import platform_of
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.memory.planners import DEFAULT_PLANNER
from nntrainer_cli.training.guard import select_guard

#: Bounds on the library as `arm-none-eabi-gcc -Os` builds it for a Cortex-M4: its fixed part, a kernel's code, the
#: table entry of a call, and the constants that encode one input value of a table's row.
_LIBRARY_BYTES, _ROUTINE_BYTES, _CALL_BYTES, _TABLE_VALUE_BYTES = 14 << 10, 1280, 80, 64


def predict_footprint(model: CompiledModel, target: str, inference_only: bool) -> tuple[int, int]:
    """Return the RAM that the export of the trained `model` reports, and a bound on its weights and code."""
    platform, trains = platform_of(target, None), not (inference_only or model.why_untrainable())
    planner = DEFAULT_PLANNER if model.settings.memory_optimization else "basic"
    is_guarded = trains and select_guard(model, True) is not None
    arena = plan_arena(model, platform, trains, is_guarded, MemoryOptions(planner=planner), "model")
    buffers = (tensor.buffer for tensor in arena.persistent.state + arena.persistent.fixed)
    weight_bytes = sum(buffer.size_bytes for buffer in buffers if buffer.kind != "optimizer")
    call_count = sum(map(len, arena.tables.values()))
    code_bytes = _LIBRARY_BYTES + _ROUTINE_BYTES * len(arena.routines()) + _CALL_BYTES * call_count
    if getattr(section := model.data.training_section, "features", None):
        value_count = sum(dims.size for dims in model.signature.inputs.values()) // getattr(
            section, "window", 1
        )
        code_bytes += _TABLE_VALUE_BYTES * value_count
    return count_ram_bytes(arena.size_bytes, platform), weight_bytes + code_bytes
