"""Forecasting: a linear map of a window of rows, and the quantiles that a network adds to it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import Unary, combine, mean_to
from nntrainer_cli.ops.elementwise import Affine
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.loss import Loss
from nntrainer_cli.ops.ridge import SampleReader, WindowFeatures, estimate_ridge_bytes
from nntrainer_cli.ops.selection import Compare, Where
from nntrainer_cli.ops.shape import Slice, concat, split
from nntrainer_cli.ops.tensor import Array, Tensor

#: The argument at which softplus is 1.
_SOFTPLUS_ONE = math.log(math.e - 1)


def _select_range(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return x if stop - start == x.shape[axis] else Slice(axis, start, stop)(x)


def _flatten(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], 1, 1, -1)


@register("linear_forecast")
class LinearForecast(Layer):
    """A linear forecast of the first `labels` columns of a window `1:rows:columns`, which is the model's input.

    It reads those columns in all rows, the next `covariates` columns in the last `lags` rows, and the others in the
    last row. Output 0 has those features for a network, with each label normalized by its mean and deviation in the
    window, and then the tanh of both. Output 1 is the forecast, `1:steps:labels`. Output 2 is its expected absolute
    error, which is proportional to that deviation. Weights: `weight` [features, steps * labels], `bias` and `error`
    [steps * labels]. They have no gradient: `train` fits them by ridge regression, unless it loads them.
    """

    horizon: int = prop(1, min=1, max=10_000, doc="Forecast up to this step, as the data section's key does.")
    first_step: int | None = prop(
        None, min=1, doc="Forecast all steps from this one. The default is `horizon`."
    )
    labels: int = prop(1, min=1, doc="Forecast this many columns, from the first.")
    covariates: int = prop(0, min=0, doc="Read several rows of this many columns after the labels.")
    lags: int = prop(24, min=1, doc="Read at most this many rows of the covariates.")
    season: int = prop(1, min=1, doc="Shrink the weights towards a forecast with a cycle of this many rows.")
    epsilon: float = prop(1e-6, above=0, doc="Add this value to the variance of a label's window.")

    @property
    def steps(self) -> range:
        return range(self.first_step or self.horizon, self.horizon + 1)

    def _get_blocks(self) -> list[tuple[int, int, int]]:
        """Return the first row, the first column and the end of the columns for each block of features."""
        _, row_count, width = self._input_dims
        first_rows = 0, max(0, row_count - self.lags), row_count - 1
        ranges = pairwise((0, self.labels, self.labels + self.covariates, width))
        return [
            (row, start, stop) for row, (start, stop) in zip(first_rows, ranges, strict=True) if start < stop
        ]

    def finalize(self, ctx: InitContext) -> None:
        dims = self._input_dims = ctx.input
        if dims.channel > 1 or dims.width < self.labels + self.covariates:
            cause = f"expected 1:rows:columns with at least {self.labels + self.covariates} columns"
            raise self.error("labels", f"the input is {dims}; {cause}, for 'labels' and 'covariates'")
        if not self.steps:
            raise self.error("first_step", f"expected at most 'horizon', {self.horizon}")
        self._feature_count = sum(
            (dims.height - row) * (stop - start) for row, start, stop in self._get_blocks()
        )
        size = len(self.steps) * self.labels
        ctx.request_weight("weight", (self._feature_count, size), "zeros", trainable=False)
        ctx.request_weight("bias", (size,), "zeros", trainable=False)
        ctx.request_weight("error", (size,), "ones", trainable=False)

    def forward(self, ctx: RunContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, _, row_count, _ = x.shape
        history, *others = (
            _select_range(_select_range(x, 2, row, row_count), 3, start, stop)
            for row, start, stop in self._get_blocks()
        )
        others = list(map(_flatten, others))
        rows = concat([_flatten(history), *others], 3).reshape(count, -1)
        shape = 1, len(self.steps), self.labels
        forecast = MatMul()(rows, ctx.weight("weight"), ctx.weight("bias")).reshape(count, *shape)
        level = mean_to(history, (count, 1, 1, self.labels))
        centred = combine("subtract", history, level)
        variance = mean_to(combine("multiply", centred, centred), level.shape)
        deviation = Unary("sqrt")(Affine(1.0, self.epsilon)(variance))
        statistics = activate(concat([level, deviation], 3), "tanh")
        features = concat([_flatten(combine("divide", centred, deviation)), *others, statistics], 3)
        return features, forecast, combine("multiply", deviation, ctx.weight("error").reshape(1, *shape))

    def estimate_fit_bytes(self) -> int:
        weight_bytes = 4 * self._feature_count * len(self.steps) * self.labels
        return weight_bytes + estimate_ridge_bytes(self._feature_count, max(len(self.steps), 32))

    def _read_label(
        self, read_samples: SampleReader, features: WindowFeatures, label: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        for inputs, labels in read_samples():
            history, others = (inputs[:, indices].astype(np.float64) for indices in features)
            yield history, others, labels[:, label :: self.labels]

    def fit_weights(self, read_samples: SampleReader, sample_count: int, label_size: int) -> dict[str, Array]:
        from nntrainer_cli.layers.forecast_fit import fit_linear_forecast

        size, width = len(self.steps) * self.labels, self._input_dims.width
        if label_size != size:
            raise self.error(
                "horizon", f"its steps and labels give {size} values, but the label has {label_size}"
            )
        grid = np.arange(self._input_dims.size).reshape(-1, width)
        indices = np.concatenate([grid[row:, start:stop].ravel() for row, start, stop in self._get_blocks()])
        order = indices.argsort(kind="stable")
        weight, (bias, error) = np.zeros((len(indices), size), np.float32), np.zeros((2, size), np.float32)
        for label in range(self.labels):
            features = WindowFeatures.select(indices[order], width, label, self.lags)
            read_chunks = partial(self._read_label, read_samples, features, label)
            shape = len(features.history), len(features.others)
            fit = fit_linear_forecast(
                read_chunks, sample_count, shape, np.array(self.steps), self.season, self.epsilon
            )
            rows, columns = (
                order[indices[order].searchsorted(features.indices)],
                slice(label, None, self.labels),
            )
            weight[rows, columns], bias[columns], error[columns] = fit
        return {"weight": weight, "bias": bias, "error": error}


@register("quantile_forecast")
class QuantileForecast(Layer):
    """The quantiles of a forecast, `1:steps:(quantiles * labels)`, with twice their mean pinball loss.

    The inputs are a network's output, with a value for each of those, and a forecast and its expected error, both
    `1:steps:labels` as the label is. The median is the forecast plus its value times that error. Every other quantile
    lies beyond its inner neighbour by a softplus of its value, so quantiles never cross, and zeros give those of a
    logistic distribution. A label that is NaN has no loss. With several quantiles, the weight `interval_scale` [1]
    multiplies their distances from the median in the output, but not in the loss. `train` calibrates it on the
    validation set.
    """

    arity = (3, 3)
    takes_label = skips_missing_labels = True
    task_name = "forecast"

    quantiles: tuple[float, ...] = prop(
        (0.5,),
        above=0,
        below=1,
        doc="List the quantiles in ascending order. 0.5 must be alone, or have others on both sides.",
    )

    def finalize(self, ctx: InitContext) -> None:
        is_ascending = all(low < high for low, high in pairwise(self.quantiles))
        if not (is_ascending and (self.quantiles == (0.5,) or 0.5 in self.quantiles[1:-1])):
            raise self.error(
                "quantiles", "expected 0.5, alone or amid ascending numbers, as in 0.1, 0.5, 0.9"
            )
        values, forecast, error = ctx.inputs
        if forecast != error or forecast.channel > 1:
            raise self.error(
                "input_layers", f"inputs 2 and 3 are {forecast} and {error}; expected 1:steps:labels"
            )
        if values.size != (size := forecast.size * len(self.quantiles)):
            cause = f"{len(self.quantiles)} quantile(s) of a forecast of {forecast} need {size} values"
            raise self.error("quantiles", f"{cause}, but the first input has {values.size}; set its 'unit'")

        if len(self.quantiles) > 1:
            ctx.request_weight("interval_scale", (1,), "ones", trainable=False)

    def get_label_dims(self, output: Dims) -> Dims:
        return output._replace(width=output.width // len(self.quantiles))

    def _trace_quantiles(self, values: Tensor, forecast: Tensor, error: Tensor) -> list[Tensor]:
        count, middle = len(self.quantiles), self.quantiles.index(0.5)
        parts = split(values.reshape(*forecast.shape[:3], -1), 3, [forecast.shape[3]] * count)
        # In units of the mean absolute deviation.
        offsets = [math.log(level / (1 - level)) / math.log(4) for level in self.quantiles]
        results = {middle: combine("add", forecast, combine("multiply", parts[middle], error))}
        for index in (*range(middle + 1, count), *reversed(range(middle))):
            inner = index - 1 if index > middle else index + 1
            factor = activate(Affine(1.0, _SOFTPLUS_ONE)(parts[index]), "softplus")
            distance = combine("multiply", Affine(offsets[index] - offsets[inner])(factor), error)
            results[index] = combine("add", results[inner], distance)
        return [results[index] for index in range(count)]

    def forward(self, ctx: RunContext, values: Tensor, forecast: Tensor, error: Tensor) -> Tensor:
        quantiles, label = self._trace_quantiles(values, forecast, error), ctx.label(forecast.shape)
        is_known = Compare("equal")(label, label)
        label = Where()(is_known, label, None)
        for level, quantile in zip(self.quantiles, quantiles, strict=True):
            factors = combine(
                "multiply", Affine(2.0, -2 * level)(Compare("greater")(quantile, label)), is_known
            )
            total = Loss("mae")(*(combine("multiply", each, factors) for each in (quantile, label)), None)
            ctx.add_loss(total, len(quantiles) * forecast.size // forecast.shape[0])
        median = quantiles[self.quantiles.index(0.5)]
        for index, quantile in enumerate(quantiles):
            if quantile is not median:
                scale = ctx.weight("interval_scale").reshape(1, 1, 1, 1)
                distance = combine("multiply", combine("subtract", quantile, median), scale)
                quantiles[index] = combine("add", distance, median)
        return concat(quantiles, 3)
