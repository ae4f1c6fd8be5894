"""The metrics of a detector: COCO's mean average precision, and precision, recall and F1 at a score threshold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nntrainer_cli.data.external_sort import encode_key, sort_by_key
from nntrainer_cli.data.sources.annotations.annotation import OBJECT
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.tasks.box_decoding import decode_detections
from nntrainer_cli.tasks.metrics.box_matching import FALSE_POSITIVE, TRUE_POSITIVE, match_detections
from nntrainer_cli.tasks.metrics.metric import Batch, Gather, Metric, Scalar, Table, Totals
from nntrainer_cli.tasks.metrics.records import RecordBuffer

#: Detections with a lower score do not count for mAP.
MIN_SCORE = 0.01
#: The threshold of a model that has not been calibrated.
DEFAULT_THRESHOLD = 0.3
#: COCO's: the detections of one class that count in an image, the IoU thresholds, and the recall levels.
MAX_DETECTIONS = 100
_IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
_RECALL_LEVELS = np.linspace(0, 1, 101)
#: A record is the class index and the score as sortable bytes, and then the outcome at each IoU threshold.
_CLASS_BYTES, _RANK_BYTES, _SEQUENCE_BYTES = 4, 12, 8
_CURVE_ROWS = 2048


class Detector(NamedTuple):
    """How a head's outputs are decoded."""

    class_names: Sequence[str]
    #: False if it finds only centres.
    has_sizes: bool
    #: In one image.
    max_count: int

    def decode_sample(self, output: Array, threshold: float) -> Array:
        return decode_detections(output, len(self.class_names), threshold, self.max_count)


@dataclass(frozen=True)
class CentreScore:
    """`samples` counts the class's objects. A ratio whose denominator is 0 is given as 0."""

    name: str
    samples: int
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class BoxScore(CentreScore):
    """The average precisions are None for a class without objects."""

    map: float | None
    map50: float | None


def _compute_ratios(true_count: int, false_count: int, object_count: int) -> tuple[float, float, float]:
    """Return the precision, the recall and the F1."""
    predicted_count = true_count + false_count
    return (
        true_count / max(predicted_count, 1),
        true_count / max(object_count, 1),
        2 * true_count / max(predicted_count + object_count, 1),
    )


class CentreScores(Metric):
    """Precision, recall and F1 over all objects, at `threshold` or, without one, at that with the highest F1."""

    scalars: ClassVar[Sequence[Scalar]] = (
        Scalar("precision", "precision", ".4f", "max", is_secondary=True),
        Scalar("recall", "recall", ".4f", "max", is_secondary=True),
        Scalar("f1", "F1", ".4f", "max"),
        Scalar("threshold", "threshold", ".3g"),
    )
    _iou_thresholds: ClassVar[list[float]] = _IOU_THRESHOLDS[:1]

    def __init__(self, detector: Detector, threshold: float | None) -> None:
        self._detector, class_count = detector, len(detector.class_names)
        self._thresholds = [each / 100 for each in range(1, 100)] if threshold is None else [threshold]
        #: By outcome, class, and the number of `_thresholds` that a detection's score reaches.
        self._counts = np.zeros((3, class_count, len(self._thresholds) + 1), np.int64)
        self._object_counts = np.zeros(class_count, np.int64)

    def update(self, batch: Batch) -> None:
        for output, label in zip(batch.outputs, batch.labels, strict=True):
            detections = self._detector.decode_sample(output, min(MIN_SCORE, self._thresholds[0]))
            self.add_image(detections, label[0][label[0, :, 5] > 0])

    def add_image(self, detections: Array, boxes: Array) -> None:
        """`detections` are rows of `decode_detections`, and `boxes` those of a label without its padding."""
        outcomes = match_detections(detections, boxes, self._iou_thresholds, self._detector.has_sizes)
        np.add.at(self._object_counts, boxes[boxes[:, 5] == OBJECT, 0].astype(np.intp), 1)
        self._add_outcomes(detections[:, 0].astype(np.int32), detections[:, 5], outcomes)

    def _add_outcomes(self, class_indices: Array, scores: Array, outcomes: Array) -> None:
        levels = np.array(self._thresholds, np.float32).searchsorted(scores, "right")
        np.add.at(self._counts, (outcomes[:, 0], class_indices, levels), 1)

    def merge(self, other: Self) -> None:
        self._counts += other._counts
        self._object_counts += other._object_counts

    def find_best_threshold(self) -> float:
        """Of several with the highest F1 it is the median, which has the widest margin."""
        if len(self._thresholds) == 1:
            return self._thresholds[0]
        counts = self._counts.sum(axis=1)[:, :0:-1].cumsum(axis=1)[:, ::-1]
        denominators = counts[TRUE_POSITIVE] + counts[FALSE_POSITIVE] + self._object_counts.sum()
        f1 = counts[TRUE_POSITIVE] / np.maximum(denominators, 1)
        best = np.flatnonzero(f1 == f1.max())
        return self._thresholds[best[len(best) // 2]] if f1.any() else DEFAULT_THRESHOLD

    def compute(self, totals: Totals) -> dict[str, Any]:
        threshold = self.find_best_threshold()
        counts = self._counts[..., self._thresholds.index(threshold) + 1 :].sum(axis=2)
        by_class = np.stack([counts[TRUE_POSITIVE], counts[FALSE_POSITIVE], self._object_counts], axis=1)
        classes = [
            CentreScore(name, own[2], *_compute_ratios(*own))
            for name, own in zip(self._detector.class_names, by_class.tolist(), strict=True)
        ]
        precision, recall, f1 = _compute_ratios(*by_class.sum(axis=0).tolist())
        return {
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "threshold": threshold,
            "classes": classes,
        }

    def estimate_memory(self) -> int:
        return 2 * self._counts.nbytes + 2 * overheads.BYTES_PER_CLASS_METRICS * len(self._object_counts)

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        titles = {"map": "mAP", "map50": "mAP50"} if self._detector.has_sizes else {}
        titles |= {"precision": "precision", "recall": "recall", "f1": "F1"}
        rows: list[Sequence[object]] = [("class", "objects", *titles.values())]
        for each in result["classes"]:
            values = (getattr(each, name) for name in titles)
            rows.append((each.name, each.samples, *("-" if x is None else f"{x:.4f}" for x in values)))
        yield rows


class _PrecisionCurve:
    """The precision-recall curves of one class, at each IoU threshold, from outcomes in the order of falling scores."""

    def __init__(self, object_count: int) -> None:
        self._object_count = object_count
        self._totals = np.zeros((2, len(_IOU_THRESHOLDS)), np.int64)
        #: The highest precision at a recall from each level up to the next.
        self._precisions = np.zeros((len(_IOU_THRESHOLDS), len(_RECALL_LEVELS)))

    def add_outcomes(self, outcomes: Array) -> None:
        is_true = outcomes == TRUE_POSITIVE
        true_counts = self._totals[0] + is_true.cumsum(axis=0)
        false_counts = self._totals[1] + (outcomes == FALSE_POSITIVE).cumsum(axis=0)
        self._totals[:] = true_counts[-1], false_counts[-1]
        true_counts, false_counts = true_counts[is_true], false_counts[is_true]
        levels = _RECALL_LEVELS.searchsorted(true_counts / max(self._object_count, 1), "right") - 1
        np.maximum.at(
            self._precisions, (is_true.nonzero()[1], levels), true_counts / (true_counts + false_counts)
        )

    def compute_average_precisions(self) -> Array:
        return np.asarray(np.maximum.accumulate(self._precisions[:, ::-1], axis=1).mean(axis=1))


class BoxScores(CentreScores):
    """`map` and `map50` are the first two statistics of pycocotools. The others match at an IoU of 0.5.

    A record of each detection is sorted on disk. Equal scores keep the order of their images.
    """

    scalars = (
        Scalar("map", "mAP", ".4f", "max"),
        Scalar("map50", "mAP50", ".4f", "max"),
        *CentreScores.scalars,
    )
    _iou_thresholds = _IOU_THRESHOLDS

    def __init__(self, detector: Detector, threshold: float | None) -> None:
        super().__init__(detector, threshold)
        self._records = RecordBuffer(np.uint8, _RANK_BYTES + len(_IOU_THRESHOLDS))

    def _add_outcomes(self, class_indices: Array, scores: Array, outcomes: Array) -> None:
        super()._add_outcomes(class_indices, scores, outcomes)
        is_counted = scores >= np.float32(MIN_SCORE)
        for index in np.flatnonzero(np.bincount(class_indices) > MAX_DETECTIONS):
            is_counted[np.flatnonzero(class_indices == index)[MAX_DETECTIONS:]] = False
        if is_counted.any():
            keys = encode_key(class_indices, -scores.astype(np.float64))
            self._records.append(np.hstack([keys, outcomes])[is_counted])

    def merge(self, other: Self) -> None:
        super().merge(other)
        for block in other._records.read_blocks():
            self._records.append(block)

    def merge_ranks(self, gather: Gather) -> Self:
        merged = type(self)(self._detector, self._thresholds[0] if len(self._thresholds) == 1 else None)
        for counts, object_counts in gather((self._counts, self._object_counts)):
            merged._counts += counts
            merged._object_counts += object_counts
        for block in self._records.gather_blocks(gather):
            merged._records.append(block)
        return merged

    def _number_records(self) -> Iterator[Array]:
        """Yield the records with their sequence numbers after their keys, since the sort is not stable."""
        start = 0
        for block in self._records.read_blocks():
            numbers = encode_key(np.arange(start, start + len(block), dtype=np.int64))
            yield np.hstack([block[:, :_RANK_BYTES], numbers, block[:, _RANK_BYTES:]])
            start += len(block)

    def _compute_average_precisions(self) -> Array:
        """Return [classes, IoU thresholds]."""
        results = np.zeros((len(self._object_counts), len(_IOU_THRESHOLDS)))
        key_bytes, current_index, curve = _RANK_BYTES + _SEQUENCE_BYTES, -1, _PrecisionCurve(0)
        for block in sort_by_key(self._number_records(), key_bytes):
            class_indices = block[:, :_CLASS_BYTES].copy().view(">u4")[:, 0] & 0x7FFFFFFF
            starts = {
                *range(0, len(block), _CURVE_ROWS),
                *(np.flatnonzero(np.diff(class_indices)) + 1).tolist(),
            }
            for start, stop in pairwise(sorted({*starts, len(block)})):
                if (index := int(class_indices[start])) != current_index:
                    current_index, curve = index, _PrecisionCurve(int(self._object_counts[index]))
                curve.add_outcomes(block[start:stop, key_bytes:])
                results[index] = curve.compute_average_precisions()
        return results

    def compute(self, totals: Totals) -> dict[str, Any]:
        result, precisions = super().compute(totals), self._compute_average_precisions()

        def summarize_classes(rows: Array) -> dict[str, Any]:
            if not len(rows):
                return {"map": None, "map50": None}
            return {"map": float(rows.mean()), "map50": float(rows[:, 0].mean())}

        result["classes"] = [
            BoxScore(**vars(each), **summarize_classes(precisions[index : index + bool(each.samples)]))
            for index, each in enumerate(result["classes"])
        ]
        return summarize_classes(precisions[self._object_counts > 0]) | result

    def estimate_memory(self) -> int:
        return super().estimate_memory() + overheads.AVERAGE_PRECISION_BYTES

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        return None if "map" in result else "mAP needs images with objects"
