"""The samples that the model gets most wrong."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Batch
from nntrainer_cli.tasks.report.section import Figure, Listing, Section

_LISTED_SAMPLES = 20


class WorstSamples(Section):
    """`compute_errors` returns a number for each sample, and `describe_sample` the cells under `header` for one."""

    def __init__(
        self,
        caption: str,
        header: Sequence[str],
        compute_errors: Callable[[Batch], Array],
        describe_sample: Callable[[Batch, int, float], Sequence[object]],
    ) -> None:
        self._caption, self._header = caption, header
        self._compute_errors, self._describe_sample = compute_errors, describe_sample
        #: The negated error, the index and the cells of each sample, worst first.
        self._worst: list[tuple[float, int, Sequence[object]]] = []
        self._sample_count = 0

    def update(self, batch: Batch) -> None:
        errors = self._compute_errors(batch)
        limit = -self._worst[-1][0] if len(self._worst) == _LISTED_SAMPLES else 0.0
        indices = np.flatnonzero(errors > limit)
        for index in indices[np.argsort(-errors[indices], stable=True)[:_LISTED_SAMPLES]].tolist():
            error = float(errors[index])
            self._worst.append(
                (-error, self._sample_count + index, self._describe_sample(batch, index, error))
            )
        self._worst = sorted(self._worst)[:_LISTED_SAMPLES]
        self._sample_count += len(errors)

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        if self._worst:
            _, indices, rows = zip(*self._worst, strict=True)
            yield Listing("Worst samples", self._caption, [self._header, *rows], indices)
