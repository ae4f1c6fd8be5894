"""The sections for regressions and forecasts. Values are shown in the units of the labels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.metric import Batch
from nntrainer_cli.tasks.report.section import Figure, Plot, Section, Series
from nntrainer_cli.tasks.report.worst import WorstSamples

_MAX_POINTS = 1000
_MAX_PLOTTED_LABELS = 3
_FORECAST_SAMPLES = 300


class LabelUnits(NamedTuple):
    """A sample's values cycle through the labels. Each field is empty, or has one item for each label or for all."""

    names: Sequence[str]
    mean: Sequence[float]
    std: Sequence[float]

    def restore(self, values: Array, positions: Array | int) -> Array:
        """Return `values`, which are from these flat `positions` of a sample, in their own units."""
        std, mean = (
            np.take(each, positions, mode="wrap") for each in (self.std or [1.0], self.mean or [0.0])
        )
        restored: Array = values * std + mean
        return restored

    def get_name(self, position: int) -> str:
        return self.names[position % len(self.names)] if self.names else f"output {position}"


class Residuals(Section):
    """Plots evenly spaced samples. If they have several values of a label, successive ones show different values."""

    def __init__(self, units: LabelUnits, select_values: Callable[[Batch], Batch]) -> None:
        self._units, self._select_values = units, select_values
        self._label_count = len(units.names) or 1
        #: [samples, plotted labels, predicted and actual]
        self._points = np.empty((0, min(self._label_count, _MAX_PLOTTED_LABELS), 2))
        self._sample_count, self._stride = 0, 1

    def update(self, batch: Batch) -> None:
        batch, count = self._select_values(batch), len(batch.labels)
        indices = np.arange(-self._sample_count % self._stride, count, self._stride)[:, None]
        firsts = (self._sample_count + indices) // self._stride * self._label_count % batch.labels[0].size
        positions = firsts + np.arange(self._points.shape[1])
        pairs = [
            self._units.restore(each.reshape(count, -1)[indices, positions], positions)
            for each in (batch.outputs, batch.labels)
        ]
        self._points = np.concatenate([self._points, np.stack(pairs, axis=2)])
        self._sample_count += count
        while len(self._points) > _MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        shown = (
            f" It shows {len(self._points)} of the {self._sample_count} samples." if self._stride > 1 else ""
        )
        for index, (predicted, actual) in enumerate(self._points.transpose(1, 2, 0)):
            suffix = f": {self._units.names[index]}" if self._units.names else ""
            x, ends = predicted.tolist(), [float(predicted.min()), float(predicted.max())]
            yield Plot(
                f"Predicted and actual{suffix}",
                f"Exact predictions lie on the diagonal.{shown}",
                "predicted",
                "actual",
                [Series("", x, actual.tolist(), "points"), Series("", ends, ends, "reference")],
            )
            yield Plot(
                f"Residuals{suffix}",
                f"A trend or a curve is an error that the model could have learnt.{shown}",
                "predicted",
                "actual - predicted",
                [
                    Series("", x, (actual - predicted).tolist(), "points"),
                    Series("", ends, [0, 0], "reference"),
                ],
            )


class Forecasts(Section):
    """Plots the last samples, at the first and the last of `steps`. The outputs are [steps, quantiles, labels]."""

    def __init__(self, units: LabelUnits, steps: Sequence[int], quantiles: Sequence[float]) -> None:
        self._units, self._steps, self._quantiles = units, steps, quantiles
        self._step_indices = sorted({0, len(steps) - 1})
        #: Each is [plotted steps, the quantiles and then the label, plotted labels].
        self._samples: deque[Array] = deque(maxlen=_FORECAST_SAMPLES)
        self._sample_count = 0

    def update(self, batch: Batch) -> None:
        parts = [
            each.reshape(len(each), len(self._steps), height, -1)[
                -_FORECAST_SAMPLES:, self._step_indices, :, :_MAX_PLOTTED_LABELS
            ]
            for each, height in ((batch.outputs, len(self._quantiles)), (batch.labels, 1))
        ]
        self._samples.extend(np.concatenate(parts, axis=2))
        self._sample_count += len(batch.labels)

    def create_figures(self, result: Mapping[str, Any]) -> Iterable[Figure]:
        x = range(self._sample_count - len(self._samples), self._sample_count)
        for label_index, by_step in enumerate(np.array(self._samples).transpose(3, 1, 2, 0)):
            for step_index, values in zip(self._step_indices, by_step, strict=True):
                *forecasts, actual = self._units.restore(values, label_index).tolist()
                series = [
                    Series("actual", x, actual),
                    Series("forecast", x, forecasts[self._quantiles.index(0.5)]),
                ]
                if len(forecasts) > 1:
                    name = f"quantiles {self._quantiles[0]:g} and {self._quantiles[-1]:g}"
                    series += (
                        Series(name, x, forecasts[0], "reference"),
                        Series("", x, forecasts[-1], "reference"),
                    )
                label_name = self._units.get_name(label_index)
                title = f"Forecasts: {label_name}, {self._steps[step_index]} ahead"
                yield Plot(title, f"The last {len(x)} samples.", "sample", "value", series, is_wide=True)


def create_value_sections(
    units: LabelUnits, select_values: Callable[[Batch], Batch] = lambda batch: batch
) -> Iterator[Section]:
    """`select_values` returns a batch whose outputs have the shape of its labels."""

    def compute_errors(batch: Batch) -> Array:
        batch = select_values(batch)
        blocks = row_blocks(*(each.reshape(len(each), -1) for each in (batch.outputs, batch.labels)))
        return np.concatenate(
            [np.fmax.reduce(np.abs(outputs - labels), axis=1) for outputs, labels in blocks]
        )

    def describe_sample(batch: Batch, index: int, error: float) -> Sequence[object]:
        batch = select_values(Batch(batch.outputs[index, None], batch.labels[index, None]))
        position = int(np.nanargmax(np.abs(batch.outputs - batch.labels)))
        actual, predicted = (
            units.restore(each.reshape(-1)[position], position) for each in (batch.labels, batch.outputs)
        )
        return units.get_name(position), f"{actual:.6g}", f"{predicted:.6g}", f"{actual - predicted:+.4g}"

    yield Residuals(units, select_values)
    caption = "Those with the largest error in any output, relative to the labels' scale."
    yield WorstSamples(
        caption, ("output", "actual", "predicted", "residual"), compute_errors, describe_sample
    )
