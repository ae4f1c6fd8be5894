"""The errors of a forecast by step and by label, and the coverage of its intervals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.errors import Errors
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Table, Totals

#: The prefix of each baseline's fields in the result, and its title.
BASELINES = {
    "last_value": "repeating the last value",
    "seasonal_naive": "seasonal naive",
    "ridge": "ridge regression",
}


class ErrorSums:
    """The count, the absolute and the squared sum of the errors, for each step and label."""

    def __init__(self, step_count: int, label_count: int) -> None:
        self.sums = np.zeros((3, step_count, label_count))

    def add_errors(self, errors: Array, labels: slice = slice(None)) -> None:
        """`errors` are [samples, steps, labels]. One that is NaN is not counted."""
        is_known = ~np.isnan(errors)
        errors = np.where(is_known, np.abs(errors), 0)
        self.sums[:, :, labels] += is_known.sum(axis=0), errors.sum(axis=0), np.square(errors).sum(axis=0)

    def summarize(self, step: int | None = None, label: int | None = None) -> dict[str, float]:
        """Return the MAE and the RMSE of one `step`, of one `label`, or of all. Without any errors, return nothing."""
        sums = self.sums if step is None else self.sums[:, step, None]
        count, absolute, squared = (
            (sums if label is None else sums[:, :, label, None]).sum(axis=(1, 2)).tolist()
        )
        return {"mae": absolute / count, "rmse": math.sqrt(squared / count)} if count else {}


class ForecastErrors(Metric):
    """The outputs are [steps, quantiles, labels]. `coverage` is the fraction of labels within the outer quantiles."""

    scalars = (*Errors.scalars, Scalar("coverage", "coverage", ".2%"))

    def __init__(
        self,
        columns: Sequence[str],
        std: Sequence[float],
        steps: Sequence[int],
        quantiles: Sequence[float],
        label_count: int,
        baselines: Mapping[str, ErrorSums],
    ) -> None:
        """`baselines` has the errors of other forecasts of the same samples, under keys of `BASELINES`."""
        self._columns, self._std, self._steps = columns, np.array(std or 1.0), steps
        self._quantiles, self._baselines = quantiles, baselines
        self._errors, self._covered_counts = ErrorSums(len(steps), label_count), np.zeros(len(steps))

    def update(self, batch: Batch) -> None:
        shape = len(batch.labels), len(self._steps)
        outputs, labels = (
            batch.outputs.reshape(*shape, len(self._quantiles), -1),
            batch.labels.reshape(*shape, -1),
        )
        medians = outputs[:, :, self._quantiles.index(0.5)].astype(np.float64)
        # Only a missing label may leave an error out.
        self._errors.add_errors((np.where(np.isnan(medians), np.inf, medians) - labels) * self._std)
        self._covered_counts += ((outputs[:, :, 0] <= labels) & (labels <= outputs[:, :, -1])).sum(
            axis=(0, 2)
        )

    def merge(self, other: Self) -> None:
        self._errors.sums += other._errors.sums
        self._covered_counts += other._covered_counts

    def _summarize(self, step: int | None = None) -> dict[str, Any]:
        result, steps = self._errors.summarize(step), slice(None) if step is None else step
        if result and len(self._quantiles) > 1:
            result["coverage"] = float(self._covered_counts[steps].sum() / self._errors.sums[0, steps].sum())
        for name, errors in self._baselines.items():
            result |= {f"{name}_{key}": value for key, value in errors.summarize(step).items()}
        return result

    def compute(self, totals: Totals) -> dict[str, Any]:
        result, quantiles = self._summarize(), self._quantiles
        result["nominal_coverage"] = round(quantiles[-1] - quantiles[0], 12) or None
        labels = {name: self._errors.summarize(label=index) for index, name in enumerate(self._columns)}
        result["labels"] = labels or None
        if len(self._steps) > 1:
            result["steps"] = [
                {"step": step} | self._summarize(index) for index, step in enumerate(self._steps)
            ]
        return result

    def estimate_memory(self) -> int:
        return 4096 * len(self._steps) + 128 * self._errors.sums[0].size

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        names = [name for name in BASELINES if f"{name}_mae" in result]
        rows = [(name, each["mae"], each["rmse"]) for name, each in result.get("labels", {}).items() if each]
        rows += [(BASELINES[name], result[f"{name}_mae"], result[f"{name}_rmse"]) for name in names]
        if rows:
            yield [
                ("label", "MAE", "RMSE"),
                *((name, f"{mae:.6g}", f"{rmse:.6g}") for name, mae, rmse in rows),
            ]
        if "steps" not in result:
            return
        columns = {"step": ("step", "d"), "mae": ("MAE", ".6g"), "rmse": ("RMSE", ".6g")}
        columns |= {f"{name}_mae": (f"{name.replace('_', ' ')} MAE", ".6g") for name in names}
        if "coverage" in result:
            columns["coverage"] = f"coverage of {100 * result['nominal_coverage']:g}%", ".1%"
        cells = (
            [format(each[key], style) if key in each else "" for key, (_, style) in columns.items()]
            for each in result["steps"]
        )
        yield [[title for title, _ in columns.values()], *cells]
