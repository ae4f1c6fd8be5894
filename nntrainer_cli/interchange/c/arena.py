"""The one arena of an exported model, and the calls that run in it.

In order: the state block, the other tensors that outlive a step, the library's own few values, the tensors of a
step, and the bound arguments of the calls.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import CompileOptions, Mode
from nntrainer_cli.compiler.passes import build_schedule
from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.native import library
from nntrainer_cli.errors import BudgetError, InputError
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.interchange.c.body import BODY_KEY, split_body
from nntrainer_cli.interchange.c.calls import (
    FILL,
    FILL_ARGUMENTS,
    FILL_BYTES,
    Entry,
    Offset,
    Placed,
    Value,
    convert_argument,
    create_fill,
    merged,
)
from nntrainer_cli.interchange.c.codes import (
    Boundary,
    Codes,
    strip_input_conversions,
    strip_output_conversions,
)
from nntrainer_cli.interchange.c.compaction import limit_drift
from nntrainer_cli.interchange.c.persistent import Persistent, place_persistent
from nntrainer_cli.interchange.c.targets import Platform
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.layout import Layout
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_compile_options
from nntrainer_cli.memory.search import LayoutSearch
from nntrainer_cli.memory.tensor_pool import Placement, UnlikeError, place
from nntrainer_cli.memory.verifier import verify
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.system.memory_estimate import MemoryEstimate

#: Of `Control` in library/plan.h.
CONTROL_BYTES = 128
#: A text runs at the next power of two from this one on.
FEWEST_TOKENS = 16
_ATTEMPTS = 4


def workload_of(
    model: CompiledModel, trains: bool, is_guarded: bool, batch_size: int | None = None
) -> Workload:
    """Training on any part of a batch, as `train` plans it, and predicting one sample. The guard scores one too."""
    if not trains:
        return Workload(("infer",), 1, 1)
    workload = plain_workload(model, "train", batch_size=batch_size)
    if workload.tokens:
        return workload
    return replace(
        workload,
        smaller_batches=1,
        unlike=(("infer", 1), ("score", 1)) if is_guarded else (("infer", 1),),
        dense_labels=model.signature.class_labels,
        inference_layers=is_guarded,
    )


class ExportedArena:
    """`boundary` is that of the schedule that predicts."""

    def __init__(
        self, plan: Plan, persistent: Persistent, boundary: Boundary, platform: Platform, prefix: str
    ) -> None:
        self.boundary = boundary
        self.plan, self.persistent, self._platform, self._prefix = plan, persistent, platform, prefix
        self._library = library.load(platform.target.instruction_set)
        self._start = persistent.control + CONTROL_BYTES
        self._end = self._start + plan.layout.transient_bytes
        self._bound_bytes: dict[Mode, int] = {}
        self.tables: dict[Mode, list[Entry]] = {
            mode: merged(self._each_size(mode, rows)) for mode, rows in plan.schedules
        }

    @property
    def size_bytes(self) -> int:
        return max(offset + size_bytes for offset, size_bytes in self.bound.values())

    @cached_property
    def bound(self) -> dict[Mode, tuple[int, int]]:
        """The offset and the size of the room for each schedule's bound arguments."""
        capacities, offset = {}, self._end
        for mode, size_bytes in self._bound_bytes.items():
            capacities[mode] = offset, aligned(size_bytes)
            offset += 0 if self._platform.is_portable else aligned(size_bytes)
        return capacities

    def kernel_files(self) -> set[str]:
        routines = self.routines() - {FILL}
        if self.plan.compile_options.int8:
            routines.add("quantize")  # The library includes its header.
        return {self._library.describe(routine)[0] for routine in routines}

    def routines(self) -> set[str]:
        return {entry.first.routine for entries in self.tables.values() for entry in entries}

    def schedule(self, mode: Mode) -> Schedule:
        return self._full(mode).schedule

    def place(self, mode: Mode, tensor: Tensor) -> Value:
        """Of an input buffer or a result. It is the same for any number of samples."""
        return self._place(tensor, self._full(mode), self._start)

    def _full(self, mode: Mode) -> Placement:
        return self.plan.placement(*next(key for key in self.plan.schedules if key[0] == mode))

    def _place(self, tensor: Tensor, placement: Placement, start: int) -> Value:
        buffer = tensor.buffer
        if buffer in self.persistent.offsets:
            return Offset(self.persistent.offsets[buffer])
        if buffer.persistent:
            return f"{self._prefix}_{self.persistent.constants[buffer]}"
        self._end = max(self._end, start + placement.offsets[buffer] + aligned(buffer.size_bytes))
        return Offset(start + placement.offsets[buffer])

    def _each_size(self, mode: Mode, maximum: int) -> Iterator[tuple[int, dict[tuple[int, int], Placed]]]:
        sizes: list[int] | range = range(1, maximum)
        if self.plan.workload.tokens:
            sizes = [FEWEST_TOKENS << power for power in range(20) if FEWEST_TOKENS << power < maximum]
        for rows in (*sizes, maximum):
            try:
                launches = self._launches(self.plan.placement(mode, rows), self._start)
            except UnlikeError:
                launches = self._launches_apart(mode, rows)
            needs = [self._argument_bytes(launch.routine) for launch in launches.values()]
            needed_bytes = max(needs, default=0) if self._platform.is_portable else sum(needs)
            self._bound_bytes[mode] = max(self._bound_bytes.get(mode, 0), needed_bytes)
            yield max(rows, 1), launches

    def _argument_bytes(self, routine: str) -> int:
        return FILL_BYTES if routine == FILL else -(-self._library.describe(routine)[1] // 16) * 16

    def _launches(self, placement: Placement, start: int) -> dict[tuple[int, int], Placed]:
        placed = {}
        for position, call in enumerate(placement.schedule.calls):
            for index, (offset, size_bytes) in enumerate(placement.zeroed.get(position, ())):
                zeros = create_fill(call.layer, call.phase, size_bytes, None, Offset(start + offset))
                placed[position, -1 - index] = zeros
            places = [self._place(tensor, placement, start) if tensor else None for tensor in call.operands]
            has_scratch = bool(call.scratch) and call.scratch[-1].dtype == np.uint8
            scratch = (int(places[-1] or 0), call.scratch[-1].size) if has_scratch else (0, 0)
            for index, launch in enumerate(call.launches or ()):
                arguments = self._order_arguments(launch, places)
                placed[position, index] = Placed(
                    call.layer, call.phase, launch.routine, arguments, *scratch, launch.error
                )
        return placed

    def _order_arguments(
        self, launch: Launch, places: Sequence[Value | None]
    ) -> list[tuple[str, Value | None]]:
        """Return the arguments as the routine's BIND takes them, with each tensor replaced by its entry of `places`."""
        order: Sequence[tuple[str, str]] = FILL_ARGUMENTS
        if launch.routine != FILL:
            order = self._library.list_arguments(
                launch.routine, self._platform.target.threads, launch.arguments
            )
        values = launch.arguments_over(places)
        return [(name, convert_argument(values.get(name), kind)) for name, kind in order]

    def _launches_apart(self, mode: Mode, rows: int) -> dict[tuple[int, int], Placed]:
        """A smaller batch with other calls runs behind the full one's tensors, between copies from and to those."""
        schedule = build_schedule(self.plan.compile_options, mode, rows)
        _require_compiled(self.plan.model, [schedule])
        pool = place(schedule, self.plan.memory_options.planner)
        start = self._start + self.plan.layout.transient_bytes
        own, full = Placement(pool, schedule, pool.offsets_by_buffer()), self.schedule(mode)
        placed = self._launches(own, start)

        def create_copy(tensor: Tensor, source: Value, target: Value) -> Placed:
            return create_fill("", "forward", tensor.buffer.size_bytes, source, target)

        for index, (full_input, x) in enumerate(zip(full.input_buffers, schedule.input_buffers, strict=True)):
            placed[-1, index] = create_copy(x, self.place(mode, full_input), self._place(x, own, start))
        for index, (name, y) in enumerate(schedule.results.items()):
            copy = create_copy(y, self._place(y, own, start), self.place(mode, full.results[name]))
            placed[len(schedule.calls), index] = copy
        return placed


def _require_compiled(model: CompiledModel, schedules: Iterable[Schedule]) -> None:
    """Reject the model if any call has no C routine, with a line for each such layer."""
    reasons: dict[str, str] = {}
    for call in (call for schedule in schedules for call in schedule.calls if call.launches is None):
        cause = f"its kernel {call.kernel.name} has only a NumPy body, so it cannot be exported as C"
        if call.kernel.mutates and call.phase == "apply" and model.optimizer:
            reasons.setdefault("", model.optimizer.about("type", cause))
        elif node := model.graph.by_name.get(call.layer):
            reasons.setdefault(node.name, node.layer.about("type", f"the layer '{node.name}': {cause}"))
        else:
            reasons.setdefault(call.layer, f"{model.file.path}: {cause}")
    if reasons:
        raise InputError("\n  ".join(reasons.values()))


def _prepare_prediction(compile_options: CompileOptions, schedule: Schedule | None, planner: str) -> Boundary:
    """Let the schedule that predicts reuse the memory of its inputs, and leave their conversion to the library."""
    if schedule is None:
        return Boundary([], [])
    schedule.preserves_inputs = False
    if not compile_options.int8:
        return Boundary([None] * len(schedule.input_buffers), [None] * len(schedule.results))
    model = compile_options.model
    output_dims = [dims for node in model.graph.outputs for dims in node.output_dims]
    inputs = strip_input_conversions(schedule, list(model.signature.inputs.values()))
    outputs = strip_output_conversions(schedule, output_dims)
    limit_drift(schedule, planner)
    return Boundary(inputs, outputs)


def _prepare_body(model: CompiledModel, body: Schedule, planner: str) -> list[Codes | None]:
    """The same for the body of a model that trains. Return the codes of its inputs."""
    body.preserves_inputs = False
    del body.input_buffers[len(model.signature.inputs) :]
    inputs = strip_input_conversions(body, list(model.signature.inputs.values()))
    limit_drift(body, planner)
    return inputs


def plan_arena(
    model: CompiledModel,
    platform: Platform,
    trains: bool,
    is_guarded: bool,
    memory_options: MemoryOptions,
    prefix: str,
    sources: Mapping[str, WeightSource] | None = None,
) -> ExportedArena:
    """The budget bounds the whole arena. Only the tensors of a step can give way, by being recomputed.

    With the `sources` of an int8 model's weights, its schedules are specialized for their values.
    """
    workload = workload_of(model, trains, is_guarded)
    compile_options = replace(make_compile_options(model, workload, platform.target), sources=sources)
    compile_options, workload = split_body(compile_options, workload)
    schedules = {key: build_schedule(compile_options, *key) for key in workload.planned()}
    _require_compiled(model, schedules.values())
    if sources:
        calls = [call for schedule in schedules.values() for call in schedule.calls]
        compile_options.parameters.drop_unread_derived({x.buffer for call in calls for x in call.reads})
    boundary = _prepare_prediction(compile_options, schedules.get(("infer", 1)), memory_options.planner)
    if body := schedules.get(BODY_KEY):
        boundary = boundary._replace(body_inputs=_prepare_body(model, body, memory_options.planner))
    persistent = place_persistent(compile_options, schedules, platform)
    search = LayoutSearch(schedules, (), memory_options.planner, lambda strategy, calls: MemoryEstimate())
    buffers = [tensor.buffer for tensor in compile_options.parameters.tensors.values()]

    def around(layout: Layout) -> ExportedArena:
        for pool in layout.pools.values():
            verify(pool)
        plan = Plan(compile_options, workload, memory_options, schedules, replace(layout, persistent=buffers))
        return ExportedArena(plan, persistent, boundary, platform, prefix)

    arena, budget_bytes = around(search.unconstrained), memory_options.budget_bytes
    if budget_bytes is None or arena.size_bytes <= budget_bytes:
        return arena
    tried = [arena]
    for _ in range(_ATTEMPTS):
        capacity_bytes = arena.plan.layout.transient_bytes - (arena.size_bytes - budget_bytes)
        if capacity_bytes < search.minimum_bytes:
            break
        tried.append(arena := around(search.choose(capacity_bytes)))
        if arena.size_bytes <= budget_bytes:
            return arena
    arena = min(tried[0], around(search.smallest), key=lambda each: each.size_bytes)
    if arena.size_bytes > budget_bytes:
        raise _rejection(arena, budget_bytes)
    return arena


def _rejection(smallest: ExportedArena, budget_bytes: int) -> BudgetError:
    minimum, workload = smallest.size_bytes, smallest.plan.workload
    changes = [
        "a smaller --batch-size, or micro_batch in [Model]" if not workload.tokens else "a lower max_length",
        "frozen layers, which need no optimizer state",
        "plain sgd, which has none",
        "--inference-only",
    ]
    return BudgetError(
        f"the arena does not fit a budget of {format_size(budget_bytes)} ({budget_bytes} bytes). The minimum is "
        f"{format_size(minimum)}: --memory-budget {minimum}\nOf that, {format_size(smallest.persistent.control)} is "
        f"weights and state. What would lower it: {'; '.join(changes if workload.trains else ['a smaller model'])}",
        minimum,
    )
