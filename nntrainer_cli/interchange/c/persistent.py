"""The front of an exported arena: the state block, and the other tensors that outlive a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import filterfalse

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.compiler.passes import build_schedule
from nntrainer_cli.interchange.c import guard, text
from nntrainer_cli.interchange.c.body import BODY_KEY, list_embedding_parts
from nntrainer_cli.interchange.c.targets import Platform
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Tensor
from nntrainer_cli.training.guard import configure_guard

#: Of `StateHeader` in library/plan.h.
HEADER_BYTES = 64


@dataclass(frozen=True)
class Persistent:
    """Where the tensors that outlive a step lie."""

    #: Those that training changes, in the order of the state block.
    state: list[Tensor]
    #: Those of the state that change with each part of a batch, such as moving statistics. They have a copy from
    #: the offset `backup` on, to go back to if a later part fails.
    early: list[Tensor]
    backup: int
    #: Those that never change.
    fixed: list[Tensor]
    #: Whether the weights come from a file. The fixed ones are then in the arena too, and else constants.
    from_file: bool
    offsets: Mapping[Buffer, int]
    constants: Mapping[Buffer, str]
    state_bytes: int
    control: int
    #: The offsets of the guard's state, which ends the state block, and of its record of the current batch.
    guard_state: int
    guard_batch: int
    #: The offset of the current batch's embeddings (body.py).
    embeddings: int


def place_persistent(
    compile_options: CompileOptions, schedules: Mapping[Key, Schedule], platform: Platform
) -> Persistent:
    """The state block has the same layout for guarded and plain updates, so either export loads the other's."""
    parameters = compile_options.parameters
    trains = any(schedule.training for schedule in schedules.values())
    guard_config = configure_guard(compile_options.model) if trains else None
    calls = [call for schedule in schedules.values() for call in schedule.calls]
    read = {tensor.buffer for call in calls for tensor in call.reads}
    changed = {tensor.buffer for call in calls for tensor in call.mutated}
    if compile_options.inference_layers:
        plain = build_schedule(replace(compile_options, inference_layers=False), *next(iter(schedules)))
        changed |= {tensor.buffer for call in plain.calls for tensor in call.mutated}
    tensors = [tensor for tensor in parameters.tensors.values() if tensor is not parameters.step]
    totals = [parameters.total(w) for w in parameters.trainable().values()] if parameters.accumulates else []
    tensors = list(filterfalse(set(totals).__contains__, tensors))
    state = [t for t in tensors if t.buffer in changed or t.buffer.kind == "optimizer"]
    fixed = [
        t for t in tensors if t.buffer not in changed and (t.buffer in read or t.buffer.kind == "weight")
    ]
    weight_bytes = sum(t.buffer.size_bytes for t in state + fixed if t.buffer.kind != "optimizer")
    from_file = weight_bytes > platform.built_in_bytes
    offsets, end = {}, HEADER_BYTES if trains else 0
    for tensor in state:
        offsets[tensor.buffer], end = end, end + aligned(tensor.buffer.size_bytes)
    guard_state = end
    end += guard.count_state_bytes(guard_config) if guard_config else 0
    state_bytes = guard_batch = end
    if guard_config and compile_options.inference_layers:
        end += guard.count_batch_bytes(guard_config, compile_options.model.settings.batch_size)
    embeddings, embedding_bytes = end, sum(list_embedding_parts(schedules.get(BODY_KEY)))
    end += aligned(compile_options.model.settings.batch_size * embedding_bytes)
    for tensor in (*totals, *(fixed if from_file else ())):
        offsets[tensor.buffer], end = end, end + aligned(tensor.buffer.size_bytes)
    parts = [call for (mode, _), each in schedules.items() if mode == "accumulate" for call in each.calls]
    changed_early = {tensor.buffer for call in parts for tensor in call.mutated}
    early, backup = [tensor for tensor in state if tensor.buffer in changed_early], end
    end += aligned(sum(tensor.buffer.size_bytes for tensor in early))
    offsets[parameters.step.buffer] = end
    constants = {t.buffer: f"w{n}_{text.identifier(t.buffer.name)}" for n, t in enumerate(state + fixed)}
    return Persistent(
        state,
        early,
        backup,
        fixed,
        from_file,
        offsets,
        constants,
        state_bytes,
        end,
        guard_state,
        guard_batch,
        embeddings,
    )
