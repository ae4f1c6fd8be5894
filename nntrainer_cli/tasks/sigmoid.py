"""Several sigmoids, before their labels are known. They may turn out to be classes, multi-label or a regression."""

from collections.abc import Sequence

from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.tasks.classification import Classification
from nntrainer_cli.tasks.classifier import Classifier
from nntrainer_cli.tasks.metrics.metric import Metric
from nntrainer_cli.tasks.multilabel import MultiLabel
from nntrainer_cli.tasks.regression import Regression
from nntrainer_cli.tasks.task import Task


class Sigmoid(Classifier):
    """The graph and the plan provide for all three."""

    def _create_candidates(self) -> list[Task]:
        return [cls(self.head, self.preprocessing) for cls in (Classification, MultiLabel, Regression)]

    def create_metrics(self) -> Sequence[Metric]:
        """Return those of the candidate that needs the most memory."""
        candidates = (task.create_metrics() for task in self._create_candidates())
        return max(candidates, key=lambda metrics: sum(metric.estimate_memory() for metric in metrics))

    def create_validation_metrics(self) -> Sequence[Metric]:
        return [metric for task in self._create_candidates() for metric in task.create_validation_metrics()]

    def trace_counters(self, output: Tensor, label: Tensor) -> dict[str, Tensor]:
        counters = (task.trace_counters(output, label) for task in self._create_candidates())
        return {name: tensor for each in counters for name, tensor in each.items()}
