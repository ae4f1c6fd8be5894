"""The losses of an anchor-free detector. Each assigns its targets to the grid's cells from a list of boxes.

A label is [batch, 1, rows, 6], and a row is (class index, left, top, right, bottom, flag), with corners as fractions of
the input. A flag of 0 marks padding, 1 an object, and 2 or more a region in which its class has no loss.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.activation import sigmoid, softplus
from nntrainer_cli.ops.blocks import blocks
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.loss import ScalarKernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

LABEL_WIDTH = 6
#: The channels of a box: the centre's x and y offsets from the cell, then the width and the height.
BOX_CHANNEL_COUNT = 4
#: A centre's offset in cells is OFFSET_RANGE * (sigmoid - 0.5). A side, as a fraction of the input, is sigmoid squared.
OFFSET_RANGE = 8
#: The radius of an object's peak, as a fraction of its side, and the bounds on that radius in cells.
_RADIUS_FRACTION, _MIN_RADIUS, _MAX_RADIUS = 0.3, 1.0, 3.5
_MIN_IGNORED_FLAG = 2
_IGNORED_TARGET = -1


class BoxClassError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "a box of the label has a class index for which the detector's scores have no channel"
        )


class _Profile(NamedTuple):
    """An object's peak along one axis. Its targets are the outer product of two profiles."""

    cells: slice
    #: From each cell's centre to the object's, in cells.
    offsets: Array
    #: 1 at the nearest cell, and falling to 0 at about the radius.
    weights: Array


def _compute_profile(low: Any, high: Any, cell_count: int) -> _Profile:
    centre = (low + high) / 2 * cell_count
    radius = min(max(_RADIUS_FRACTION * (high - low) * cell_count, _MIN_RADIUS), _MAX_RADIUS)
    nearest = min(int(centre), cell_count - 1)
    cells = slice(max(nearest - OFFSET_RANGE // 2, 0), min(nearest + OFFSET_RANGE // 2 + 1, cell_count))
    offsets = centre - (np.arange(cells.start, cells.stop, dtype=centre.dtype) + 0.5)
    excess = offsets**2 - offsets[nearest - cells.start] ** 2
    return _Profile(cells, offsets, np.maximum(1 - excess / radius**2, 0) ** 2)


def _read_boxes(sample_label: Array) -> Iterator[tuple[Any, Array, bool]]:
    """Yield the class index, the clipped corners, and whether it is an object, for each box with an area."""
    rows = sample_label[0]
    for row in rows[rows[:, 5] > 0]:
        left, top, right, bottom = corners = row[1:5].clip(0, 1)
        if right > left and bottom > top:
            yield row[0], corners, row[5] < _MIN_IGNORED_FLAG


def _fill_targets(sample_label: Array, class_index: int, targets: Array) -> None:
    """Set each cell to the highest peak of the class there or, without one, to _IGNORED_TARGET in an ignored region."""
    height, width = targets.shape
    targets.fill(0)
    for box_class, (left, top, right, bottom), is_object in _read_boxes(sample_label):
        if not class_index <= box_class < class_index + 1:
            continue
        if is_object:
            rows, columns = _compute_profile(top, bottom, height), _compute_profile(left, right, width)
            peak, window = np.outer(rows.weights, columns.weights), targets[rows.cells, columns.cells]
            np.maximum(window, peak, out=window, where=peak > 0)
        else:
            window = targets[int(top * height) : math.ceil(bottom * height)]
            window = window[:, int(left * width) : math.ceil(right * width)]
            np.copyto(window, _IGNORED_TARGET, where=window == 0)


class _UsesTargetPlanes(Kernel):
    def scratch(self, scores: Tensor, *_: Tensor) -> list[Spec]:
        return [scores.like(*scores.shape[2:])]


@dataclass(frozen=True)
class ScoreLoss(_UsesTargetPlanes, ScalarKernel):
    """The sum of (sigmoid(x) - t)^2 * cross_entropy(sigmoid(x), t), the quality focal loss, for targets t.

    `scores` are logits [batch, classes, height, width]. Raises BoxClassError for a box whose class has no channel.
    """

    batch_sums = (0,)

    def run(self, scores: Array, label: Array, total: Array, targets: Array) -> None:
        class_indices = label[..., 0][label[..., 5] > 0]
        if not np.all((class_indices >= 0) & (class_indices < scores.shape[1])):
            raise BoxClassError
        total[0] = 0
        for sample, class_index in np.ndindex(scores.shape[:2]):
            _fill_targets(label[sample], class_index, targets)
            for x, t in blocks(scores[sample, class_index], targets):
                terms = (sigmoid(x) - t) ** 2 * (softplus(x) - x * t)
                total += np.sum(terms, dtype=np.float64, where=t != _IGNORED_TARGET)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [ScoreLossGradient()(*call.inputs, dtotal)]


@dataclass(frozen=True)
class ScoreLossGradient(_UsesTargetPlanes):
    in_place = ((0, 0),)
    needs_exact_inputs = True

    def run(self, scores: Array, label: Array, dtotal: Array, dscores: Array, targets: Array) -> None:
        for sample, class_index in np.ndindex(scores.shape[:2]):
            _fill_targets(label[sample], class_index, targets)
            for x, t, dx in blocks(scores[sample, class_index], targets, dscores[sample, class_index]):
                p = sigmoid(x)
                derivative = (p - t) * (2 * p * (1 - p) * (softplus(x) - x * t) + (p - t) ** 2)
                dx[...] = np.where(t == _IGNORED_TARGET, 0, float(dtotal[0]) * derivative)


def _compare_boxes(boxes: Array, label: Array) -> Iterator[tuple[Any, Array, Array, Array]]:
    """For each object and channel, yield an index of `boxes`, and its cells' weights, errors and derivatives."""
    height, width = boxes.shape[2:]
    for sample, sample_label in enumerate(label):
        for _, (left, top, right, bottom), is_object in _read_boxes(sample_label):
            if not is_object:
                continue
            rows, columns = _compute_profile(top, bottom, height), _compute_profile(left, right, width)
            weights = np.outer(rows.weights / rows.weights.sum(), columns.weights / columns.weights.sum())
            axes = (columns.offsets, right - left, width), (rows.offsets[:, None], bottom - top, height)
            for axis, (offsets, side, cell_count) in enumerate(axes):
                index = sample, axis, rows.cells, columns.cells
                p, scale = sigmoid(boxes[index]), 2 / max(side * cell_count, 1)
                errors = scale * (OFFSET_RANGE * (p - 0.5) - offsets)
                yield index, weights, errors, scale * OFFSET_RANGE * p * (1 - p)
                index = sample, 2 + axis, rows.cells, columns.cells
                yield index, weights, -2 * softplus(-boxes[index]) - np.log(side), 2 * sigmoid(-boxes[index])


@dataclass(frozen=True)
class BoxLoss(ScalarKernel):
    """For each object and axis, |centre error| / (side / 2) + |log(predicted side / side)|, averaged over its peak.

    `boxes` are logits [batch, 4, height, width]. In the first term, a side counts as one cell at least.
    """

    batch_sums = (0,)

    def run(self, boxes: Array, label: Array, total: Array) -> None:
        total[0] = 0
        for _, weights, errors, _ in _compare_boxes(boxes, label):
            total += np.sum(weights * np.abs(errors), dtype=np.float64)

    def gradient(self, call: Call, dtotal: Tensor) -> Gradients:
        return [BoxLossGradient()(*call.inputs, dtotal)]


@dataclass(frozen=True)
class BoxLossGradient(Kernel):
    needs_exact_inputs = True

    def run(self, boxes: Array, label: Array, dtotal: Array, dboxes: Array) -> None:
        dboxes.fill(0)
        for index, weights, errors, derivatives in _compare_boxes(boxes, label):
            dboxes[index] += float(dtotal[0]) * weights * np.sign(errors) * derivatives
