"""Setting up a training run: everything that can be checked is checked before the first step."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import DataSections, Preprocessing
from nntrainer_cli.errors import InputError, RunError, warn
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.jobs.persistence.outputs import Outputs, get_weight_paths
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.layers.loss import FormulaLoss
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.monitor import find_monitored
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.data_loader import Samples
from nntrainer_cli.training.diagnosis import diagnose_classes, diagnose_labels, diagnose_model
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.loop import Checkpointer, Loop, LoopSettings, Observer
from nntrainer_cli.training.monitor import Monitor
from nntrainer_cli.training.result import TrainResult
from nntrainer_cli.training.settings import settings_in_force
from nntrainer_cli.training.signals import held_interruptions, stop_requests
from nntrainer_cli.training.stream import BatchStream
from nntrainer_cli.training.trainer import NotFiniteError, Trainer

if TYPE_CHECKING:
    from nntrainer_cli.data.caller_data import RecordBatches
    from nntrainer_cli.jobs.persistence.checkpoint import Found

SMOKE_STEPS = 3

Sets = Mapping[str, Samples]


@dataclass(frozen=True)
class TrainRequest(LoopSettings):
    smoke: bool = False
    #: Replaces `save_path`, and moves the best weights and the checkpoint beside it.
    save: Path | None = None
    resume: bool = False
    log: Path | None = None
    #: Only checked and reserved here; the caller draws it.
    plot: Path | None = None
    #: Whether Ctrl-C and SIGTERM end the loop with a result. Else they end it with what their handlers raise.
    stops_on_signals: bool = False
    #: Whether to load the weights of `save_best_path` after training, and test them too. They then stay loaded.
    tests_best: bool = False
    #: The file that the run's weights came from, and the plug-ins: inputs that no result may overwrite.
    weights: Path | None = None
    plugins: tuple[Path, ...] = ()
    #: Whether to write none of the model's files, and to leave calibration to the caller.
    is_temporary: bool = False
    #: What the epochs read in place of the sets: their encoded samples or, with `cache_features`, their features.
    cached_sets: Sets | None = None
    #: A Python caller's raw data by split name, which the data sections read in place of their files.
    records: Mapping[str, RecordBatches] | None = None


def train(
    run: Run,
    request: TrainRequest,
    observer: Observer,
    sets: Sets | None = None,
    group: ProcessGroup | None = None,
    own_checkpointer: Checkpointer | None = None,
) -> TrainResult:
    """Train a run. If `sets` are given, by role (train, valid, test), they replace the model file's data sections.

    `own_checkpointer` saves a run whose model file and request name no output file.
    """
    model, group = run.plan.model, group or ProcessGroup()
    outputs = _outputs(model, request)
    sections = sections_within(run.plan, request.records)
    if sets is None and not request.smoke and "train" not in sections.split_names:
        raise InputError(f"{model.file.path}: there is no [train_set]; add one, or try --smoke")
    with ExitStack() as stack:
        if outputs and group.leads:
            outputs.reserve(model, stack, request.plugins)
        found, inherited = None, Preprocessing()
        fresh = run.preprocessing is None and not run.progress.iteration
        if request.resume and outputs.checkpoint:
            from nntrainer_cli.jobs.persistence.checkpoint import find_checkpoint

            found = find_checkpoint(outputs.checkpoint, group)
        if run.plan.compile_options.int8 and not (request.smoke or found):
            from nntrainer_cli.graph.int8 import require_int8_weights

            require_int8_weights(model.graph, run.written)
        if sets is None and not request.smoke:
            inherited = found.saved.inherited if found else sections.for_training(get_preprocessing(run))
            sets = _open_sets(run, sections, inherited, found, outputs, stack)
        if sets is not None:
            _check_sets(run, request, outputs, sets)
        batcher = create_batcher(run, group)
        batcher.expect_training(sets or {})
        monitor = _examine(run, sets or {}, fresh and not found)
        if sets and not found:
            _fit_closed_forms(run, sets["train"])
        calibrate = None
        if sets and not request.is_temporary and any(task.needs_calibration for task in model.tasks):
            from nntrainer_cli.jobs.calibration import create_calibrator

            calibrate = create_calibrator(run, sets.get("valid"))
        checkpointer = _begin(run, group, request, outputs, sets or {}, inherited, found, calibrate)
        checkpointer = own_checkpointer or checkpointer
        if request.resume:
            observer.resumed(found.saved.progress if found else None)
        if request.cached_sets:
            sets = request.cached_sets
        elif sets is not None and run.plan.compile_options.frozen_front:
            from nntrainer_cli.training.features import CachedSamples

            sets = {
                split_name: CachedSamples(batcher, split_name, sets[split_name], stack, observer)
                for split_name in sets
            }
            calibrate = calibrate and _bind_cached_calibrator(run, sets)
        stop_request = stack.enter_context(
            stop_requests() if request.stops_on_signals else held_interruptions()
        )
        loop = Loop(
            Trainer(batcher), request, monitor, checkpointer, observer, stop_request, calibrate=calibrate
        )
        if request.tests_best and outputs.best:
            from nntrainer_cli.jobs.persistence.best import restore_best

            loop.restore = partial(restore_best, run, group, outputs.best)
        try:
            steps = SMOKE_STEPS if request.steps is None else request.steps
            result = (
                loop.smoke(batcher.create_synthetic_loader(stack), steps) if sets is None else loop.run(sets)
            )
            return replace(result, settings=settings_in_force(run, request))
        except NotFiniteError as error:
            if checkpointer.saved_iteration is None:
                raise
            raise RunError(
                f"{error}. {outputs.weights} keeps the weights of update {checkpointer.saved_iteration}"
            ) from None


def _bind_cached_calibrator(run: Run, sets: Sets) -> Callable[[], None] | None:
    """Calibrate on the cached features, so that the frozen layers do not run again before each save."""
    from nntrainer_cli.jobs.calibration import bind_calibrator

    return bind_calibrator(run, sets["valid"], "eval") if "valid" in sets else None


def _open_sets(
    run: Run,
    sections: DataSections,
    inherited: Preprocessing,
    found: Found | None,
    outputs: Outputs,
    stack: ExitStack,
) -> Sets:
    clusters_duplicates = not found or "the data's split_duplicates" in found.saved.identity
    data = stack.enter_context(closing(sections.open(run.seed, inherited, None, clusters_duplicates)))
    run.preprocessing = data.preprocessing
    if outputs.weights or outputs.best:
        from nntrainer_cli.formats.weights import require_storable

        require_storable(data.preprocessing.to_record())
    return data.sets


def _examine(run: Run, sets: Sets, fresh: bool) -> Monitor:
    """Bind each head's task and class weights to the data, and warn of what would keep the run from learning."""
    model, micro_batch_size = run.plan.model, run.plan.workload.micro_batch_size
    tasks = model.bind_tasks(run.preprocessing or Preprocessing(), list(sets.values()))
    is_known = bool(sets) and not isinstance(sets["train"], BatchStream)
    sample_count = min(micro_batch_size, sets["train"].samples) if is_known else micro_batch_size
    diagnose_model(model, run.plan.schedules.values(), sample_count)
    if not sets:
        return Monitor(tasks, None)
    set_class_weights(run, sets["train"])
    for task in tasks:
        stored = get_preprocessing(run)
        if (updated := task.update_preprocessing(stored)) is not stored:
            run.preprocessing = updated
    if is_known:
        diagnose_labels(model, tasks, sets["train"])
    if is_known and tasks[0].has_exclusive_classes:
        diagnose_classes(model, sets, tasks[0].state.get("classes", ()), fresh)
    return Monitor(tasks, find_monitored(tasks, model.settings))


def _fit_closed_forms(run: Run, samples: Samples) -> None:
    for node in run.plan.model.graph.nodes:
        if node.layer.estimate_fit_bytes():
            from nntrainer_cli.jobs.closed_form import fit_layer

            fit_layer(run, node, samples)


def _begin(
    run: Run,
    group: ProcessGroup,
    settings: LoopSettings,
    outputs: Outputs,
    sets: Sets,
    inherited: Preprocessing,
    found: Found | None,
    calibrate: Callable[[], None] | None,
) -> Checkpointer:
    """Allocate the run, restore it from the checkpoint if one was `found`, and return what will save it."""
    has_trained = bool(run.progress.history)
    run.progress.begin()
    if not outputs and group.size == 1:
        run.allocate()
        return Checkpointer()
    from nntrainer_cli.jobs.persistence.checkpoint import resume
    from nntrainer_cli.jobs.persistence.checkpointer import FileCheckpointer
    from nntrainer_cli.jobs.persistence.identity import changes, identity

    metadata = identity(run, settings.shuffle, sets)
    leaders, *others = group.gather(metadata)
    for rank, own in enumerate(others, 1):
        if changed := changes(leaders, own):
            raise InputError(f"rank {rank} has another model or other data than rank 0:{changed}")
    if found:
        resume(run, group, found, metadata)
    run.allocate()
    if not group.leads:
        return Checkpointer()
    checkpointer = FileCheckpointer(run, outputs, metadata, inherited, settings_in_force(run, settings))
    if found:
        if calibrate:
            calibrate()
        checkpointer.catch_up(found.saved)
    else:
        checkpointer.make_way("valid" in sets, has_trained)
    return checkpointer


def _outputs(compiled: CompiledModel, request: TrainRequest) -> Outputs:
    model = compiled.settings
    if request.is_temporary:
        return Outputs()
    if request.smoke:
        if request.resume:
            raise InputError("--smoke leaves no checkpoint, so it cannot go with --resume")
        return Outputs(
            request.save, None, request.log, request.plot, checkpoints=False, start=request.weights
        )
    outputs = Outputs(
        *get_weight_paths(model, request.save), request.log, request.plot, start=request.weights
    )
    if request.resume and not outputs.weights:
        raise InputError(f"{compiled.file.path}: resuming needs 'save_path' in [Model], or --save FILE")
    if model.checkpoint_steps and not outputs.weights:
        warn(model.about("checkpoint_steps", "no effect without 'save_path' or --save"))
    return outputs


def _check_stream(run: Run, request: TrainRequest, stream: BatchStream) -> None:
    """Reject what needs to read the samples in advance, or twice."""
    model = run.plan.model
    if request.resume:
        raise InputError("an iterable of batches cannot be resumed; call load_weights() to train further")
    if model.caches_features:
        raise model.settings.error("cache_features", "an iterable of batches cannot be cached; unset it")
    for node in (node for node in model.graph.nodes if node.layer.estimate_fit_bytes()):
        raise node.layer.error(None, "is fitted to all samples at once; pass arrays or rows, not batches")
    if (epoch_count := request.last_epoch - run.progress.epoch) > 1 and not stream.is_repeatable:
        raise InputError(
            f"an iterator of batches gives one epoch, not {epoch_count}; pass a list, or an object whose "
            "__iter__ starts again"
        )


def _check_sets(run: Run, request: TrainRequest, outputs: Outputs, sets: Sets) -> None:
    model, batch_size = run.plan.model, run.plan.workload.batch_size
    if isinstance(sets["train"], BatchStream):
        _check_stream(run, request, sets["train"])
    elif model.data.drop_last and sets["train"].samples < batch_size:
        raise model.file.data["train"].error(
            "drop_last",
            f"leaves nothing: the set has {sets['train'].samples} samples, a batch {batch_size}",
        )
    needed = "a [valid_set], or 'valid_split' in [train_set]"
    if model.settings.early_stopping_patience and "valid" not in sets:
        raise model.settings.error("early_stopping_patience", f"needs {needed}")
    if model.monitored and "valid" not in sets:
        warn(model.settings.about("monitor", f"selects no epoch without {needed}"))
    if outputs.best and "valid" not in sets:
        warn(model.settings.about("save_best_path", f"is not written without {needed}"))


def set_class_weights(run: Run, samples: Samples) -> None:
    for index, node in enumerate(run.plan.model.graph.labels):
        if isinstance(node.layer, FormulaLoss) and node.layer.class_weights:
            values = node.layer.class_weight_values(partial(samples.class_counts, index))
            run.write({node.weights["class_weights"].name: array_source(values)})
