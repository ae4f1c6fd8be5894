"""A regression on a time series, whose labels lie up to `horizon` rows after the window."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.data.columns import Column
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.head import Head, LabelSource
from nntrainer_cli.tasks.metrics.forecast import ErrorSums, ForecastErrors
from nntrainer_cli.tasks.metrics.metric import Batch, Metric
from nntrainer_cli.tasks.metrics.variance import RSquared
from nntrainer_cli.tasks.outputs import LazyColumn, OutputColumn
from nntrainer_cli.tasks.regression import Regression

if TYPE_CHECKING:
    from nntrainer_cli.tasks.report.section import Section

#: The candidates for `interval_scale`, from 1/4 to 16.
_SCALES = 2 ** (np.arange(-128, 257) / 64)


class Forecast(Regression):
    """The outputs are [steps, quantiles, labels]. With several steps or quantiles, `infer` gives a record a step."""

    calibrated_weights = ("interval_scale",)

    def __init__(
        self, head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()
    ) -> None:
        super().__init__(head, preprocessing, datasets)
        self.needs_calibration = len(self._quantiles) > 1
        self.reports_values = not self._has_records

    def _get_key(self, key: str) -> Any:
        """Return a stored key or, if there is none, as while the model is planned, that of [train_set]."""
        return self.preprocessing.keys.get(key) or getattr(self.head.sections.training_section, key, None)

    @property
    def _quantiles(self) -> Sequence[float]:
        return getattr(self.head.node.layer, "quantiles", (0.5,))

    @cached_property
    def _steps(self) -> range:
        horizon = self._get_key("horizon") or self.head.dims.height
        first = self._get_key("first_step") or (horizon if self._get_key("horizon") else 1)
        return range(first, horizon + 1)

    @property
    def _label_count(self) -> int:
        return self.head.dims.size // (len(self._steps) * len(self._quantiles))

    @property
    def _has_records(self) -> bool:
        return len(self._steps) * len(self._quantiles) > 1

    def _get_label_columns(self) -> Sequence[str]:
        columns = self.state.get("label", ())
        return columns if len(columns) == self._label_count else ()

    # Calibration

    def check_calibration(self, sample_count: int | None, settings: ModelSettings) -> None:
        """Without a validation set, the intervals stay as they were trained."""

    def calibrate_weights(self, batches: Iterable[Batch], sample_count: int) -> Mapping[str, Array]:
        """Find the factor at which the outer interval covers its nominal fraction, as conformal prediction does."""
        quantiles, counts = self._quantiles, np.zeros(len(_SCALES) + 1)
        for batch in batches:
            medians, outputs = self.get_point_values(batch).outputs, batch.outputs
            errors, count = batch.labels - medians, self._label_count
            widths = np.where(errors < 0, medians - outputs[..., :count], outputs[..., -count:] - medians)
            scores = np.abs(errors) / np.maximum(widths, 1e-20)
            counts += np.bincount(_SCALES.searchsorted(scores[~np.isnan(scores)]), minlength=len(counts))
        nominal = quantiles[-1] - quantiles[0]
        level = min(nominal * (1 + 1 / sample_count), (1 + nominal) / 2)
        index = min(int(counts.cumsum().searchsorted(level * counts.sum())), len(_SCALES) - 1)
        return {"interval_scale": _SCALES[index, None].astype(np.float32)}

    # Evaluation

    def get_point_values(self, batch: Batch) -> Batch:
        """Return the medians, in the shape of the labels."""
        outputs = batch.outputs.reshape(len(batch.outputs), len(self._steps), len(self._quantiles), -1)
        return batch._replace(outputs=outputs[:, :, self._quantiles.index(0.5)].reshape(batch.labels.shape))

    def _create_metrics(self, baselines: Mapping[str, ErrorSums]) -> Sequence[Metric]:
        columns, std = self._get_label_columns(), self.get_label_scale()[1]
        errors = ForecastErrors(columns, std, self._steps, self._quantiles, self._label_count, baselines)
        return (errors,) if self._has_records else (errors, RSquared(self.head.dims.size))

    def create_metrics(self) -> Sequence[Metric]:
        return self._create_metrics({})

    def create_evaluation_metrics(self, open_training_set: Callable[[], Dataset | None]) -> Sequence[Metric]:
        from nntrainer_cli.data.sample_reader import SubsetReader
        from nntrainer_cli.tasks.forecast_baselines import score_naive_forecast, score_ridge

        (dataset,), season = self.datasets, self._get_key("season")
        if not (isinstance(dataset, Dataset) and dataset.label_history):
            return self.create_metrics()
        history, steps, signature = dataset.label_history, self._steps, self.head.sections.signature
        baselines, window = (
            {"last_value": score_naive_forecast(history, steps, 1)},
            history.values.shape[0] - steps[-1],
        )
        if season and season <= window:
            baselines["seasonal_naive"] = score_naive_forecast(history, steps, season)
        if season and (training := open_training_set()):
            std = self.get_label_scale()[1] or (1.0,) * self._label_count
            readers = SubsetReader(training, signature), SubsetReader(dataset, signature, dataset.samples)
            baselines["ridge"] = score_ridge(*readers, window, len(steps), std)
        return self._create_metrics(baselines)

    def create_report_sections(self, metrics: Sequence[Metric]) -> Iterable[Section]:
        from nntrainer_cli.tasks.report.values import Forecasts, LabelUnits, create_value_sections

        units = LabelUnits(self._get_label_columns(), *self.get_label_scale())
        return Forecasts(units, self._steps, self._quantiles), *create_value_sections(
            units, self.get_point_values
        )

    def estimate_baseline_memory(self) -> int:
        from nntrainer_cli.ops.ridge import estimate_ridge_bytes

        input_size = sum(dims.size for dims in self.head.sections.signature.inputs.values())
        return estimate_ridge_bytes(input_size, len(self._steps)) if self._get_key("season") else 0

    def estimate_memory(self, batch_size: int) -> int:
        """A batch's errors, and the records of the samples that are decoded together."""
        size = self.head.dims.size
        return 48 * batch_size * size + 384 * max(size, 2048) if self._has_records else 0

    # Inference

    @cached_property
    def _record_keys(self) -> list[str]:
        names = self._get_label_columns() or [f"output_{index}" for index in range(self._label_count)]
        keys = ["step", "forecast_time"] if self._has_times else ["step"]
        names = [f"predicted_{name}" if name in (*keys, "file", "row", "group") else name for name in names]
        levels = [level for level in self._quantiles if level != 0.5]
        return [*keys, *names, *(f"{name}_q{100 * level:g}" for level in levels for name in names)]

    @property
    def _has_times(self) -> bool:
        return len(self._steps) > 1 and "time_step" in self.preprocessing.source

    def get_value_names(self) -> Sequence[str]:
        return () if self._has_records else super().get_value_names()

    def get_output_columns(self) -> Sequence[OutputColumn]:
        if not self._has_records:
            return super().get_output_columns()
        return (OutputColumn("forecasts", "records", headers=self._record_keys),)

    def _format_times(self, origins: Sequence[Any], sample_count: int) -> list[str | None]:
        """Return the time of each step of each sample. `origins` are rows of `Clock.parse_origins`, or empty."""
        from nntrainer_cli.data.clock import TimeStep

        rows = np.array(origins) if origins else np.full((sample_count, 2), np.nan)
        step = TimeStep(self.preprocessing.source["time_step"])
        return step.format_later(rows.repeat(len(self._steps), axis=0), np.tile(self._steps, sample_count))

    def decode_samples(self, outputs: Array, metadata: Sequence[Any]) -> Mapping[str, Column]:
        if not self._has_records:
            return super().decode_outputs(outputs)
        step_count, quantiles, keys = len(self._steps), self._quantiles, self._record_keys
        order = sorted(range(len(quantiles)), key=lambda index: quantiles[index] != 0.5)
        values = outputs.reshape(len(outputs), step_count, len(quantiles), -1)[:, :, order]
        times = self._format_times(metadata, len(outputs)) if self._has_times else []

        def create_records(sample: int) -> list[dict[str, Any]]:
            leading = [self._steps, times[sample * step_count : (sample + 1) * step_count]][: 1 + bool(times)]
            rows = zip(*leading, *values[sample].reshape(step_count, -1).T, strict=True)
            return [dict(zip(keys, row, strict=True)) for row in rows]

        return {"forecasts": LazyColumn(create_records, range(len(outputs)))}

    def format_prediction(self, row: Mapping[str, Any]) -> str | None:
        if not self._has_records:
            return super().format_prediction(row)
        return "; ".join(
            ", ".join(f"{key} {value!s}" for key, value in record.items() if value is not None)
            for record in row["forecasts"]
        )
