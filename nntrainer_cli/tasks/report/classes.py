"""The sections for classes and for labels."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.classes import ConfusionMatrix, get_class_name
from nntrainer_cli.tasks.metrics.metric import Batch, Metric
from nntrainer_cli.tasks.metrics.ranking import Ranking
from nntrainer_cli.tasks.report.curves import Curves
from nntrainer_cli.tasks.report.section import Figure, Listing, Matrix, Plot, Section, Series
from nntrainer_cli.tasks.report.worst import WorstSamples

#: With more classes, the most frequent confusions are listed in place of the matrix.
_MAX_MATRIX_CLASSES = 30
_LISTED_CONFUSIONS = 20
#: The calibration plot has at most this many bins, each with at least this many predictions.
_MAX_BINS, _MIN_BIN_SIZE = 10, 20


class Confusions(Section):
    reads_outputs = False

    def __init__(self, matrix: ConfusionMatrix, get_name: Callable[[int], str]) -> None:
        self.replaced, self._get_name = matrix, get_name

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        matrix, get_name = result["confusion_matrix"], self._get_name
        if len(matrix) <= _MAX_MATRIX_CLASSES:
            caption = "A row for each actual class, and a column for each predicted one."
            yield Matrix("Confusion matrix", caption, list(map(get_name, range(len(matrix)))), matrix)
            return
        cells = ((n, i, j) for i, row in enumerate(matrix) for j, n in enumerate(row) if n and i != j)
        rows = ((get_name(i), get_name(j), n) for n, i, j in heapq.nlargest(_LISTED_CONFUSIONS, cells))
        caption = "The largest cells outside the diagonal."
        yield Listing("Confusion matrix", caption, [("actual", "predicted", "count"), *rows])


class Reliability(Section):
    """`select_events` returns, for rows of outputs and labels, some probabilities and whether each event occurred."""

    def __init__(self, subject: str, select_events: Callable[[Array, Array], tuple[Array, Array]]) -> None:
        self._subject, self._select_events = subject, select_events
        self._edges = 1 / (1 + np.exp(-np.linspace(-12, 12, 481)))
        #: For each narrow bin: the count, the sum of the probabilities, and the events that occurred.
        self._sums = np.zeros((3, len(self._edges) + 1))

    def update(self, batch: Batch) -> None:
        for outputs, labels in row_blocks(batch.outputs, batch.labels):
            probabilities, has_occurred = (each.ravel() for each in self._select_events(outputs, labels))
            indices = self._edges.searchsorted(probabilities)
            for sums, weights in zip(self._sums, (None, probabilities, has_occurred), strict=True):
                sums += np.bincount(indices, weights, len(sums))

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        sums = self._sums[:, self._sums[0] > 0]
        total = sums[0].sum()
        bin_count = min(_MAX_BINS, max(1, total // _MIN_BIN_SIZE))
        bins = (sums[0].cumsum() - sums[0] / 2) * bin_count // total
        counts, *totals = np.add.reduceat(sums, np.flatnonzero(np.diff(bins, prepend=-1)), axis=1)
        predicted, observed = ((each / counts).tolist() for each in totals)
        ends = [0, max(*predicted, *observed)]
        yield Plot(
            "Calibration",
            "Predictions in bins of about equal size. Calibrated probabilities lie on the diagonal.",
            "predicted probability",
            "observed frequency",
            [
                Series(self._subject, predicted, observed, "line with points"),
                Series("ideal", ends, ends, "reference"),
            ],
        )


def _get_rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _expand_classes(outputs: Array) -> Array:
    """Return rows of probabilities, with two columns for a single output."""
    rows = _get_rows(outputs)
    return np.hstack([1 - rows, rows]) if rows.shape[1] == 1 else rows


def _create_worst_classes(get_name: Callable[[int], str]) -> WorstSamples:
    def compute_errors(batch: Batch) -> Array:
        actual = predicted_classes(_get_rows(batch.labels))
        probabilities = _expand_classes(batch.outputs)[np.arange(len(actual)), actual].astype(np.float64)
        errors: Array = -np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
        return errors

    def describe_sample(batch: Batch, index: int, error: float) -> Sequence[object]:
        arrays = batch.labels, batch.get_decisions()
        actual, predicted = (int(predicted_classes(_get_rows(each[index]))[0]) for each in arrays)
        return (
            get_name(actual),
            get_name(predicted),
            f"{_expand_classes(batch.outputs[index])[0, actual]:.3g}",
        )

    caption = "Those with the lowest probability for their actual class. Their labels may be wrong."
    return WorstSamples(caption, ("actual", "predicted", "probability"), compute_errors, describe_sample)


def _create_worst_positions(skips_empty_rows: bool) -> WorstSamples:
    def compute_error(outputs: Array, labels: Array) -> float:
        wrong_count = count = 0
        for own_outputs, own_labels in row_blocks(outputs, labels):
            is_wrong = predicted_classes(own_outputs) != predicted_classes(own_labels)
            if skips_empty_rows and own_labels.shape[1] > 1:
                is_wrong = is_wrong[own_labels.any(axis=1)]
            wrong_count += int(is_wrong.sum())
            count += len(is_wrong)
        return wrong_count / max(count, 1)

    return WorstSamples(
        "Those with the largest share of misclassified pixels or positions.",
        ("misclassified",),
        lambda batch: np.array(list(map(compute_error, batch.outputs, batch.labels, strict=True))),
        lambda batch, index, error: (f"{error:.1%}",),
    )


def create_class_sections(
    metrics: Sequence[Metric], names: Sequence[str], skips_empty_rows: bool
) -> Iterator[Section]:
    """Yield the sections for exclusive classes. Only a head with one class for each sample has a `Ranking`."""
    get_name = partial(get_class_name, names)
    yield from (Confusions(each, get_name) for each in metrics if isinstance(each, ConfusionMatrix))
    ranking = next((each for each in metrics if isinstance(each, Ranking)), None)
    if not ranking:
        yield _create_worst_positions(skips_empty_rows)
        return
    is_binary, positive_index = len(ranking.classes) == 1, int(ranking.classes[0])

    def select_events(outputs: Array, labels: Array) -> tuple[Array, Array]:
        if is_binary:
            return _expand_classes(outputs)[:, positive_index], predicted_classes(labels) == positive_index
        return outputs.max(axis=1), outputs.argmax(axis=1) == predicted_classes(labels)

    yield Curves(ranking, get_name)
    yield Reliability(get_name(positive_index) if is_binary else "the most probable class", select_events)
    yield _create_worst_classes(get_name)


def create_label_sections(metrics: Sequence[Metric], names: Sequence[str]) -> Iterator[Section]:
    """Yield the sections for independent labels."""
    get_name = partial(get_class_name, names)

    def compute_errors(batch: Batch) -> Array:
        errors: Array = np.abs(batch.outputs - batch.labels).reshape(len(batch.labels), -1).sum(axis=1)
        return errors

    def describe_sample(batch: Batch, index: int, error: float) -> Sequence[object]:
        sets = (np.flatnonzero(each[index] >= 0.5).tolist() for each in (batch.labels, batch.get_decisions()))
        return *(
            ", ".join(map(get_name, each[:_MAX_MATRIX_CLASSES])) or "(none)" for each in sets
        ), f"{error:.3g}"

    yield from (Curves(each, get_name) for each in metrics if isinstance(each, Ranking))
    yield Reliability("all labels", lambda outputs, labels: (outputs, labels >= 0.5))
    caption = "Those whose probabilities are furthest from their labels, in sum."
    yield WorstSamples(caption, ("actual", "predicted", "error"), compute_errors, describe_sample)
