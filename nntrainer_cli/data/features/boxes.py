"""Boxes: the label of a detector."""

from collections.abc import Sequence

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.classes import NameIndex, get_spelling, unknown_class
from nntrainer_cli.data.decoders.image import read_geometry
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.sources.annotations.annotation import Annotation, ProblemReport, locate_boxes
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array


class BoxFeature(Feature):
    """It stores the label of a `detection` layer as it is: float32 [max_boxes, 6], padded with zeros."""

    columns = ("annotation",)

    def __init__(
        self, dims: Dims, classes: Sequence[str], report: ProblemReport, inherits_classes: bool
    ) -> None:
        super().__init__(dims)
        self._classes, self._index, self._report = classes, NameIndex(classes), report
        self._inherits_classes = inherits_classes

    def parse(self, batch: SourceBatch) -> list[Array]:
        return [self._parse_annotation(each, batch.origin) for each in batch["annotation"]]

    def _parse_annotation(self, annotation: Annotation, source_origin: Origin) -> Array:
        origin, rows = Origin(annotation.location, source_origin.lead), np.zeros(self.dims[1:], np.float32)
        if not annotation.boxes:
            return rows
        geometry = read_geometry(annotation.image, Origin(str(annotation.image), origin.lead))
        boxes, corners = locate_boxes(annotation, *geometry, self._report)
        if len(boxes) > len(rows):
            raise origin.error(
                f"has {len(boxes)} boxes, but the detection layer has 'max_boxes = {len(rows)}'; raise that"
            )
        indices = {}
        for name in dict.fromkeys(box.class_name for box in boxes):
            # Only YOLO, whose unit is fractions, may give an index in place of a name.
            find_index = self._index.find_class if annotation.unit == "fractions" else self._index.find_index
            indices[name] = find_index(get_spelling(name))
            if indices[name] is None:
                cause = unknown_class(name, self._classes, self._inherits_classes)
                raise origin.error(f"{name!r:.100} is {cause}")
        rows[: len(boxes), 0] = [indices[box.class_name] for box in boxes]
        rows[: len(boxes), 1:5] = corners
        rows[: len(boxes), 5] = [box.flag for box in boxes]
        return rows
