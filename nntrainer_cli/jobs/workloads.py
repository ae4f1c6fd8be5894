"""What each job asks of its plan: its schedules, and the memory overheads of the parts that it uses."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.data import DataSections
from nntrainer_cli.memory.budget_check import check_budget
from nntrainer_cli.memory.plan import MemoryOptions, Plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.history import History
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.monitor import select_validation_metrics
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.distributed.group import ProcessGroup

if TYPE_CHECKING:
    from nntrainer_cli.data.caller_data import RecordBatches

#: A batch up to this size is given a read-ahead buffer even if `buffer_size` does not ask for one.
_SMALL_BATCH_BYTES = 1 << 20


def plain_workload(model: CompiledModel, *modes: Mode, batch_size: int | None = None) -> Workload:
    """For full batches that the caller fills. A model with `micro_batch` runs them in parts."""
    return select_batcher(model).create_workload(model, modes, batch_size or model.settings.batch_size)


def training_workload(
    model: CompiledModel,
    memory_options: MemoryOptions,
    group: ProcessGroup,
    last_epoch: int,
    smoke: bool = False,
) -> Workload:
    """Of the `train` command."""
    validates = not smoke and bool({"valid", "test"} & set(model.data.split_names))
    workload = (
        plain_workload(model, "train") if smoke else _epochs(model, validates, None, last_epoch, group.size)
    )
    workload = replace(workload, ranks=group.size).needing(*group.memory_overheads())
    return workload if smoke else reading(workload, model, memory_options, opens_first=True)


def library_workload(
    model: CompiledModel, memory_options: MemoryOptions, trains: bool, batch_size: int
) -> Workload:
    """Of a `Model`, whose methods may be called in any order and with any number of samples."""
    training = _epochs(model, True, batch_size, math.inf) if trains else None
    workload = select_batcher(model).create_library_workload(model, training, batch_size)
    return reading(workload, model, memory_options, opens_first=False)


def sections_within(plan: Plan, records: Mapping[str, RecordBatches] | None = None) -> DataSections:
    """The data sections, told how much memory they may use while they are opened. Rejects a plan that does not fit.

    If they are opened before the arena is allocated, they may use its bytes too. They read `records`, if there are any.
    """
    check_budget(plan)
    lends = any(overhead.before_arena for overhead in plan.workload.memory_overheads)
    sections = plan.model.data.with_records(records) if records else plan.model.data
    return sections.within(
        plan.memory_options.budget_bytes is not None,
        plan.layout.arena_bytes if lends else 0,
        plan.layout.worker_count,
        plan.workload.worker_bytes,
    )


def _epochs(
    model: CompiledModel, validates: bool, batch_size: int | None, last_epoch: float, rank_count: int = 1
) -> Workload:
    modes: list[Mode] = ["train", "eval"] if validates else ["train"]
    memory_overheads = [History.overhead(last_epoch, len(model.graph.labels))]
    if validates:
        metrics = (
            metric for task in model.tasks for metric in select_validation_metrics(task, model.monitored)
        )
        size_bytes = sum(metric.estimate_memory() for metric in metrics)
        memory_overheads.append(MemoryOverhead("scores", rank_count * size_bytes))
    if any(task.needs_calibration for task in model.tasks):
        modes.append("score")
        memory_overheads.append(model.estimate_task_memory())
    if fit_bytes := sum(node.layer.estimate_fit_bytes() for node in model.graph.nodes):
        memory_overheads.append(MemoryOverhead("least squares", fit_bytes))
    if model.caches_features:
        modes += ["train features", "eval features"] if validates else ["train features"]
        memory_overheads.append(MemoryOverhead("feature cache", overheads.SPOOL_IMPORT_BYTES))
    workload = plain_workload(model, *modes, batch_size=batch_size)
    return replace(workload, smaller_batches=1).needing(*memory_overheads)


def reading(
    workload: Workload,
    model: CompiledModel,
    memory_options: MemoryOptions,
    paths: Iterable[Path] = (),
    *,
    opens_first: bool,
) -> Workload:
    """The workload, with the memory that reading the data takes.

    `opens_first` says that all data is opened before the arena is allocated, so the two can use the same memory.
    """
    data, paths = model.data.within(memory_options.budget_bytes is not None), list(paths)
    if not (paths or data.split_names):
        return workload
    memory_overheads = (
        each._replace(before_arena=each.before_arena and opens_first) for each in data.memory_overheads(paths)
    )
    worker_bytes, max_worker_count = data.estimate_workers(paths)
    return replace(
        workload.needing(*memory_overheads),
        dense_labels=data.dense_labels(paths) if workload.modes != ("infer",) else frozenset(),
        worker_bytes=worker_bytes,
        max_worker_count=max_worker_count,
        prefetch_limit_bytes=math.inf if (data.buffer_size or 1) > 1 else _SMALL_BATCH_BYTES,
    )
