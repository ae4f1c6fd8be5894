"""Classification of each pixel. The output and the label are [height, width, classes]."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.classification import Classification
from nntrainer_cli.tasks.metrics.classes import ClassScores
from nntrainer_cli.tasks.metrics.metric import Scalar, Table, Totals
from nntrainer_cli.tasks.outputs import LazyColumn, OutputColumn


class PixelScores(ClassScores):
    """`iou` has the intersection over union of each class that occurs as a label or as a prediction."""

    scalars = (Scalar("mean_iou", "mean IoU", ".4f", "max"), *ClassScores.scalars)

    def compute(self, totals: Totals) -> dict[str, Any]:
        result = super().compute(totals)
        actual, predicted, correct = self._counts
        counts = zip(
            result["classes"], correct.tolist(), (actual + predicted - correct).tolist(), strict=True
        )
        iou = {each.name: intersection / union for each, intersection, union in counts if union}
        return result | {"iou": iou, "mean_iou": sum(iou.values()) / max(len(iou), 1)}

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        for header, *rows in super().create_tables(result):
            extended = ((*row, f"{result['iou'].get(row[0], 0):.4f}") for row in rows)
            yield [("class", "pixels", *header[2:], "IoU"), *extended]


class Segmentation(Classification):
    _scores_class = PixelScores
    _skips_empty_rows = True

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (OutputColumn("mask", "mask", self.head.dims),)

    def decode_outputs(self, outputs: Array) -> Mapping[str, Column]:
        return {"mask": LazyColumn(lambda output: output.argmax(axis=2), outputs)}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        """Such as `road 61.2%, sky 38.8%`."""
        counts, names = np.bincount(row["mask"].reshape(-1)), self.get_class_names()
        return ", ".join(
            f"{names[index] if names else index} {counts[index] / counts.sum():.1%}"
            for index in np.argsort(-counts, kind="stable").tolist()
            if counts[index]
        )
