"""Decoding a classifier's head after the first, whose classes are not ranked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.outputs import OutputColumn
from nntrainer_cli.tasks.task import Task


class BestClass(Task):
    def __init__(self, classifier: Task) -> None:
        super().__init__(classifier.head, classifier.preprocessing)
        self._names = classifier.get_class_names()
        self.decision_rule = classifier.decision_rule

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return OutputColumn("class"), OutputColumn("score")

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        scores, names = outputs.reshape(len(outputs), -1), self._names
        if scores.shape[1] == 1:
            scores = np.hstack([1 - scores, scores])
        indices = (self.decision_rule.compute_decisions(scores) if self.decision_rule else scores).argmax(
            axis=1
        )
        classes = list(map(names.__getitem__ if names else str, indices.tolist()))
        return {"class": classes, "score": scores[np.arange(len(scores)), indices]}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        return f"{row['class']} {row['score']:.4f}"
