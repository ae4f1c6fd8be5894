"""A language model that learns from chosen and rejected answers, by DPO. Its loss is the mean over the pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.ops.preference import PreferenceLoss
from nntrainer_cli.ops.tensor import INDEX, Spec, Tensor
from nntrainer_cli.tasks.metrics.metric import Metric, Scalar, Totals
from nntrainer_cli.tasks.task import Task, TracedLoss


class Rewards(Metric):
    """A sequence's reward is beta times its log-probability ratio to the reference. A tie counts as wrong."""

    scalars = (
        Scalar("reward_accuracy", "reward accuracy", ".2%", goal="max"),
        Scalar("reward_margin", "reward margin", goal="max"),
    )
    reads_outputs = False

    def compute(self, totals: Totals) -> dict[str, Any]:
        return {each.name: totals.counters[each.name] / totals.sample_count for each in self.scalars}


class Preference(Task):
    replaces_loss = True

    def create_metrics(self) -> Sequence[Metric]:
        return (Rewards(),)

    def trace_loss(self, inputs: Sequence[Tensor], settings: ModelSettings) -> TracedLoss:
        (scores,) = inputs
        labels = [
            Tensor.new(name, "label", Spec(scores.shape[:1], dtype), self.head.node.name)
            for name, dtype in (("members", INDEX), ("offsets", np.dtype(np.float64)))
        ]
        total, correct, margin_sum = PreferenceLoss(settings.beta).emit(scores, *labels)
        return TracedLoss(
            total, labels, {"scored": scores, "reward_accuracy": correct, "reward_margin": margin_sum}
        )
