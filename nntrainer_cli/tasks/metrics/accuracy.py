"""The share of correct predictions."""

from collections.abc import Mapping
from typing import Any, Self

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals


class Accuracy(Metric):
    """Reads a count from the graph, so that a training step keeps no output for it."""

    scalars = (Scalar("accuracy", "accuracy", ".2%", "max"),)
    reads_outputs = False
    is_always_reported = True

    def __init__(self, counter_name: str, predictions_per_sample: int) -> None:
        self._counter_name = counter_name
        self._predictions_per_sample = predictions_per_sample

    def compute(self, totals: Totals) -> dict[str, Any]:
        count = totals.sample_count * self._predictions_per_sample - totals.counters.get("ignored", 0)
        return {"accuracy": totals.counters.get(self._counter_name, 0.0) / count if count else None}


class DecisionAccuracy(Metric):
    """The accuracy after calibration and thresholds, which the graph does not know. `description` joins the result."""

    scalars = (Scalar("threshold", "threshold", ".4g"), *Accuracy.scalars)
    joins_batches = True

    def __init__(self, is_multilabel: bool, description: Mapping[str, Any]) -> None:
        self._is_multilabel, self._description = is_multilabel, description
        self._correct_count = self._count = 0

    def update(self, batch: Batch) -> None:
        pair = [
            each.reshape(-1, 1) if self._is_multilabel else each
            for each in (batch.get_decisions(), batch.labels)
        ]
        for decisions, labels in row_blocks(*pair):
            self._correct_count += int((predicted_classes(decisions) == predicted_classes(labels)).sum())
            self._count += len(labels)

    def merge(self, other: Self) -> None:
        self._correct_count += other._correct_count
        self._count += other._count

    def compute(self, totals: Totals) -> dict[str, Any]:
        return {"accuracy": self._correct_count / self._count, **self._description}


class WeightedAccuracy(Metric):
    """The accuracy with each row weighted by `class_weights`."""

    scalars = (Scalar("weighted_accuracy", "weighted accuracy", ".2%", "max"),)

    def __init__(self) -> None:
        self._correct_weight = self._total_weight = 0.0

    def update(self, batch: Batch) -> None:
        for outputs, labels, weights in row_blocks(batch.outputs, batch.labels, batch.row_weights):
            is_correct = predicted_classes(outputs) == predicted_classes(labels)
            self._correct_weight += float(weights[is_correct].sum(dtype=float))
            self._total_weight += float(weights.sum(dtype=float))

    def merge(self, other: Self) -> None:
        self._correct_weight += other._correct_weight
        self._total_weight += other._total_weight

    def compute(self, totals: Totals) -> dict[str, Any]:
        total = self._total_weight
        return {"weighted_accuracy": self._correct_weight / total if total else None}
