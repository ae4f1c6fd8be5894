"""The epoch loop: train and validate each epoch, then test."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.memory.process import peak_rss_bytes
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.metrics import MetricAccumulator, Metrics
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.training.data_loader import DataLoader, EpochDataLoader, Samples
from nntrainer_cli.training.monitor import Monitor
from nntrainer_cli.training.result import TrainResult
from nntrainer_cli.training.stream import BatchStream
from nntrainer_cli.training.trainer import Trainer


class Observer:
    """Receives the events of a run. The methods do nothing; override those of interest."""

    #: Once it is set, the run ends as it does at a limit on its steps.
    requests_stop = False
    #: Whether `update_done` may evaluate the model, which would overwrite a batch that was read ahead.
    uses_run = False

    def resumed(self, progress: Progress | None) -> None:
        """None if there was nothing to resume."""

    def pass_started(self, split_name: str, epoch: int, last_epoch: int, batches: int) -> None:
        """`split_name` is train, valid or test; or features, for a pass that fills the cache."""

    def speed_known(self, tokens_per_s: float | None) -> None:
        """Before `batch_done` in training. None unless the samples are text."""

    def batch_done(self, so_far: Callable[[], Metrics] | None) -> None:
        """`so_far` works out the figures of the pass up to here, if it has any."""

    def update_done(self, progress: Progress, totals: MetricAccumulator) -> None:
        """`totals` are those of the update's own samples."""

    def epoch_done(self, record: EpochRecord, last_epoch: int) -> None: ...


class Checkpointer:
    """The loop calls this to save the run as it stands. This base class saves nothing."""

    #: The update that the weights on disk stem from, if they are this run's.
    saved_iteration: int | None = None

    def save(self, best: bool = False, finished: bool = False) -> None:
        """`best`: these weights have the best validation result. `finished`: all that was asked for is done."""


@dataclass(frozen=True)
class LoopSettings:
    """What the caller decides. The rest comes from the model file and the plan."""

    last_epoch: int
    #: Counted from the start of the run, also when it is resumed.
    steps: int | None = None
    shuffle: bool = True


@dataclass
class Loop:
    """Saving has no effect on the run, so one that is stopped and resumed goes on exactly as an unbroken one."""

    trainer: Trainer
    settings: LoopSettings
    monitor: Monitor
    checkpointer: Checkpointer
    observer: Observer
    #: Gives the number of a signal that asks this process to stop, or 0.
    stop_request: Callable[[], int] = int
    #: Loads the weights of an earlier epoch, so that they can be tested too. It returns False if it cannot.
    restore: Callable[[EpochRecord], bool] | None = None
    #: Fits what the tasks store beside the weights, before each save.
    calibrate: Callable[[], None] | None = None
    #: The number of the signal that stops the run, once all ranks have agreed on it.
    _signal: int = 0
    _steps: int = 0
    _began: float = field(default_factory=time.perf_counter)

    @property
    def progress(self) -> Progress:
        return self.trainer.run.progress

    @property
    def _batch_size(self) -> int:
        return self.trainer.run.plan.workload.batch_size

    @property
    def _model(self) -> CompiledModel:
        return self.trainer.run.plan.model

    def run(self, sets: Mapping[str, Samples]) -> TrainResult:
        progress = self.progress
        if (update_count := self._count_updates(sets["train"])) is not None:
            self.trainer.set_update_count(update_count)
        is_untouched = progress.best is None and not (progress.position or self._finished)
        if self._model.settings.validate_first and "valid" in sets and is_untouched:
            self._validate_initial_weights(sets["valid"])
        # An epoch that was left part of the way has yet to be validated, even if no step remains.
        pending = progress.position and progress.epoch < self.settings.last_epoch
        while (pending or not self._finished) and not self._signal:
            self._epoch(sets)
            pending = False
        test = self._evaluate("test", sets["test"], progress.epoch) if "test" in sets else None
        select_best = partial(
            progress.history.select_best, first_epoch=self._model.settings.early_stopping_start
        )
        best = reduce(select_best, range(len(progress.history)), None)
        best = self.trainer.group.gather(best)[0]  # Only the leader has the epochs before a resumption.
        if best is None:
            return self._result(test)
        best_test = test if best.steps == progress.iteration else None
        if test and not best_test and self.restore and self.restore(best):
            best_test = self._evaluate("test", sets["test"], best.epoch)
        return replace(self._result(test), best_epoch=best.epoch, best_valid=best.valid, best_test=best_test)

    def smoke(self, loader: DataLoader, steps: int) -> TrainResult:
        """Update `steps` times on one batch. It counts as no epoch."""
        accumulator = MetricAccumulator()
        self.observer.pass_started("train", 1, 1, steps)
        while self._steps < steps and not self._signal:
            accumulator.merge(self._update(loader, 0, self._batch_size))
            self.observer.batch_done(partial(self.monitor.summarize_steps, accumulator))
        seconds = time.perf_counter() - self._began
        record = EpochRecord(
            1, self.progress.iteration, self.monitor.summarize_steps(accumulator), None, seconds
        )
        self.progress.history.incomplete = record
        self.observer.epoch_done(record, 1)
        self._save()
        return self._result(None)

    @property
    def _steps_left(self) -> int | None:
        if self.observer.requests_stop:
            return 0
        limit, done = self.settings.steps, self.progress.iteration - self.progress.first_iteration
        return None if limit is None else max(limit - done, 0)

    @property
    def _out_of_patience(self) -> bool:
        return self.progress.is_out_of_patience(self._model.settings.early_stopping_patience)

    @property
    def _finished(self) -> bool:
        return (
            self.progress.epoch >= self.settings.last_epoch or self._steps_left == 0 or self._out_of_patience
        )

    def _validate_initial_weights(self, source: Samples) -> None:
        """Record an epoch without updates, and save its weights as the best so far."""
        progress, began = self.progress, time.perf_counter()
        if valid := self._evaluate("valid", source, progress.epoch):
            seconds = time.perf_counter() - began
            record = EpochRecord(progress.epoch, progress.iteration, Metrics(0.0, 0), valid, seconds)
            progress.finish_epoch(record)
            self._save(progress.judge(valid, self._model.settings.early_stopping_min_delta))
            self.observer.epoch_done(record, self.settings.last_epoch)

    def _epoch(self, sets: Mapping[str, Samples]) -> None:
        """Train until the epoch ends, the steps run out or a signal comes; then validate and save."""
        progress, began, epoch = self.progress, time.perf_counter(), self.progress.epoch + 1
        source = sets["train"]
        complete = (
            self._train_on_stream(source, epoch)
            if isinstance(source, BatchStream)
            else self._train(source, epoch)
        )
        valid = self._evaluate("valid", sets["valid"], epoch) if "valid" in sets else None
        if self._signal and not (complete and "valid" not in sets):
            self._save()
            return
        record = EpochRecord(
            epoch,
            progress.iteration,
            self.monitor.summarize_steps(progress.totals),
            valid,
            time.perf_counter() - began,
        )
        if complete:
            progress.finish_epoch(record)
            keys = self._model.settings
            best = bool(
                valid and progress.judge(valid, keys.early_stopping_min_delta, keys.early_stopping_start)
            )
        else:
            # An incomplete epoch must not count for early stopping or as the best so far. Otherwise a run that is
            # resumed from here would differ from an unbroken one.
            progress.history.incomplete = record
            best = bool(valid) and progress.best is None
        self._save(best, self._finished)
        self.observer.epoch_done(record, self.settings.last_epoch)

    def _save(self, best: bool = False, finished: bool = False) -> None:
        if self.calibrate:
            self.calibrate()
        self.checkpointer.save(best, finished)

    def _update(self, loader: DataLoader, start: int, samples: int) -> MetricAccumulator:
        accumulator = self.trainer.update(loader, start, samples)
        self.progress.count_update()
        self._steps += 1
        self._signal = self.trainer.group.largest(self.stop_request())
        return accumulator

    def _count_epoch_samples(self, source: Samples) -> int:
        return source.samples - (source.samples % self._batch_size if self._model.data.drop_last else 0)

    def _count_updates(self, source: Samples) -> int | None:
        """The value of `progress.iteration` after the last epoch. `steps` ends only a run of unknown length."""
        progress, batch_size = self.progress, self._batch_size
        if not isinstance(source, BatchStream):
            sample_count = self._count_epoch_samples(source)
        elif not (sample_count := source.estimate_sample_count() or 0):
            return None if self._steps_left is None else progress.iteration + self._steps_left
        in_this_epoch = len(range(progress.position, sample_count, batch_size))
        later_epoch_count = self.settings.last_epoch - progress.epoch - 1
        return (
            progress.iteration + in_this_epoch + later_epoch_count * len(range(0, sample_count, batch_size))
        )

    def _train(self, source: Samples, epoch: int) -> bool:
        """The rest of the current epoch, or as much of it as is allowed. True if that was all of it."""
        settings, run = self.settings, self.trainer.run
        end = self._count_epoch_samples(source)
        starts = range(self.progress.position, end, self._batch_size)[: self._steps_left]
        self.observer.pass_started("train", epoch, settings.last_epoch, len(starts))
        seed = run.seed if settings.shuffle else None
        with closing(EpochDataLoader(run, source, epoch, seed, not self.observer.uses_run)) as loader:
            self._run_updates(loader, starts, end, ends_pass=True)
        return self.progress.position >= end

    def _train_on_stream(self, stream: BatchStream, epoch: int) -> bool:
        """As `_train`. An interrupted epoch cannot be found again in `stream`, so it is read from its start."""
        if self._steps_left == 0:
            return False
        self.observer.pass_started("train", epoch, self.settings.last_epoch, 0)
        with closing(stream.read_sets(self._batch_size)) as sets:
            for source in sets:
                self.trainer.batcher.expect_training({"train": source})
                end = self._count_epoch_samples(source)
                loader = EpochDataLoader(self.trainer.run, source, epoch, prefetches=False)
                self._run_updates(loader, range(0, end, self._batch_size), end, ends_pass=False)
                if self._signal or self._steps_left == 0:
                    return False
        if not self.progress.position:
            raise InputError(f"the iterable gave no batch to train on in epoch {epoch}")
        return True

    def _run_updates(self, loader: DataLoader, starts: range, end: int, ends_pass: bool) -> None:
        """Update on the batch at each of `starts`, until the run has to stop. The loader's samples go up to `end`."""
        progress, every = self.progress, self._model.settings.checkpoint_steps
        for start in starts:
            samples = min(self._batch_size, end - start)
            totals = self._update(loader, start, samples)
            progress.advance(progress.position + samples, totals)
            self.observer.update_done(progress, totals)
            self.observer.speed_known(self.trainer.tokens_per_s)
            self.observer.batch_done(partial(self.monitor.summarize_steps, progress.totals))
            if self._signal or self._steps_left == 0:
                return
            if every and progress.iteration % every == 0 and not (ends_pass and start == starts[-1]):
                self.checkpointer.save()  # Calibrating would overwrite the loader's batches.

    def _evaluate(self, split_name: str, source: Samples, epoch: int) -> Metrics | None:
        """None if a signal cuts it short."""
        if self._signal:
            return None
        group, batch_size = self.trainer.group, self.trainer.batcher.pass_batch_size
        accumulator = MetricAccumulator()
        collection = self.monitor.create_collection()
        shard = group.get_shard(source.samples)
        self.observer.pass_started(split_name, epoch, self.settings.last_epoch, -(-len(shard) // batch_size))
        with closing(self.trainer.evaluate(split_name, source, shard, collection)) as batches:
            for batch in batches:
                accumulator.merge(batch)
                self.observer.batch_done(partial(self.monitor.summarize_steps, accumulator))
                if self.stop_request():
                    break
        self._signal = group.largest(self.stop_request())
        accumulator, *other_accumulators = group.gather(accumulator)
        for other in other_accumulators:
            accumulator.merge(other)
        collection = collection.merge_ranks(group.gather)
        return None if self._signal else self.monitor.summarize_pass(accumulator, collection)

    def _result(self, test: Metrics | None) -> TrainResult:
        plan, history = self.trainer.run.plan, self.progress.history
        return TrainResult(
            engine=plan.engine.name,
            steps=self._steps,
            step_ms=self.trainer.step_ms,
            seconds=time.perf_counter() - self._began,
            arena_bytes=plan.layout.arena_bytes,
            predicted_peak_rss_bytes=plan.layout.predicted_peak_rss_bytes,
            peak_rss_bytes=max(self.trainer.group.gather(peak_rss_bytes())),
            train=history[-1].train if history and history[-1].train.samples else None,
            valid=history[-1].valid if history else None,
            test=test,
            history=history,
            stopped_early=(self._out_of_patience or self.observer.requests_stop)
            and self.progress.epoch < self.settings.last_epoch,
            signal=self._signal or None,
            tokens_per_s=self.trainer.tokens_per_s,
        )
