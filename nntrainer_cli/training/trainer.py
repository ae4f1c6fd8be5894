"""Runs one update of the weights, or one pass of evaluation.

A `Batcher` splits each batch into micro-batches and among the ranks. The epoch loop sees neither.
"""

import math
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import RunError
from nntrainer_cli.ops.control import GradientOverflowError, LossNotFiniteError
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.runtime.metrics import MetricAccumulator, MetricCollection
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.training.batching.batcher import Batcher, MicroBatch
from nntrainer_cli.training.data_loader import DataLoader, Samples
from nntrainer_cli.training.distributed.group import ProcessGroup

#: `step_ms` is the median over at most this many of the latest updates.
_TIMED_STEPS = 2000
DEFAULT_LOSS_SCALE = 65536.0


def first_loss_scale(settings: ModelSettings) -> float:
    return settings.loss_scale if settings.given("loss_scale") else DEFAULT_LOSS_SCALE


class NotFiniteError(RunError):
    """The loss is a NaN or an infinity."""


def _add_results(accumulator: MetricAccumulator, micro_batch: MicroBatch) -> None:
    supervised_count = micro_batch.loss_weight if micro_batch.token_count else None
    if micro_batch.sample_count:
        accumulator.add(micro_batch.program, micro_batch.sample_count, supervised_count)


class Trainer:
    def __init__(self, batcher: Batcher) -> None:
        run = batcher.run
        self.batcher, self.run, self.group = batcher, run, batcher.group
        self._rate_schedule = run.plan.model.rate_schedule
        self._first_loss_scale = first_loss_scale(run.plan.model.settings)
        self._seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._token_count, self._total_seconds = 0, 0.0
        self._checked_sample_counts: set[int] = set()

    @property
    def step_ms(self) -> float | None:
        """The median time of an update, without reading data."""
        return 1000 * sorted(self._seconds)[len(self._seconds) // 2] if self._seconds else None

    @property
    def tokens_per_s(self) -> float | None:
        """The throughput of the updates, without reading data. None unless the rows are tokens."""
        return self._token_count / self._total_seconds if self._token_count else None

    def set_update_count(self, update_count: int) -> None:
        """Fit the learning-rate schedule to a run that ends after `update_count` updates."""
        if self._rate_schedule:
            self._rate_schedule = self._rate_schedule.fit_to_run(update_count)

    def update(
        self, loader: DataLoader, start: int, samples: int, rate: float | None = None
    ) -> MetricAccumulator:
        """Train on the `samples` samples from position `start` of the epoch, at `rate` or else the schedule's.

        With loss scaling, a step that overflows ends before any weight or statistic has changed. It is then run again
        at half the scale.
        """
        run, progress = self.run, self.run.progress
        if rate is None:
            rate = self._rate_schedule(progress.iteration) if self._rate_schedule else 0.0
        step = {Step.LEARNING_RATE: rate, Step.ITERATION: progress.iteration}
        if not run.plan.compile_options.scaled:
            return self._run_update(loader, start, samples, step)
        scale = first_scale = progress.loss_scale or self._first_loss_scale
        while True:
            try:
                accumulator = self._run_update(loader, start, samples, step | {Step.LOSS_SCALE: scale})
            except GradientOverflowError:
                if scale <= 1:
                    raise NotFiniteError(
                        f"update {progress.iteration + 1} overflows at a loss scale of {scale:g}: a gradient or a "
                        "saved activation exceeds float16's range (65504); scale the inputs, lower the rate or use "
                        "model_tensor_type = FP32-FP32"
                    ) from None
                scale = max(scale / 2, 1.0)
            else:
                progress.keep_scale(scale, overflowed=scale < first_scale)
                return accumulator

    def _run_update(
        self, loader: DataLoader, start: int, samples: int, step: dict[Step, float]
    ) -> MetricAccumulator:
        """Run each micro-batch. With gradient accumulation, a last program applies the sum of their gradients."""
        accumulator, seconds, token_count = MetricAccumulator(), 0.0, 0
        for index, micro_batch in enumerate(self.batcher.split_update(loader, start, samples)):
            if micro_batch.sample_count not in self._checked_sample_counts:
                self._checked_sample_counts.add(micro_batch.sample_count)
                self.group.check_lined_up(micro_batch.program.schedule)
            step[Step.SAMPLES] = micro_batch.total_loss_weight
            step[Step.FIRST_SAMPLE] = micro_batch.first_row
            step[Step.FIRST_PART] = index == 0
            self.run.set_step(step)
            seconds += self._time_program(micro_batch.program, micro_batch.inputs_changed)
            seconds += micro_batch.preparation_seconds
            _add_results(accumulator, micro_batch)
            token_count += micro_batch.token_count
        if self.run.plan.workload.micro_batch:
            seconds += self._time_program(self.run.program("apply", 0), False)
        self._seconds.append(seconds)
        self._token_count += token_count
        self._total_seconds += seconds
        return accumulator

    def _time_program(self, program: Program, input_buffers_changed: bool) -> float:
        began = time.perf_counter()
        try:
            program.run(input_buffers_changed)
        except LossNotFiniteError:
            update = self.run.progress.iteration + 1
            raise not_finite(f"the loss is not finite at update {update}", program, self.group) from None
        return time.perf_counter() - began

    def evaluate(
        self,
        split_name: str,
        source: Samples,
        positions: range,
        collection: MetricCollection,
        mode: Mode = "eval",
    ) -> Generator[MetricAccumulator]:
        """Update `collection` with each batch of the samples at `positions`, and yield the batch's totals.

        `collection` is complete only once the generator is exhausted.
        In `eval` mode a loss that is not finite ends the run here, so that weights which have diverged are never saved.
        """
        updaters = collection.create_updaters()
        with closing(self.batcher.split_pass(mode, source, positions)) as batches:
            for micro_batches in batches:
                accumulator = MetricAccumulator()
                for micro_batch in micro_batches:
                    program = micro_batch.program
                    program.run()
                    if mode == "eval" and not math.isfinite(program.results["loss"].item()):
                        message = f"the loss on the {split_name} set is not finite"
                        raise not_finite(message, program, ProcessGroup())
                    _add_results(accumulator, micro_batch)
                    for updater in updaters:
                        updater.update(program)
                yield accumulator
        for updater in updaters:
            updater.flush()


def not_finite(what: str, program: Program, group: ProcessGroup) -> NotFiniteError:
    """The error to raise, which names the first layer whose output was not finite."""
    from nntrainer_cli.training.nan_search import locate_nan

    return NotFiniteError(f"{what}: {locate_nan(program, group)}")
