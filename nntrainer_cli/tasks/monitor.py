"""The key `monitor`: the metric that selects the best epoch and stops early."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import suggest
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.task import Task


class MonitoredMetric(NamedTuple):
    #: Empty for the whole model's loss, and for a model with one head.
    head: str
    name: str
    goal: Literal["max", "min"]

    @property
    def key(self) -> str:
        return f"{self.head}:{self.name}" if self.head else self.name


def _list_monitorable(tasks: Sequence[Task]) -> Iterator[MonitoredMetric]:
    yield MonitoredMetric("", "loss", "min")
    for task in tasks:
        head = task.head.name if len(tasks) > 1 else ""
        yield MonitoredMetric(head, "loss", "min")
        if "class_weights" in task.head.node.weights:
            yield MonitoredMetric("", "weighted_loss", "min")
        for metric in task.create_validation_metrics():
            yield from (MonitoredMetric(head, each.name, each.goal) for each in metric.scalars if each.goal)


def find_monitored(tasks: Sequence[Task], settings: ModelSettings) -> MonitoredMetric | None:
    """Return what `settings.monitor` names, or None without the key. Raises InputError if `tasks` lack it."""
    if settings.monitor is None:
        return None
    by_key = {each.key.lower(): each for each in _list_monitorable(tasks)}
    key = ":".join(part.strip() for part in settings.monitor.lower().split(":"))
    if key not in by_key:
        raise settings.error("monitor", f"validation has no such metric here; {suggest(key, by_key)}")
    return by_key[key]


def select_validation_metrics(task: Task, monitored: MonitoredMetric | None) -> list[Metric]:
    """Return new metrics for one validation pass: those that each epoch reports, and the one that ranks it."""
    name = "weighted_accuracy"
    if monitored:
        name = monitored.name if monitored.head in ("", task.head.name) else ""
    return [
        metric
        for metric in task.create_validation_metrics()
        if metric.is_always_reported or any(scalar.name == name for scalar in metric.scalars)
    ]
