"""The section for anomaly scores."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Batch, Totals
from nntrainer_cli.tasks.metrics.ranking import Ranking
from nntrainer_cli.tasks.report.curves import Curves
from nntrainer_cli.tasks.report.section import Figure, Plot, Section, Series
from nntrainer_cli.tasks.report.worst import WorstSamples

_MAX_POINTS = 1000
_TRUTH_NAMES = "normal", "anomaly", "unknown"


class AnomalyScores(Section):
    """`read_rows` yields float32 [samples, 2] in order: the score, and 0 for normal, 1 for an anomaly or NaN."""

    reads_outputs = False

    def __init__(self, read_rows: Callable[[], Iterable[Array]]) -> None:
        self._read_rows = read_rows

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        ranking, sample_count = Ranking(1), sum(map(len, self._read_rows()))
        highest = WorstSamples(
            "Those with the highest scores, apart from the known anomalies.",
            ("ground truth", "score"),
            lambda batch: batch.outputs[:, 0] * (batch.labels[:, 0] != 1),
            lambda batch, index, score: (_TRUTH_NAMES[int(batch.labels[index, 0])], f"{score:.4g}"),
        )
        stride, first = -(-sample_count // _MAX_POINTS), 0
        maxima = np.full((len(_TRUTH_NAMES), -(-sample_count // stride)), np.nan)
        for rows in self._read_rows():
            scores, truths = rows[:, :1], np.nan_to_num(rows[:, 1:], nan=2).astype(np.int32)
            highest.update(Batch(scores, truths))
            ranking.update(Batch(scores[truths[:, 0] < 2], truths[truths[:, 0] < 2]))
            np.fmax.at(maxima, (truths[:, 0], np.arange(first, first + len(rows)) // stride), scores[:, 0])
            first += len(rows)
        x, logarithms = range(0, sample_count, stride), np.log10(np.maximum(maxima, 1e-12))
        series = [
            Series(name, x, each.tolist(), "points")
            for name, each in zip(_TRUTH_NAMES, logarithms, strict=True)
            if not np.isnan(each).all()
        ]
        threshold = float(np.log10(max(result["threshold"], 1e-12)))
        series.append(Series("threshold", [0, sample_count - 1], [threshold] * 2, "reference"))
        caption = f"The highest of every {stride} samples." if stride > 1 else ""
        yield Plot("Scores", caption, "sample", "log10 of the score", series, is_wide=True)
        yield from Curves(ranking, _TRUTH_NAMES.__getitem__).create_figures(
            ranking.compute(Totals(0, sample_count, {}))
        )
        yield from highest.create_figures(result)
