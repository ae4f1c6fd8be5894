"""Precision, recall and F1 of whole entities, as seqeval computes them by default."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from nntrainer_cli.data.tags import MIN_CONTEXT_TOKENS, TagSet
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.metrics.classes import ClassScore
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Table, Totals


def _compute_scores(name: str, actual: int, predicted: int, correct: int) -> ClassScore:
    f1 = 2 * correct / max(actual + predicted, 1)
    return ClassScore(name, actual, correct / max(predicted, 1), correct / max(actual, 1), f1)


class EntityScores(Metric):
    """An entity is correct if its type and both of its ends are. Samples must come, and merge, in order.

    The windows of a long text are joined first. A window continues the previous sample if its first label follows
    `MIN_CONTEXT_TOKENS` tokens or more.
    """

    scalars = (
        Scalar("precision", "precision", ".4f", "max"),
        Scalar("recall", "recall", ".4f", "max"),
        Scalar("f1", "F1", ".4f", "max"),
        Scalar("macro_f1", "macro-F1", ".4f", "max"),
    )

    def __init__(self, tag_set: TagSet) -> None:
        self._tag_set = tag_set
        #: By type.
        self._actual, self._predicted, self._correct = Counter[str](), Counter[str](), Counter[str]()
        #: Each word's actual and predicted class id in turn, for the text that may still continue.
        self._pending = array("i")
        #: The same before the first start of a text, which may continue another rank's. None until there is a start.
        self._leading: array[int] | None = None

    def update(self, batch: Batch) -> None:
        for outputs, labels in zip(batch.outputs[:, 0], batch.labels[:, 0], strict=True):
            positions = np.flatnonzero(labels.any(axis=1))
            if positions.size and positions[0] < MIN_CONTEXT_TOKENS:
                self._start_text()
            pairs = np.stack([labels.argmax(axis=1), outputs.argmax(axis=1)], axis=1)
            self._pending.extend(pairs[positions].ravel().tolist())

    def _start_text(self) -> None:
        if self._leading is None:
            self._leading = self._pending
        else:
            self._count_entities(self._pending)
        self._pending = array("i")

    def _count_entities(self, class_ids: array[int]) -> None:
        actual = set(self._tag_set.decode_ids(class_ids[::2]))
        self._actual.update(entity.type for entity in actual)
        for entity in self._tag_set.decode_ids(class_ids[1::2]):
            self._predicted[entity.type] += 1
            self._correct[entity.type] += entity in actual

    def merge(self, other: Self) -> None:
        if other._leading is not None:
            self._pending += other._leading
            self._start_text()
        self._pending += other._pending
        self._actual += other._actual
        self._predicted += other._predicted
        self._correct += other._correct

    def compute(self, totals: Totals) -> dict[str, Any]:
        final = EntityScores(self._tag_set)
        final.merge(self)
        final._count_entities(final._leading or array("i"))
        final._count_entities(final._pending)
        counters = final._actual, final._predicted, final._correct
        names = sorted(final._actual + final._predicted)
        classes = [_compute_scores(name, *(each[name] for each in counters)) for name in names]
        overall = _compute_scores("", *(each.total() for each in counters))
        return {
            "precision": overall.precision,
            "recall": overall.recall,
            "f1": overall.f1,
            "macro_f1": sum(each.f1 for each in classes) / max(len(classes), 1),
            "classes": classes,
        }

    def estimate_memory(self) -> int:
        return overheads.BYTES_PER_CLASS_METRICS * len(self._tag_set.types)

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        rows = (
            (each.name, each.samples, f"{each.precision:.4f}", f"{each.recall:.4f}", f"{each.f1:.4f}")
            for each in result["classes"]
        )
        yield [("type", "entities", "precision", "recall", "F1"), *rows]
