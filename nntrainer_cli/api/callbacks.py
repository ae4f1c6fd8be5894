"""A caller's functions that follow training."""

from collections.abc import Callable
from dataclasses import dataclass

from nntrainer_cli.errors import StopTraining
from nntrainer_cli.runtime.history import EpochRecord
from nntrainer_cli.runtime.metrics import MetricAccumulator
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.training.loop import Observer


@dataclass(frozen=True, slots=True)
class StepRecord:
    #: The epoch that the update belongs to, counting from 1.
    epoch: int
    #: The updates so far, over all epochs.
    steps: int
    #: The mean loss of the update's batch, before the update.
    loss: float
    samples: int


class CallbackObserver(Observer):
    def __init__(
        self,
        on_step: Callable[[StepRecord], object] | None,
        on_epoch: Callable[[EpochRecord], object] | None,
    ) -> None:
        self._on_step, self._on_epoch, self.uses_run = on_step, on_epoch, on_step is not None

    def _call[T](self, callback: Callable[[T], object], record: T) -> None:
        try:
            callback(record)
        except StopTraining:
            self.requests_stop = True

    def update_done(self, progress: Progress, totals: MetricAccumulator) -> None:
        if self._on_step:
            loss = totals.average(totals.loss)
            self._call(
                self._on_step, StepRecord(progress.epoch + 1, progress.iteration, loss, totals.samples)
            )

    def epoch_done(self, record: EpochRecord, last_epoch: int) -> None:
        if self._on_epoch:
            self._call(self._on_epoch, record)
