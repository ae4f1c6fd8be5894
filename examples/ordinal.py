"""A plug-in with a task: ordinal regression, for labels that are ordered levels such as ratings from 0 to 4.

End the model with a dense layer of one unit less than there are levels, and set `loss = ordinal` and
`monitor = kappa` in [Model]. Then:

nntrainer train model.ini --plugin examples/ordinal.py
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from nntrainer_cli import plugin
from nntrainer_cli.plugin import Array, Batch, LabelSource, OutputColumn, RunContext, Scalar, Tensor, Totals


@plugin.register("ordinal")
class OrdinalLoss(plugin.Layer):
    """Input k is the logit of "the level is above k". The output is the expected level, and the label is the level."""

    takes_label = True
    task_name = "ordinal"

    def finalize(self, ctx: plugin.InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error(None, f"the input is {ctx.input}; expected one row of logits")

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        shape, threshold_count = (x.shape[0], 1, 1, 1), x.shape[3]
        level = ctx.label(shape)
        # For an integer level, relu(level - k) - relu(level - k - 1) is 1 if the level is above k, and else 0.
        ramps = [plugin.activate(plugin.Affine(1, -k)(level), "relu") for k in range(threshold_count + 1)]
        is_above = plugin.combine("subtract", plugin.concat(ramps[:-1], 3), plugin.concat(ramps[1:], 3))
        ctx.add_loss(plugin.Loss("cross_sigmoid")(x, is_above, None), divisor=threshold_count)
        return plugin.sum_to(plugin.activate(x, "sigmoid"), shape)


def round_to_levels(values: Array, level_count: int) -> Array:
    levels: Array = np.clip(np.rint(values), 0, level_count - 1).astype(np.int64).reshape(-1)
    return levels


class QuadraticKappa(plugin.Metric):
    """Cohen's kappa with quadratic weights: 1 for full agreement, and 0 for that of chance."""

    scalars = (Scalar("kappa", "quadratic kappa", ".4f", goal="max"),)

    def __init__(self, level_count: int) -> None:
        self.counts = np.zeros((level_count, level_count), np.int64)  # by label and prediction

    def update(self, batch: Batch) -> None:
        for labels, outputs in plugin.blocks(batch.labels, batch.outputs):
            actual, predicted = (round_to_levels(each, len(self.counts)) for each in (labels, outputs))
            np.add.at(self.counts, (actual, predicted), 1)

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def compute(self, totals: Totals) -> dict[str, Any]:
        levels = np.arange(len(self.counts))
        weights = np.subtract.outer(levels, levels) ** 2
        by_chance = np.outer(self.counts.sum(axis=1), self.counts.sum(axis=0)) / self.counts.sum()
        expected = float((weights * by_chance).sum())
        return {"kappa": 1 - float((weights * self.counts).sum()) / expected if expected else None}

    def estimate_memory(self) -> int:
        return 4 * self.counts.nbytes


@plugin.register_task("ordinal")
class Ordinal(plugin.Task):
    @property
    def level_count(self) -> int:
        return self.head.node.input_dims[0].width + 1

    def create_metrics(self) -> Sequence[plugin.Metric]:
        return (QuadraticKappa(self.level_count),)

    def diagnose_labels(self, dataset: LabelSource) -> str | None:
        for labels in dataset.label_chunks(self.head.label_index):
            if (labels.reshape(-1) != round_to_levels(labels, self.level_count)).any():
                return f"expected labels that are integers from 0 to {self.level_count - 1}"
        return None

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (OutputColumn("level"),)

    def get_value_names(self) -> Sequence[str]:
        return ("expected_level",)

    def decode_outputs(self, outputs: Array) -> Mapping[str, Array]:
        return {"level": round_to_levels(outputs, self.level_count)}
