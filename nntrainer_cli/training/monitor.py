"""The metrics of a training run's passes, and how its epochs rank."""

from collections.abc import Sequence
from dataclasses import replace

from nntrainer_cli.runtime.metrics import UNDEFINED, MetricAccumulator, MetricCollection, Metrics, Selection
from nntrainer_cli.tasks.monitor import MonitoredMetric, select_validation_metrics
from nntrainer_cli.tasks.task import Task


class Monitor:
    """Training steps report what the graph counts. Validation and test passes add the monitored metric."""

    def __init__(self, tasks: Sequence[Task], monitored: MonitoredMetric | None) -> None:
        self._tasks = tasks
        self._monitored = monitored
        self._reported = MetricCollection(
            {task.head.name: [m for m in task.create_metrics() if m.is_always_reported] for task in tasks}
        )

    def summarize_steps(self, accumulator: MetricAccumulator) -> Metrics:
        return self._reported.compute(accumulator)

    def create_collection(self) -> MetricCollection:
        """Return the metrics to update in one validation or test pass."""
        return MetricCollection(
            {task.head.name: select_validation_metrics(task, self._monitored) for task in self._tasks}
        )

    def summarize_pass(self, accumulator: MetricAccumulator, collection: MetricCollection) -> Metrics:
        """The loss breaks a tie, and a monitored value that is undefined or not finite ranks last."""
        reported, computed = self.summarize_steps(accumulator), collection.compute(accumulator)
        if "weighted_loss" in accumulator.sums:
            computed = computed.with_value(
                "weighted_loss", accumulator.average(accumulator.sums["weighted_loss"])
            )
        if self._monitored:
            key, value = self._monitored.key, computed.get_value(self._monitored.key)
            if value is None or not abs(value) < -UNDEFINED:
                return replace(reported, selection=Selection(key, (UNDEFINED, -reported.loss)))
            merit = float(value if self._monitored.goal == "max" else -value), -reported.loss
            return replace(reported.with_value(key, float(value)), selection=Selection(key, merit))
        if "weighted_loss" not in computed.values:
            return reported
        merit = computed.average_heads("weighted_accuracy", "accuracy"), -computed.weighted_loss
        return replace(reported, selection=Selection("", merit))
