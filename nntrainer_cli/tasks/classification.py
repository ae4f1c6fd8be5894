"""Each row of the output scores the classes, of which one is right. A single output is the second of two classes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from nntrainer_cli.ops.loss import CountCorrect
from nntrainer_cli.ops.tensor import INDEX, Tensor
from nntrainer_cli.tasks.classifier import Classifier
from nntrainer_cli.tasks.head import LabelSource, read_dense_labels, sums_to_one
from nntrainer_cli.tasks.metrics.accuracy import Accuracy, WeightedAccuracy
from nntrainer_cli.tasks.metrics.classes import MAX_CONFUSION_CLASSES, ClassScores, ConfusionMatrix
from nntrainer_cli.tasks.metrics.log_loss import LogLoss
from nntrainer_cli.tasks.metrics.metric import Metric

if TYPE_CHECKING:
    from nntrainer_cli.tasks.report.section import Section


class Classification(Classifier):
    has_exclusive_classes = True
    decodes_first_head_only = True
    _scores_class = ClassScores
    #: Whether the metrics leave out a row whose label is all zeros.
    _skips_empty_rows = False

    def create_metrics(self) -> Sequence[Metric]:
        dims, names = self.head.dims, self.get_stored_classes()
        class_count = max(2, dims.width)
        scores = self._scores_class(class_count, names, self._skips_empty_rows)
        metrics = [Accuracy("correct", dims.size // dims.width), scores]
        if dims.size == dims.width:
            metrics.append(self.create_ranking())
        if not self._skips_empty_rows:
            metrics.append(LogLoss(dims.width, is_binary=dims.width == 1))
        if class_count <= MAX_CONFUSION_CLASSES:
            metrics.append(ConfusionMatrix(class_count, names, self._skips_empty_rows))
        return metrics

    def create_validation_metrics(self) -> Sequence[Metric]:
        metrics = self.create_metrics()
        return [*metrics, WeightedAccuracy()] if "class_weights" in self.head.node.weights else metrics

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        from nntrainer_cli.tasks.report.classes import create_class_sections

        return create_class_sections(metrics, self.get_stored_classes(), self._skips_empty_rows)

    def trace_counters(self, output: Tensor, label: Tensor) -> dict[str, Tensor]:
        if self._skips_empty_rows and label.dtype != INDEX:
            return {
                "correct": CountCorrect("ignored")(output, label),
                "ignored": CountCorrect("only")(output, label),
            }
        return {"correct": CountCorrect()(output, label)}

    def get_class_names(self) -> Sequence[str]:
        names = self.get_stored_classes()
        return names if len(names) == max(2, self.head.dims.width) else ()

    def diagnose_labels(self, dataset: LabelSource) -> str | None:
        """A row of zeros is a position that does not count."""
        if self.head.node.head != "classes" or self.head.dims.width == 1:
            return None
        for labels in read_dense_labels(self.head, dataset):
            if (sums_to_one(labels, 3) | ~labels.any(axis=3)).all():
                continue
            prefix = f"the softmax runs over the width (axis 3) of {self.head.dims}, but the labels"
            for axis, name, direction in ((1, "channels", "2,3,1"), (2, "height", "1,3,2")):
                if labels.shape[axis] > 1 and sums_to_one(labels, axis).all():
                    return (
                        f"{prefix} add up to 1 over the {name} (axis {axis}); bring that axis last, in the labels "
                        f"and with a permute layer ('direction = {direction}')"
                    )
            return (
                f"{prefix} do not add up to 1 there; for several classes at once, use 'activation = sigmoid'"
            )
        return None
