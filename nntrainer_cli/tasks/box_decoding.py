"""Boxes from the output of a `detection` layer. interchange/c/templates/library/detections.c does the same."""

import itertools

import numpy as np

from nntrainer_cli.ops.detection import OFFSET_RANGE
from nntrainer_cli.ops.tensor import Array

#: Of two boxes of one class whose IoU is above this, the one with the lower score is suppressed.
SUPPRESSION_IOU = 0.5


def compute_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union [n, m] of boxes [n, 4] and [m, 4], each (left, top, right, bottom)."""
    first, second = first[:, None], second[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersections = np.maximum(sides, 0).prod(axis=2)
    first_areas, second_areas = ((boxes[..., 2:] - boxes[..., :2]).prod(axis=2) for boxes in (first, second))
    unions = first_areas + second_areas - intersections
    iou: Array = np.divide(intersections, unions, out=np.zeros_like(unions), where=unions > 0)
    return iou


def _find_peaks(scores: Array, threshold: float) -> Array:
    """Return the flat indices of `scores` [classes, height, width] that reach `threshold` and are 3x3 maxima.

    Of two equal neighbours, which int8 makes common, the first in row-major order is the maximum.
    """
    _, height, width = scores.shape
    padded = np.pad(scores, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    is_peak = scores >= np.float32(threshold)
    for row, column in itertools.product(range(3), repeat=2):
        neighbours = padded[:, row : row + height, column : column + width]
        is_peak &= scores > neighbours if (row, column) < (1, 1) else scores >= neighbours
    return np.flatnonzero(is_peak)


def _compute_centroid_offsets(scores: Array, class_indices: Array, rows: Array, columns: Array) -> Array:
    """Return [2, peaks]: in cells, the x and the y of the centroid of each peak and its two neighbours on that axis."""
    padded = np.pad(scores, ((0, 0), (1, 1), (1, 1)))
    peak, left, right, above, below = (
        padded[class_indices, rows + row, columns + column]
        for row, column in ((1, 1), (1, 0), (1, 2), (0, 1), (2, 1))
    )
    before, after = np.array([left, above]), np.array([right, below])
    offsets: Array = np.divide(
        after - before, before + peak + after, out=np.zeros_like(after), where=peak > 0
    )
    return offsets


def _suppress_overlaps(detections: Array) -> Array:
    """Greedy non-maximum suppression within each class. `detections` are sorted by falling score."""
    is_kept = np.ones(len(detections), bool)
    for start in range(0, len(detections), 100):  # which bounds the matrix of overlaps
        block = detections[start : start + 100]
        overlaps = compute_iou(block[:, 1:5], detections[:, 1:5]) > SUPPRESSION_IOU
        overlaps = np.triu(overlaps & (block[:, :1] == detections[:, 0]), start + 1)
        for index in np.flatnonzero(overlaps.any(axis=1)):
            if is_kept[start + index]:
                is_kept &= ~overlaps[index]
    return detections[is_kept]


def decode_detections(output: Array, class_count: int, threshold: float, max_count: int = 100) -> Array:
    """Return float32 rows (class index, left, top, right, bottom, score) for one sample, by falling score.

    `output` is [channels, height, width], and the corners are fractions of the model's input. The `max_count` best
    peaks go through non-maximum suppression. Without box channels, a detection's box has the size of a cell.
    """
    scores = output[:class_count]
    peaks = _find_peaks(scores, threshold)
    peaks = peaks[np.argsort(-scores.flat[peaks], kind="stable")[:max_count]]
    class_indices, rows, columns = np.unravel_index(peaks, scores.shape)
    cell_counts = np.array([[output.shape[2]], [output.shape[1]]], np.float32)
    centres, sides = np.array([columns, rows], np.float32) + 0.5, 1 / cell_counts
    if len(output) > class_count:
        boxes = output[class_count:, rows, columns]
        centres += OFFSET_RANGE * (boxes[:2] - 0.5)
        sides = boxes[2:] ** 2
    else:
        centres += _compute_centroid_offsets(scores, class_indices, rows, columns)
    centres /= cell_counts
    corners = np.vstack([centres - sides / 2, centres + sides / 2]).clip(0, 1)
    detections = np.vstack([class_indices, corners, scores.flat[peaks]], dtype=np.float32)
    return _suppress_overlaps(detections.T)
