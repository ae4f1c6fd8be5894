"""Each output is a class of its own, by default predicted from 0.5 on. A sample may have any number of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import CountCorrect
from nntrainer_cli.ops.tensor import Array, Tensor
from nntrainer_cli.tasks.classifier import Classifier
from nntrainer_cli.tasks.head import LabelSource
from nntrainer_cli.tasks.metrics.accuracy import Accuracy
from nntrainer_cli.tasks.metrics.classes import ClassScores
from nntrainer_cli.tasks.metrics.log_loss import LogLoss
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals
from nntrainer_cli.tasks.outputs import LazyColumn, OutputColumn

if TYPE_CHECKING:
    from nntrainer_cli.tasks.report.section import Section


class LabelScores(ClassScores):
    """`exact_match` is the share of the samples whose labels are all right.

    `balanced_accuracy` is the mean over the labels. The baseline predicts each label's more frequent value.
    """

    scalars = (Scalar("exact_match", "exact match", ".2%", "max"), *ClassScores.scalars)
    _exact_count = _row_count = 0

    def update(self, batch: Batch) -> None:
        for outputs, labels in row_blocks(batch.get_decisions(), batch.labels):
            actual, predicted = labels >= 0.5, outputs >= 0.5
            self._counts += [each.sum(axis=0) for each in (actual, predicted, actual & predicted)]
            self._exact_count += int((actual == predicted).all(axis=1).sum())
            self._row_count += len(actual)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._exact_count += other._exact_count
        self._row_count += other._row_count

    def _compute_balance(self) -> dict[str, Any]:
        actual, predicted, correct = self._counts
        totals = np.stack([actual, self._row_count - actual])
        hits = np.stack([correct, totals[1] - predicted + correct])
        value_counts = np.maximum((totals > 0).sum(axis=0), 1)
        priors = actual[actual > 0] / self._row_count
        baseline = {
            "accuracy": float(totals.max(axis=0).mean()) / max(self._row_count, 1),
            "balanced_accuracy": float((1 / value_counts).mean()),
            "macro_f1": float((2 * priors / (1 + priors))[priors > 0.5].sum()) / max(len(priors), 1),
        }
        recalls = (hits / np.maximum(totals, 1)).sum(axis=0) / value_counts
        return {"balanced_accuracy": float(recalls.mean()), "baseline": baseline}

    def compute(self, totals: Totals) -> dict[str, Any]:
        return super().compute(totals) | {"exact_match": self._exact_count / totals.sample_count}


class MultiLabel(Classifier):
    """Its `accuracy` is the share of the labels that are right."""

    decodes_first_head_only = True
    is_multilabel = True

    def create_metrics(self) -> Sequence[Metric]:
        dims = self.head.dims
        return (
            Accuracy("matched", dims.size),
            LabelScores(dims.width, self.get_stored_classes()),
            self.create_ranking(),
            LogLoss(dims.width, is_binary=True),
        )

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        from nntrainer_cli.tasks.report.classes import create_label_sections

        return create_label_sections(metrics, self.get_stored_classes())

    def trace_counters(self, output: Tensor, label: Tensor) -> dict[str, Tensor]:
        return {"matched": CountCorrect()(output.reshape(-1, 1), label.reshape(-1, 1))}

    def diagnose_labels(self, dataset: LabelSource) -> str | None:
        if "class_weights" not in self.head.node.weights:
            return None
        return (
            "'class_weights' weighs a sample by its classes, so one with none is not learnt; remove the key"
        )

    def update_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """The first head is stored under its name too, which the flat key `multi_label` lists."""
        return super().update_preprocessing(preprocessing).update_head(self.head.name, {"multi_label": True})

    def get_class_names(self) -> Sequence[str]:
        names = self.get_stored_classes()
        return names if len(names) == self.head.dims.width else ()

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (OutputColumn("classes", "list"),)

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        names = self.get_class_names()

        def list_classes(output: Array) -> list[str]:
            indices = np.flatnonzero(output >= 0.5).tolist()
            return [names[index] if names else str(index) for index in indices]

        decisions = self.decision_rule.compute_decisions(outputs) if self.decision_rule else outputs
        return {"classes": LazyColumn(list_classes, decisions)}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        return ", ".join(row["classes"]) or "(none)"
