"""The plan of a job: every schedule that it will run, every tensor's offset, and the memory of the whole process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import CompileOptions, Mode
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.compiler.passes import build_schedule, lay_out_weights
from nntrainer_cli.engines.choice import create_engine
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import InputError
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.costs import STORAGE_BYTES_PER_SECOND
from nntrainer_cli.memory.layout import Key, Layout, Strategy
from nntrainer_cli.memory.planners import DEFAULT_PLANNER
from nntrainer_cli.memory.process import available_bytes
from nntrainer_cli.memory.search import LayoutSearch
from nntrainer_cli.memory.tensor_pool import Placement
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import collection_paused, release_freed_memory
from nntrainer_cli.system.memory_estimate import MemoryEstimate, MemoryOverhead


@dataclass(frozen=True)
class MemoryOptions:
    """The memory that a plan may use, and the ways in which it may save some."""

    #: For the whole process.
    budget_bytes: int | None = None
    #: The directory of the swap file, if there may be one.
    swap: Path | None = None
    planner: str = DEFAULT_PLANNER
    #: Of the swap file, and of weights that are read from their file.
    storage_bytes_per_second: float = STORAGE_BYTES_PER_SECOND


@dataclass(frozen=True, eq=False)
class CompiledJob:
    """All that the search for a layout works from."""

    compile_options: CompileOptions
    workload: Workload
    memory_options: MemoryOptions
    #: The schedules as the compiler left them. Those in a layout also have the replays and transfers of a budget.
    schedules: Mapping[Key, Schedule]

    @property
    def model(self) -> CompiledModel:
        return self.compile_options.model

    @property
    def engine(self) -> Engine:
        return self.compile_options.engine

    @property
    def streamable(self) -> set[str]:
        """The names of the persistent tensors that never change, and so can be read again from their weight file.

        Without training, that is every weight. In training, only frozen ones that saved files leave to their own file.
        Int8 filters are packed again each time, which is slower than reading them from a swap file, if there is one.
        """
        if self.engine.target.device:
            return set()
        parameters = self.compile_options.parameters
        derivations = (each for each in parameters.derived.values() if each.contents.get_weights())
        packed = set() if self.memory_options.swap else {each.main_tensor.buffer.name for each in derivations}
        if not self.workload.trains:
            return packed | (parameters.tensors.keys() - parameters.caches - parameters.derived.keys())
        return packed | (self.model.graph.weights_in_base() - parameters.unstored.keys())

    def search(self) -> LayoutSearch:
        tensors = self.compile_options.parameters.tensors
        operand_counts = {key: count_operands(schedule) for key, schedule in self.schedules.items()}
        return LayoutSearch(
            self.schedules,
            [tensor.buffer for tensor in tensors.values()],
            self.memory_options.planner,
            partial(self._estimate, tuple(self._get_fixed_overheads()), operand_counts),
            self._get_prefetch_bytes(),
            may_store=self.memory_options.swap is not None,
            streamable={tensors[name].buffer for name in self.streamable},
            storage_bytes_per_second=self.memory_options.storage_bytes_per_second,
        )

    def _get_fixed_overheads(self) -> Iterator[MemoryOverhead]:
        """Those that no layout changes."""
        target, spare_bytes = self.engine.target, self.workload.spare_bytes
        yield MemoryOverhead("interpreter and libraries", target.process_bytes)
        yield self.model.overhead()
        yield from self.model.backbone_overheads()
        yield self.compile_options.parameters.overhead()
        yield self.engine.overhead(self.schedules.values())
        yield MemoryOverhead("smaller batches", spare_bytes, on_device=True)
        if target.device:
            # A device may need the arena cut into chunks, and each may overlap the next by a tensor (`Device.chunks`).
            tensors = (t for each in self.schedules.values() for call in each.calls for t in call.operands)
            sizes = (aligned(t.buffer.size_bytes) for t in tensors if t and not t.buffer.persistent)
            chunk_bytes = target.device.allocation_bytes - spare_bytes
            yield MemoryOverhead(
                "cuts in the arena", max(sizes, default=0), on_device=True, chunk_bytes=chunk_bytes
            )
        yield from self.workload.memory_overheads

    def _get_prefetch_bytes(self) -> int:
        """The size of a buffer for the next batch, or 0 if the batch is too large to be given one.

        Against the limit, a class id counts as its one-hot row, so the choice does not depend on how labels are fed.
        """
        workload, main = self.workload, next(iter(self.schedules.values()))
        size_bytes = sum(aligned(tensor.buffer.size_bytes) for tensor in main.input_buffers)
        class_labels = self.compile_options.class_labels if workload.modes[0] != "infer" else ()
        labels = [self.model.signature.labels[name] for name in class_labels]
        saved_bytes = sum(4 * workload.rows * (dims.size - dims.size // dims.width) for dims in labels)
        is_within_limit = size_bytes + saved_bytes <= workload.prefetch_limit_bytes
        return size_bytes if is_within_limit and not workload.tokens else 0

    def _estimate(
        self,
        fixed: tuple[MemoryOverhead, ...],
        operand_counts: Mapping[Key, int],
        strategy: Strategy,
        calls: Mapping[Key, int],
    ) -> MemoryEstimate:
        """All that the process needs outside the arena: `fixed`, and the Python objects that describe the schedules.

        Each smaller batch size or token capacity has its own bound calls. It is traced again for that, one at a time.
        """
        size_bytes = retracing_bytes = 0
        for key, schedule in self.schedules.items():
            operand_count, added_call_count = operand_counts[key], calls[key] - len(schedule.calls)
            smaller_count = self.workload.smaller_sizes(key)
            size_bytes += overheads.BYTES_PER_PLANNED_OPERAND * operand_count
            size_bytes += overheads.BYTES_PER_PLANNED_ADDED_CALL * added_call_count
            bound_bytes = overheads.BYTES_PER_BOUND_OPERAND * operand_count
            bound_bytes += overheads.BYTES_PER_BOUND_ADDED_CALL * added_call_count
            size_bytes += (1 + smaller_count) * bound_bytes
            if smaller_count:
                retracing_bytes = max(retracing_bytes, overheads.BYTES_PER_RETRACED_OPERAND * operand_count)
        if strategy != Strategy() or any(
            calls[key] > len(schedule.calls) for key, schedule in self.schedules.items()
        ):
            size_bytes += overheads.EVICTION_BYTES
        transfers = (MemoryOverhead("swap", overheads.SWAP_BYTES),) if strategy != Strategy() else ()
        return MemoryEstimate((*fixed, MemoryOverhead("schedules", size_bytes + retracing_bytes), *transfers))


@dataclass(frozen=True, eq=False)
class Plan(CompiledJob):
    """A plan holds no tensor values and never changes. If no layout fits the budget, it has the smallest one."""

    layout: Layout

    @property
    def fits(self) -> bool:
        budget_bytes = self.memory_options.budget_bytes
        return budget_bytes is None or self.layout.predicted_peak_rss_bytes <= budget_bytes

    @property
    def device_bytes(self) -> int:
        """Exactly how many bytes the run allocates on the engine's device, or 0 without one."""
        device, layout, spare_bytes = self.engine.target.device, self.layout, self.workload.spare_bytes
        if device is None:
            return 0
        chunks = device.chunks(layout.persistent_bytes, layout.persistent_spans())
        chunks += device.chunks(layout.transient_bytes + spare_bytes, layout.transient_spans(spare_bytes))
        return sum(size_bytes for _, size_bytes in chunks)

    @property
    def host_bytes(self) -> int:
        """The process's share of the predicted peak."""
        if self.engine.target.device is None:
            return self.layout.predicted_peak_rss_bytes
        return self.layout.estimate.of_host().peak_bytes(self.layout.read_ahead_bytes)

    def placement(self, mode: Mode, rows: int, tokens_per_row: int = 0) -> Placement:
        """The schedule and the offsets for up to a full batch of `rows`, with `tokens_per_row` as in `trace_forward`.

        A smaller batch reuses the full batch's offsets. If its calls differ so that it cannot, this raises
        UnlikeError.
        """
        if (pool := self.layout.pools.get((mode, rows))) and not tokens_per_row:
            return Placement(pool, pool.schedule, pool.offsets_by_buffer())
        from nntrainer_cli.memory.smaller_batch import place_inside

        key = mode, rows if pool else self.workload.rows
        choices = self.schedules[key].trace.choices
        smaller = build_schedule(self.compile_options, mode, rows, choices, tokens_per_row)
        spare = self.layout.transient_bytes, self.workload.spare_bytes
        return place_inside(self.layout.pools[key], self.schedules[key], smaller, spare)

    def smallest(self) -> Plan:
        """The plan for the minimum budget."""
        with collection_paused():
            return replace(self, layout=self.search().smallest) if self.fits else self

    def for_workload(self, workload: Workload) -> Plan:
        return make_plan(self.model, workload, self.engine.target, self.memory_options)


def make_plan(
    model: CompiledModel, workload: Workload, target: Target, memory_options: MemoryOptions
) -> Plan:
    if memory_options.swap and target.device:
        raise InputError(
            f"the {target.engine} engine keeps a whole step on its device, so it cannot swap; drop --swap and the key "
            "fsu, and let --memory-budget recompute"
        )
    with collection_paused():
        compile_options = make_compile_options(model, workload, target)
        if not workload.trains:
            lay_out_weights(compile_options, workload.planned())
        schedules = {key: build_schedule(compile_options, *key) for key in workload.planned()}
        return plan_schedules(compile_options, workload, memory_options, schedules)


def plan_schedules(
    compile_options: CompileOptions,
    workload: Workload,
    memory_options: MemoryOptions,
    schedules: Mapping[Key, Schedule],
) -> Plan:
    job = CompiledJob(compile_options, workload, memory_options, schedules)
    layout = job.search().choose(memory_options.budget_bytes)
    release_freed_memory()
    return Plan(**vars(job), layout=_add_workers(job, layout))


def _add_workers(job: CompiledJob, layout: Layout) -> Layout:
    """Add a decoding thread for each of the target's threads, as far as the budget and the machine have memory left."""
    worker_bytes, worker_count = job.workload.worker_bytes, job.engine.target.threads
    if not worker_bytes or worker_count == 1:
        return layout
    worker_count = job.workload.max_worker_count or worker_count
    for limit_bytes in (job.memory_options.budget_bytes, available_bytes()):
        if limit_bytes is not None:
            worker_count = min(worker_count, (limit_bytes - layout.predicted_peak_rss_bytes) // worker_bytes)
    if worker_count < 1:
        return layout
    overhead = MemoryOverhead("decoding threads", worker_count * worker_bytes)
    estimate = MemoryEstimate((*layout.estimate.memory_overheads, overhead))
    return replace(layout, estimate=estimate, worker_count=worker_count)


def make_compile_options(model: CompiledModel, workload: Workload, target: Target) -> CompileOptions:
    """Rejects a workload that the model cannot do."""
    graph, engine = model.graph, create_engine(target)
    if workload.trains and (reason := model.why_untrainable()):
        raise model.settings.error(None, reason)
    if model.settings.uses_quantization and target.device:
        cause = f"the {target.engine} engine has no int8 kernels; use --engine native"
        raise model.settings.error("compute_type", cause)
    if graph.has_int8_layers and workload.ranks > 1:
        raise model.settings.error("compute_type", "an int8 model trains in one process; run it without MPI")
    filter_axes = None
    if any(weight.is_filter for weight in graph.weights.values()):
        from nntrainer_cli.ops.channels_last import FILTER_AXES, Convolve

        filter_axes = FILTER_AXES if engine.supports(Convolve) else None
    parameters = Parameters(
        graph.weights.values(),
        np.float32,
        filter_axes,
        model.optimizer.slots if model.optimizer and workload.trains else (),
        accumulates="accumulate" in workload.modes,
        training=workload.trains,
        cache_length=workload.cache_length,
        slot_count=workload.slot_count,
        keeps_snapshots=workload.keeps_snapshots,
        cache_dtype=np.float16 if graph.has_dynamic_int8 else None,
    )
    class_labels = model.signature.class_labels - workload.dense_labels
    compile_options = CompileOptions(
        model,
        parameters,
        engine,
        class_labels,
        workload.ranks,
        workload.batch_size if workload.ranks > 1 else 0,
        inference_layers=workload.inference_layers,
    )
    caches, splits = "train features" in workload.modes, parameters.accumulates or workload.ranks > 1
    if not (caches or splits):
        return compile_options
    from nntrainer_cli.compiler.coupling import check_splittable
    from nntrainer_cli.compiler.frozen_front import frozen_front

    forward = trace_forward(compile_options, "train", 2)
    if caches:
        compile_options = replace(
            compile_options, frozen_front=frozen_front(graph, forward, model.data.augmentation())
        )
    if splits:
        check_splittable(graph, forward, parameters.accumulates, workload.ranks > 1)
    return compile_options


def count_operands(schedule: Schedule) -> int:
    """The memory of a schedule's objects is proportional to this count, and not to its number of calls."""
    return sum(tensor is not None for call in schedule.calls for tensor in call.operands)
