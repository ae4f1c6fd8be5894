"""Metrics by class: precision, recall and F1, and the confusion matrix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Table, Totals

#: Above this many classes the confusion matrix, which grows with their square, is left out.
MAX_CONFUSION_CLASSES = 256
#: A larger confusion matrix does not fit a terminal; `--json` has it.
_MAX_PRINTED_CLASSES = 30
_MAX_NAMED_CLASSES = 5


@dataclass(frozen=True)
class ClassScore:
    """A ratio whose denominator is 0 is given as 0."""

    name: str
    samples: int
    precision: float
    recall: float
    f1: float


def get_class_name(names: Sequence[str], index: int) -> str:
    return names[index] if index < len(names) else str(index)


def _read_classes(batch: Batch, skips_empty_rows: bool) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of actual and predicted classes. An empty row is a label of zeros, as opposed to the class id 0."""
    for outputs, labels in row_blocks(batch.get_decisions(), batch.labels):
        rows = labels.any(axis=1) if skips_empty_rows and labels.shape[1] > 1 else slice(None)
        yield predicted_classes(labels)[rows], predicted_classes(outputs)[rows]


class ClassScores(Metric):
    """`macro_f1` is the mean over the classes that occur as a label or as a prediction, and `balanced_accuracy` the
    mean recall of those that occur as a label. The baseline predicts the majority class.
    """

    scalars: ClassVar[Sequence[Scalar]] = (
        Scalar("balanced_accuracy", "balanced accuracy", ".2%", "max", is_secondary=True),
        Scalar("macro_f1", "macro-F1", ".4f", "max"),
    )
    joins_batches = True

    def __init__(self, class_count: int, names: Sequence[str], skips_empty_rows: bool = False) -> None:
        self._names, self._skips_empty_rows = names, skips_empty_rows
        #: For each class, how often it is the label, the prediction, and both.
        self._counts = np.zeros((3, class_count), np.int64)

    def update(self, batch: Batch) -> None:
        actual, predicted, correct = self._counts
        for labels, predictions in _read_classes(batch, self._skips_empty_rows):
            np.add.at(actual, labels, 1)
            np.add.at(predicted, predictions, 1)
            np.add.at(correct, labels[labels == predictions], 1)

    def merge(self, other: Self) -> None:
        self._counts += other._counts

    def compute(self, totals: Totals) -> dict[str, Any]:
        classes = [
            ClassScore(
                get_class_name(self._names, index),
                actual,
                correct / max(predicted, 1),
                correct / max(actual, 1),
                2 * correct / max(actual + predicted, 1),
            )
            for index, (actual, predicted, correct) in enumerate(zip(*self._counts.tolist(), strict=True))
        ]
        seen = [each.f1 for each, occurs in zip(classes, self._counts.any(axis=0), strict=True) if occurs]
        return self._compute_balance() | {
            "macro_f1": sum(seen) / max(len(seen), 1),
            "classes": classes,
            "missed_classes": [each.name for each in classes if each.samples and not each.recall] or None,
        }

    def _compute_balance(self) -> dict[str, Any]:
        """Return `balanced_accuracy` and the `baseline`."""
        actual, _, correct = self._counts[:, self._counts[0] > 0]
        if not len(actual):
            return {}
        prior = float(actual.max() / actual.sum())
        baseline = {
            "accuracy": prior,
            "balanced_accuracy": 1 / len(actual),
            "macro_f1": 2 * prior / (1 + prior) / len(actual),
        }
        return {"balanced_accuracy": float((correct / actual).mean()), "baseline": baseline}

    def estimate_memory(self) -> int:
        """The names of the classes are not included."""
        return overheads.BYTES_PER_CLASS_METRICS * len(self._counts[0])

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        rows = (
            (each.name, each.samples, f"{each.precision:.4f}", f"{each.recall:.4f}", f"{each.f1:.4f}")
            for each in result["classes"]
        )
        yield [("class", "samples", "precision", "recall", "F1"), *rows]

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        if not (missed := result.get("missed_classes")):
            return None
        names = ", ".join(f"'{name}'" for name in missed[:_MAX_NAMED_CLASSES])
        if len(missed) > _MAX_NAMED_CLASSES:
            names += f" and {len(missed) - _MAX_NAMED_CLASSES} more"
        return f"the model finds none of the {'classes' if len(missed) > 1 else 'class'} {names} (recall 0)"


class ConfusionMatrix(Metric):
    """`confusion_matrix[i][j]` counts the samples of class i that are predicted as j."""

    joins_batches = True

    def __init__(self, class_count: int, names: Sequence[str], skips_empty_rows: bool = False) -> None:
        self._names, self._skips_empty_rows = names, skips_empty_rows
        self._matrix = np.zeros((class_count, class_count), np.int64)

    def update(self, batch: Batch) -> None:
        for pairs in _read_classes(batch, self._skips_empty_rows):
            np.add.at(self._matrix, pairs, 1)

    def merge(self, other: Self) -> None:
        self._matrix += other._matrix

    def compute(self, totals: Totals) -> dict[str, Any]:
        return {"confusion_matrix": self._matrix.tolist()}

    def estimate_memory(self) -> int:
        return overheads.BYTES_PER_CONFUSION_CELL * self._matrix.size

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        matrix = result["confusion_matrix"]
        if len(matrix) <= _MAX_PRINTED_CLASSES:
            rows = ((get_class_name(self._names, index), index, *row) for index, row in enumerate(matrix))
            yield [("actual \\ predicted", "", *range(len(matrix))), *rows]
