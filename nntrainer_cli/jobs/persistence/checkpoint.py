"""A run's state into a checkpoint, and back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, RunError, warn
from nntrainer_cli.formats.checkpoint import corruption_error, open_checkpoint, write_checkpoint
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weight_file import DTYPES, WeightFile
from nntrainer_cli.formats.weights import stored_preprocessing
from nntrainer_cli.jobs.persistence.identity import Identity, changes
from nntrainer_cli.jobs.persistence.weights import as_in_base
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.ops.tensor import Array, Shape
from nntrainer_cli.runtime.history import History
from nntrainer_cli.runtime.metrics import MetricAccumulator
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.runtime.run import Run, Start
from nntrainer_cli.training.distributed.group import ProcessGroup

_HISTORY = "history"
_READ_ROWS = 256
_TYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Saved:
    """A checkpoint without its tensors."""

    progress: Progress
    identity: Identity
    #: What the last bits of a result depend on.
    arithmetic: str
    best: bool
    finished: bool
    #: What the run kept of its starting weights' preprocessing. The training data gives the rest again.
    inherited: Preprocessing
    #: False if its record predates `monitor`. It then judged validation without the class weights.
    has_selection: bool


def _arithmetic(plan: Plan) -> str:
    workload, engine = plan.workload, plan.engine
    parts = f", micro_batch = {workload.micro_batch}" if workload.micro_batch else ""
    return f"{engine.describe()}, {workload.ranks} x {engine.threads} thread(s){parts}"


def _tensors(run: Run) -> dict[str, tuple[Shape, str]]:
    """Each is flat, in declared order. Gradient totals are left out: a batch starts them afresh."""
    plan = run.plan
    left_out = as_in_base(run) | {
        name for name, weight in plan.model.graph.weights.items() if weight.is_literal
    }
    parameters = plan.compile_options.parameters
    tensors: dict[str, tuple[Shape, str]] = {
        name: ((tensor.size,), _TYPE_NAMES[tensor.dtype])
        for name, tensor in parameters.tensors.items()
        if name in plan.model.graph.weights or tensor.buffer.kind == "optimizer"
    }
    for name, weight in parameters.source_weights.items():
        if encoding := weight.get_int8_encoding():
            tensors[name] = (encoding.size_bytes,), "U8"
        else:
            tensors[name] = (weight.size,), weight.file_type or "F32"
    return {name: layout for name, layout in tensors.items() if name not in left_out}


def save_checkpoint(
    run: Run, path: Path, identity: Identity, inherited: Preprocessing, best: bool, finished: bool
) -> None:
    store, progress = run.weights, run.progress
    counters = {key: value for key, value in vars(progress).items() if key != _HISTORY}
    record = {
        "progress": counters | {"totals": vars(progress.totals)},
        "heads": progress.history.heads,
        "monitor": progress.history.monitor,
        "identity": identity,
        "arithmetic": _arithmetic(run.plan),
        "best": best,
        "finished": finished,
        "inherited": inherited.keys,
    }

    def chunks(name: str) -> Iterator[Array]:
        if name == _HISTORY:
            yield from progress.history.untimed()
            return
        for chunk in store.read(name, raw=True):
            if not np.isfinite(chunk).all():
                raise RunError(
                    f"the layer '{name.partition(':')[0]}' has diverged by update {progress.iteration}: "
                    f"'{name}' holds a NaN or an infinity, so the saved files are left as they were"
                )
            yield chunk

    history = {_HISTORY: ((progress.history.row_count, progress.history.columns), "F64")}
    write_checkpoint(path, record, history | _tensors(run), chunks)


def read_checkpoint(path: Path) -> tuple[WeightFile, Saved]:
    file, record = open_checkpoint(path)
    try:
        counters: dict[str, Any] = record["progress"]
        best = counters["best"] and tuple(counters["best"])
        accumulator, history = counters["totals"], History((), record.get("heads", ()), record.get("monitor"))
        sums = {"correct0": accumulator["correct"]} if record["version"] == 1 else dict(accumulator["sums"])
        counters |= {
            "totals": MetricAccumulator(accumulator["loss"], accumulator["samples"], sums),
            "best": best,
        }
        progress = Progress(**counters, history=history)
        size, step = math.prod(file.tensors[_HISTORY].shape), _READ_ROWS * history.columns
        for start in range(0, size, step):
            history.add_untimed(
                file.read(_HISTORY, start, min(step, size - start)).reshape(-1, history.columns)
            )
        inherited = _inherited(path, record)
        saved = Saved(
            progress,
            dict(record["identity"]),
            record["arithmetic"],
            record["best"],
            record["finished"],
            inherited,
            "monitor" in record,
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise corruption_error(path, f"its record is incomplete ({error})") from None
    return file, saved


def _inherited(path: Path, record: dict[str, Any]) -> Preprocessing:
    """Version 1 has none. The weights beside it keep what that release fitted, which this one may fit otherwise."""
    weights = path.with_suffix("")
    if record["version"] == 1:
        stored = stored_preprocessing(weights) if weights.is_file() else None
        return Preprocessing.from_record(stored, str(weights)) if stored else Preprocessing()
    return Preprocessing.parse_keys(record["inherited"], str(path))


class Found(NamedTuple):
    """A checkpoint to resume from. Only the leader has its file."""

    path: Path
    file: WeightFile | None
    saved: Saved


def find_checkpoint(path: Path, group: ProcessGroup) -> Found | None:
    file, saved = read_checkpoint(path) if group.leads and path.exists() else (None, None)
    shared = group.gather(saved and replace(saved, progress=replace(saved.progress, history=History())))[0]
    return Found(path, file, saved or shared) if shared else None


def resume(run: Run, group: ProcessGroup, found: Found, identity: Identity) -> None:
    """Put the run where the checkpoint is."""
    path, file, saved = found
    if changed := changes(saved.identity, identity):
        raise InputError(
            f"{path}: cannot resume, because the run has changed:{changed}\n"
            f"Change it back, or start a new run from its weights with --weights {path.with_suffix('')}"
        )
    if saved.arithmetic != _arithmetic(run.plan):
        warn(
            f"{path}: the run was on {saved.arithmetic} and goes on with {_arithmetic(run.plan)}, "
            "so it may round differently from an unbroken one"
        )
    tensors = _tensors(run)
    for name, layout in tensors.items():
        if file and (
            name not in file.tensors or (file.tensors[name].shape, file.tensors[name].dtype) != layout
        ):
            raise InputError(f"{path}: cannot resume, because the model has changed: '{name}' does not fit")

    def source(name: str) -> WeightSource:
        def read(start: int, count: int) -> Array:
            return group.from_leader(file.read(name, start, count) if file else None)

        weight = run.plan.model.graph.weights.get(name)
        encoding = weight.get_int8_encoding() if weight else None
        return encoding.wrap_reader(read, f"{path}: '{name}'") if encoding else read

    # Version 1 judged several heads by the first alone, which cannot be compared with what follows.
    comparable = len(run.plan.model.graph.labels) == 1 or saved.progress.history.heads
    if not saved.has_selection and any("class_weights" in n.weights for n in run.plan.model.graph.labels):
        saved = replace(saved, progress=replace(saved.progress, best=None, lowest_loss=None))
    progress = saved.progress if comparable else replace(saved.progress, best=None)
    run.start_from(Start({name: source(name) for name in tensors}, progress, run.preprocessing))
