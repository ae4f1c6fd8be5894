"""Object detection: the boxes, or only the centres, that a `detection` layer finds."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.columns import Column
from nntrainer_cli.errors import InputError
from nntrainer_cli.layers.detection import Detection as DetectionLayer
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.metrics.boxes import (
    DEFAULT_THRESHOLD,
    MAX_DETECTIONS,
    BoxScores,
    CentreScores,
    Detector,
)
from nntrainer_cli.tasks.metrics.metric import Batch, Metric
from nntrainer_cli.tasks.outputs import LazyColumn, OutputColumn, OutputOptions
from nntrainer_cli.tasks.task import Task

_BOXES = OutputColumn("boxes", "records", headers=("class", "score", "left", "top", "right", "bottom"))
_CENTRES = OutputColumn("centres", "records", headers=("class", "score", "x", "y"))


class Detection(Task):
    needs_calibration = True
    reports_values = False
    decodes_first_head_only = True

    @cached_property
    def _detector(self) -> Detector:
        node = self.head.node
        class_count, names = node.input_dims[0].channel, self.state.get("classes", ())
        if len(names) != class_count:
            names = tuple(map(str, range(class_count)))
        return Detector(names, len(node.input_dims) > 1, max(MAX_DETECTIONS, node.label_dims.height))

    def _create_metric(self, threshold: float | None) -> Metric:
        return (BoxScores if self._detector.has_sizes else CentreScores)(self._detector, threshold)

    def create_metrics(self) -> Sequence[Metric]:
        return (self._create_metric(self.get_threshold()),)

    def create_validation_metrics(self) -> Sequence[Metric]:
        """An epoch is scored at the threshold that calibration will store with it."""
        return (self._create_metric(None),)

    def check_calibration(self, sample_count: int | None, settings: ModelSettings) -> None:
        """Without a validation set, the threshold keeps its default."""

    def calibrate(
        self, batches: Iterable[Batch], sample_count: int, preprocessing: Preprocessing
    ) -> Preprocessing:
        scores = CentreScores(self._detector, None)
        for batch in batches:
            scores.update(batch)
        return self.store_state(preprocessing, threshold=scores.find_best_threshold())

    def estimate_memory(self, batch_size: int) -> int:
        """Decoding one sample copies its output a few times, and compares blocks of boxes with all others."""
        detector = self._detector
        decoding_bytes = 32 * self.head.dims.size + overheads.BYTES_PER_DETECTION * detector.max_count
        return decoding_bytes + CentreScores(detector, None).estimate_memory()

    def get_threshold(self) -> float:
        layer = self.head.node.layer
        assert isinstance(layer, DetectionLayer)
        return layer.decision_threshold or float(self.state.get("threshold", DEFAULT_THRESHOLD))

    def check_options(self, options: OutputOptions) -> None:
        if options.embeddings:
            raise InputError("--embeddings: a detector's head reads a feature map, not an embedding")
        if options.top:
            raise InputError("--top: a detector gives objects, and has no classes to rank")

    def get_class_names(self) -> Sequence[str]:
        return self._detector.class_names

    @property
    def _column(self) -> OutputColumn:
        return _BOXES if self._detector.has_sizes else _CENTRES

    def get_output_columns(self) -> Sequence[OutputColumn]:
        return (self._column,)

    def _create_records(self, output: Array, size: tuple[int, int]) -> list[dict[str, Any]]:
        detector = self._detector
        detections = detector.decode_sample(output, self.get_threshold())
        corners = detections[:, 1:5].astype(np.float64) * np.tile(size, 2)
        positions = corners if detector.has_sizes else (corners[:, :2] + corners[:, 2:]) / 2
        return [
            dict(zip(self._column.headers, (detector.class_names[int(row[0])], row[5], *own), strict=True))
            for row, own in zip(detections, positions.round(2).tolist(), strict=True)
        ]

    def decode_samples(self, outputs: Array, metadata: Sequence[Any]) -> Mapping[str, Column]:
        """`metadata` has each image's width and height. An array's positions are in the pixels of the model's input."""
        dims = next(iter(self.head.sections.signature.inputs.values()))
        sizes = [each or (dims.width, dims.height) for each in metadata or [None] * len(outputs)]
        column = LazyColumn(
            lambda index: self._create_records(outputs[index], sizes[index]), range(len(outputs))
        )
        return {self._column.name: column}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        """Such as `cat 0.93 [12 40 210 188], dog 0.71 [200 31 415 260]`."""
        keys = self._column.headers[2:]
        texts = (
            f"{each['class']} {each['score']:.2f} [{' '.join(f'{each[key]:.0f}' for key in keys)}]"
            for each in row[self._column.name]
        )
        return ", ".join(texts) or "no objects"
