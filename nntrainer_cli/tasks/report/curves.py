"""ROC and precision-recall curves."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.ranking import Ranking
from nntrainer_cli.tasks.report.section import Figure, Plot, Section, Series

#: Curves are sampled at this many levels of recall.
_LEVEL_COUNT = 200
#: More classes get only the mean of their curves.
_MAX_CURVES = 8
_GROUPS_PER_STEP = 64


class Curves(Section):
    """Reads the scores that `ranking` has kept. `get_name` names a class by its index."""

    reads_outputs = False

    def __init__(self, ranking: Ranking, get_name: Callable[[int], str]) -> None:
        self._ranking, self._get_name = ranking, get_name

    def _read_levels(self, positives: Array, last_codes: Array) -> Iterator[tuple[Array, ...]]:
        """Yield each column with each level of recall, and the false positives and the precision that reach it."""
        for block in self._ranking.read_thresholds(positives, last_codes):
            totals, earlier = positives[block.columns], block.true_positives - block.positives
            firsts = _LEVEL_COUNT * earlier // totals
            counts = _LEVEL_COUNT * block.true_positives // totals - firsts
            crossing = np.flatnonzero(counts)
            for start in range(0, len(crossing), _GROUPS_PER_STEP):
                own = crossing[start : start + _GROUPS_PER_STEP]
                groups = own.repeat(counts[own])
                levels = np.arange(len(groups)) - (counts[own].cumsum() - counts[own] - firsts[own]).repeat(
                    counts[own]
                )
                true, false = block.true_positives[groups], block.false_positives[groups]
                # Tied scores give a straight segment of the ROC curve.
                remaining = (true - (levels + 1) * totals[groups] / _LEVEL_COUNT) / block.positives[groups]
                yield (
                    block.columns[groups],
                    levels,
                    false - remaining * block.negatives[groups],
                    true / (true + false),
                )

    def _compute_curves(self) -> Iterator[tuple[str, list[float], list[float]]]:
        """Yield each curve's name, and its false positive rate and precision at each level."""
        positives, last_codes = self._ranking.count_positives()
        negatives = self._ranking.row_count - positives
        is_defined = (positives > 0) & (negatives > 0)
        names = [
            self._get_name(index) for index in self._ranking.classes[is_defined][: _MAX_CURVES + 1].tolist()
        ]
        curve_indices, weights = np.maximum(is_defined.cumsum() - 1, 0), 1.0 * is_defined
        if len(names) > _MAX_CURVES:
            names, curve_indices, weights = (
                [f"mean of {is_defined.sum()} classes"],
                0 * curve_indices,
                weights / weights.sum(),
            )
        rates, precisions = np.zeros((2, len(names), _LEVEL_COUNT))
        for columns, levels, false, precision in self._read_levels(positives, last_codes):
            indices = curve_indices[columns], levels
            np.add.at(rates, indices, weights[columns] * false / np.maximum(negatives[columns], 1))
            np.add.at(precisions, indices, weights[columns] * precision)
        return zip(names, rates.tolist(), precisions.tolist(), strict=True)

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        if "roc_auc" not in result:
            return
        recalls = np.linspace(0, 1, _LEVEL_COUNT + 1).tolist()
        roc, precision_recall = [], []
        for name, rates, precisions in self._compute_curves():
            roc.append(Series(name, [0, *rates, 1], [*recalls, 1]))
            precision_recall.append(Series(name, recalls, [precisions[0], *precisions]))
        if len(self._ranking.classes) == 1 and "confusion_matrix" in result:
            index, matrix = self._ranking.classes[0], np.array(result["confusion_matrix"])
            rates = matrix[:, index] / matrix.sum(axis=1)
            roc.append(Series("at the threshold", [rates[1 - index]], [rates[index]], "marker"))
            if matrix[:, index].any():
                precision = result["classes"][index].precision
                precision_recall.append(Series("at the threshold", [rates[index]], [precision], "marker"))
        prior = result["baseline"]["average_precision"]
        yield Plot(
            "ROC curve",
            f"The area under it is {result['roc_auc']:.4f}.",
            "false positive rate",
            "recall",
            [*roc, Series("chance", [0, 1], [0, 1], "reference")],
        )
        yield Plot(
            "Precision-recall curve",
            f"The average precision is {result['average_precision']:.4f}.",
            "recall",
            "precision",
            [*precision_recall, Series("chance", [0, 1], [prior, prior], "reference")],
        )
