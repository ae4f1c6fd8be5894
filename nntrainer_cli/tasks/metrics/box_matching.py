"""Matching the detections of one image to its labelled boxes, by the rules of COCO's evaluation."""

from collections.abc import Iterator

import numpy as np

from nntrainer_cli.data.sources.annotations.annotation import CROWD, OBJECT
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.box_decoding import compute_iou

#: What a detection is at one threshold. One that matches a crowd or a difficult object is ignored.
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)
#: The detections that are compared with all boxes at once.
BLOCK_ROWS = 16


def _compute_overlaps(corners: Array, boxes: Array) -> Array:
    """Return the IoU [detections, boxes]. For a crowd, the union is the detection's own area."""
    overlaps = compute_iou(corners, boxes[:, 1:5])
    if (is_crowd := boxes[:, 5] == CROWD).any():
        crowds, own = boxes[is_crowd, 1:5], corners[:, None]
        sides = np.minimum(own[..., 2:], crowds[:, 2:]) - np.maximum(own[..., :2], crowds[:, :2])
        areas = (own[..., 2:] - own[..., :2]).prod(axis=2)
        overlaps[:, is_crowd] = sides.clip(0).prod(axis=2) / np.maximum(areas, 1e-300)
    return overlaps


def _compute_proximities(cells: Array, boxes: Array) -> Array:
    """Return more than 0.5 where a cell's centre is in a box or the box's centre in the cell; nearer is higher."""
    own, other = cells[:, None], boxes[:, 1:5]
    offsets = np.abs(own[..., :2] + own[..., 2:] - other[:, :2] - other[:, 2:])  # twice the distances
    is_inside = (offsets <= other[:, 2:] - other[:, :2]).all(axis=2)
    is_inside |= (offsets <= own[..., 2:] - own[..., :2]).all(axis=2)
    return np.asarray(is_inside * (1 - np.square(offsets).sum(axis=2) / 20))


def _list_candidates(
    detections: Array, boxes: Array, has_sizes: bool, min_affinity: float
) -> Iterator[tuple[int, list[tuple[bool, float, int]]]]:
    """Yield a detection's index with (is an object, affinity, index) of each box that it may match, best first.

    Objects precede ignored boxes, and of two equal affinities the later box wins, as in pycocotools.
    """
    is_object = (boxes[:, 5] == OBJECT).tolist()
    compute_affinities = _compute_overlaps if has_sizes else _compute_proximities
    for start in range(0, len(detections), BLOCK_ROWS):
        block = detections[start : start + BLOCK_ROWS].astype(np.float64)
        affinities = compute_affinities(block[:, 1:5], boxes)
        is_candidate = (affinities >= min_affinity) & (block[:, :1] == boxes[:, 0])
        for row in np.flatnonzero(is_candidate.any(axis=1)).tolist():
            indices = np.flatnonzero(is_candidate[row]).tolist()
            yield (
                start + row,
                sorted(((is_object[n], affinities.item(row, n), n) for n in indices), reverse=True),
            )


def match_detections(detections: Array, boxes: Array, thresholds: list[float], has_sizes: bool) -> Array:
    """Return the outcome, uint8 [detections, thresholds], of each of `detections`, which are sorted by falling score.

    `boxes` are the label's rows without padding, and `thresholds` ascending IoUs. Without `has_sizes` the detections
    are cells, and the only threshold is 0.5.
    """
    outcomes = np.full((len(detections), len(thresholds)), FALSE_POSITIVE, np.uint8)
    is_crowd, matched = (boxes[:, 5] == CROWD).tolist(), set[tuple[int, int]]()
    for row, candidates in _list_candidates(detections, boxes.astype(np.float64), has_sizes, thresholds[0]):
        for column, threshold in enumerate(thresholds):
            for is_object, affinity, index in candidates:
                if affinity >= threshold and (is_crowd[index] or (column, index) not in matched):
                    matched.add((column, index))
                    outcomes[row, column] = TRUE_POSITIVE if is_object else IGNORED
                    break
    return outcomes
