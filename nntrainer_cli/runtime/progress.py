"""How far a run has come."""

from dataclasses import dataclass, field

from nntrainer_cli.runtime.history import EpochRecord, History
from nntrainer_cli.runtime.metrics import MetricAccumulator, Metrics

#: The loss scale doubles after this many updates without an overflow, up to a bound that float32 holds easily.
GROWTH_UPDATES = 2000
_MAX_LOSS_SCALE = 2.0**64


@dataclass
class Progress:
    """Together with the persistent tensors, this is all that the rest of a run depends on.

    It outlives a call of `train`, so that the next call can go on.
    """

    epoch: int = 0  # finished epochs
    iteration: int = 0  # finished updates
    first_iteration: int = 0  # where this run began, which a limit on steps counts from
    position: int = 0  # samples of the current epoch that are done
    totals: MetricAccumulator = field(default_factory=MetricAccumulator)  # of those samples
    best: tuple[float, float] | None = None  # the highest `Metrics.merit` of validation
    lowest_loss: float | None = None  # the lowest `Metrics.stopping_loss` of validation
    stale_epochs: int = 0  # since it last fell
    loss_scale: float | None = None  # None until a step has scaled its loss
    good_updates: int = 0  # since the scale last changed
    history: History = field(default_factory=History)  # this run's finished epochs

    def begin(self) -> None:
        """Start a new run from the present weights: a limit on steps counts from here, and the history is empty."""
        self.first_iteration, self.history = self.iteration, History()

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.stale_epochs >= patience

    def count_update(self) -> None:
        self.iteration += 1

    def advance(self, position: int, totals: MetricAccumulator) -> None:
        self.position = position
        self.totals.merge(totals)

    def finish_epoch(self, record: EpochRecord) -> None:
        self.epoch, self.position, self.totals = record.epoch, 0, MetricAccumulator()
        self.history.append(record)

    def keep_scale(self, scale: float, overflowed: bool) -> None:
        """Record an update that succeeded at this loss scale, and double the scale once enough have."""
        self.loss_scale, self.good_updates = scale, 1 if overflowed else self.good_updates + 1
        if self.good_updates >= GROWTH_UPDATES:
            self.loss_scale, self.good_updates = min(2 * scale, _MAX_LOSS_SCALE), 0

    def judge(self, valid: Metrics, min_delta: float, first_epoch: int = 0) -> bool:
        """Record an epoch's validation, for early stopping and the best weights. Returns whether it is the best yet.

        Epochs before `first_epoch` are compared with no other.
        """
        if 0 < self.epoch <= first_epoch:
            self.best = self.lowest_loss = None
        if self.lowest_loss is None or valid.stopping_loss < self.lowest_loss - min_delta:
            self.lowest_loss, self.stale_epochs = valid.stopping_loss, 0
        else:
            self.stale_epochs += 1
        is_best = self.best is None or valid.merit > self.best
        if is_best:
            self.best = valid.merit
        return is_best
