"""Training one fold of one trial, and keeping its weights and its validation outputs."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.errors import NNTrainerError, StopTraining, quietly
from nntrainer_cli.jobs.calibration import bind_calibrator, create_calibrator
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.persistence.weights import save
from nntrainer_cli.jobs.temporary import train_temporarily
from nntrainer_cli.jobs.train import Sets, TrainRequest
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.monitor import find_monitored
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.features import CachedSamples
from nntrainer_cli.training.loop import Observer
from nntrainer_cli.training.monitor import Monitor
from nntrainer_cli.tuning.encoded_samples import encode_small_sets
from nntrainer_cli.tuning.outputs import record_outputs
from nntrainer_cli.tuning.request import Status
from nntrainer_cli.tuning.scoring import BLOCK_COUNT, Score, get_error, score_samples
from nntrainer_cli.tuning.space import Point

#: The fractions of its epochs after which a trial's first fold may be stopped.
CHECKPOINT_FRACTIONS = (0.25, 0.5)


class Job(NamedTuple):
    trial: int
    fold: int
    point: Point
    #: The error above which it stops, at each of `CHECKPOINT_FRACTIONS`.
    thresholds: Sequence[float] = ()
    #: Whether it keeps its weights when the time runs out, because there are no others.
    is_essential: bool = False

    def get_weights_path(self, directory: Path) -> Path:
        return directory / f"{self.trial}-{self.fold}.safetensors"

    def get_outputs_path(self, directory: Path) -> Path:
        return directory / f"{self.trial}-{self.fold}.outputs"


class JobResult(NamedTuple):
    status: Status
    #: The lowest error up to each of `CHECKPOINT_FRACTIONS` that it reached. None where no epoch ends before the last.
    curve: Sequence[float | None] = ()
    score: Score | None = None
    reason: str = ""
    seconds: float = 0.0


class Supervisor(Observer):
    """Stops a run that is behind its `thresholds`, or whose next batch would end after `deadline`."""

    def __init__(self, deadline: float, epochs: int = 1, thresholds: Sequence[float] = ()) -> None:
        self._deadline, self._thresholds = deadline, thresholds
        self._checkpoints = [int(fraction * epochs) for fraction in CHECKPOINT_FRACTIONS]
        self._last_time, self._lowest_error = time.monotonic(), math.inf
        self.curve: list[float | None] = [None for epoch in self._checkpoints if not epoch]
        self.status: Status = "complete"
        #: Called after each batch.
        self.on_batch: Callable[[], object] = int

    def batch_done(self, so_far: object) -> None:
        self.on_batch()
        previous_time, self._last_time = self._last_time, time.monotonic()
        if 2 * self._last_time - previous_time > self._deadline:
            self.status = "unfinished"
            raise StopTraining

    def epoch_done(self, record: EpochRecord, last_epoch: int) -> None:
        assert record.valid
        self._lowest_error = min(self._lowest_error, get_error(record.valid))
        for index, epoch in enumerate(self._checkpoints):
            if epoch and epoch == record.epoch:
                self.curve.append(self._lowest_error)
                if self._thresholds and self._lowest_error > self._thresholds[index]:
                    self.status = "stopped"
                    raise StopTraining

    def complete_curve(self) -> None:
        """After early stopping, the lowest error holds for the later checkpoints too."""
        self.curve += [self._lowest_error] * (len(self._checkpoints) - len(self.curve))


def cache_features(run: Run, sets: Sets, files: ExitStack, observer: Observer) -> Sets:
    batcher = create_batcher(run)
    batcher.expect_training(sets)
    return {name: CachedSamples(batcher, name, samples, files, observer) for name, samples in sets.items()}


@dataclass
class Training:
    """All that a job needs in order to run, in this process or in a forked one."""

    job: Job
    plan: Plan
    sets: Mapping[str, Dataset]
    preprocessing: Preprocessing
    #: The features of `sets`, if the model caches them and an earlier run has computed them.
    cached_sets: Sets | None
    seed: int
    is_only_fold: bool
    records_outputs: bool
    directory: Path
    deadline: float
    check_memory: bool = False

    def run(self, on_batch: Callable[[], object] = int) -> JobResult:
        """It has a context of its own, so that its files are not locked until the command ends."""
        supervisor = Supervisor(self.deadline, self.plan.model.settings.epochs, self.job.thresholds)
        supervisor.on_batch, start_time = on_batch, time.monotonic()
        try:
            score = Context().run(self._train, supervisor)
        except StopTraining:
            score = None
        except NNTrainerError as error:
            return JobResult("failed", supervisor.curve, reason=str(error))
        return JobResult(supervisor.status, supervisor.curve, score, seconds=time.monotonic() - start_time)

    def _train(self, supervisor: Supervisor) -> Score | None:
        model, valid = self.plan.model, self.sets["valid"]
        with quietly(), ExitStack() as files:
            run = Run(self.plan, self.seed, checked=self.check_memory)
            run.preprocessing, cached_sets = self.preprocessing, self.cached_sets
            if not self.plan.compile_options.frozen_front:
                cached_sets = encode_small_sets(self.plan, self.sets)
            elif not cached_sets:
                cached_sets = cache_features(run, self.sets, files, supervisor)
            request = TrainRequest(model.settings.epochs, cached_sets=cached_sets)
            train_temporarily(run, request, supervisor, self.sets)
            if supervisor.status != "complete" and not (self.job.is_essential and run.progress.iteration):
                return None
            if not self.job.fold and any(task.needs_calibration for task in model.tasks):
                if cached_sets and self.plan.compile_options.frozen_front:
                    bind_calibrator(run, cached_sets["valid"], "eval")()
                else:
                    create_calibrator(run, valid)()
            save(run, self.job.get_weights_path(self.directory))
            if supervisor.status != "complete":
                return None
            supervisor.complete_curve()
            if self.records_outputs:
                record_outputs(run, valid, self.job.get_outputs_path(self.directory))
            tasks = model.bind_tasks(get_preprocessing(run), list(self.sets.values()))
            return score_samples(
                run,
                Monitor(tasks, find_monitored(tasks, model.settings)),
                cached_sets["valid"] if cached_sets else valid,
                range(valid.samples),
                BLOCK_COUNT if self.is_only_fold else 1,
                supervisor,
            )
