"""Fitting the weights of `linear_forecast` for one label.

A short series cannot determine a weight for each row and step, so the regression is shrunk towards exponential
smoothing, which is linear in the window too. The result is averaged with a regression that is shrunk towards the
window's mean, since each of the two fails on other series.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from nntrainer_cli.ops.ridge import NormalEquations
from nntrainer_cli.ops.tensor import Array

#: Yields chunks of the label's history [n, rows], the other features [n, count] and the targets [n, steps].
type ChunkReader = Callable[[], Iterable[tuple[Array, Array, Array]]]

_LEVEL_RATES, _SEASON_RATES = (0.1, 0.3, 0.6, 1.0), (0.1, 0.4)
#: The trend's smoothing rate and its damping: no trend, the window's mean slope, and a damped local slope.
_TRENDS = ((0.0, 0.0), (0.0, 1.0), (0.15, 0.9))
#: The smoothers with the lowest errors are averaged.
_SMOOTHER_COUNT = 3
#: Passes of reweighted least squares, which approach the least absolute error and impute missing targets.
_PASS_COUNT = 2
#: A penalty factor that removes a feature.
_REMOVED = 1e10


class Smoother(NamedTuple):
    """Additive Holt-Winters smoothing, whose initial state is estimated from the window."""

    period: int
    level_rate: float
    season_rate: float
    trend_rate: float
    damping: float

    def compute_weights(self, row_count: int, steps: Array) -> Array:
        """Return the matrix [row_count, steps] of its forecast. Each state is a vector of weights for the rows."""
        period, damping, rows = self.period, self.damping, np.arange(row_count)
        trend = np.zeros(row_count)
        if damping and row_count > period:
            trend[period:] += 1 / (period * (row_count - period))
            trend[:-period] -= 1 / (period * (row_count - period))
        phases = rows % period == np.arange(period)[:, None]
        seasons = phases / phases.sum(axis=1, keepdims=True)
        seasons -= np.outer((seasons * (rows + 1)).sum(axis=1), trend)
        level = seasons.mean(axis=0)
        seasons -= level
        if period == 1:
            level = (rows == 0) - trend
        for row in range(row_count):
            trend *= damping
            error = (rows == row) - level - trend - seasons[row % period]
            level += trend + self.level_rate * error
            trend += self.level_rate * self.trend_rate * error
            seasons[row % period] += self.season_rate * (1 - self.level_rate) * error
        distances = (damping ** np.arange(1, steps[-1] + 1)).cumsum()[steps - 1]
        weights: Array = level + np.outer(distances, trend) + seasons[(row_count + steps - 1) % period]
        return weights.T


def _list_smoothers(period: int) -> Iterator[Smoother]:
    for level_rate, trend in product(_LEVEL_RATES, _TRENDS):
        yield Smoother(1, level_rate, 0.0, *trend)
        for season_rate in _SEASON_RATES if period > 1 else ():
            yield Smoother(period, level_rate, season_rate, *trend)
    if period > 1:
        yield Smoother(period, 0.0, 1.0, 0.0, 0.0)  # The seasonal naive forecast.


def _select_smoothing(
    read_chunks: ChunkReader, row_count: int, steps: Array, period: int
) -> tuple[Array, float]:
    """Return the mean weights of the best smoothers, and the least mean absolute error. A few steps select them."""
    smoothers = list(_list_smoothers(period if period <= row_count else 1))
    columns = np.arange(len(steps))[:: 1 + (len(steps) - 1) // 12]
    weights = np.array([each.compute_weights(row_count, steps[columns]) for each in smoothers])
    errors, count = np.zeros(len(smoothers)), 0
    for history, _, targets in read_chunks():
        known = ~np.isnan(targets := targets[:, columns])
        count += int(np.count_nonzero(known))
        errors += [np.abs(history @ each - targets).sum(where=known) for each in weights]
    best = errors.argsort(kind="stable")[:_SMOOTHER_COUNT]
    total = sum(smoothers[index].compute_weights(row_count, steps) for index in best)
    return np.divide(total, len(best)), errors.min() / max(count, 1)


def _create_features(history: Array, others: Array) -> Array:
    """Return the history minus its mean, the other features, that mean, and a constant."""
    level = history.mean(axis=1, keepdims=True)
    return np.hstack([history - level, others, level, np.ones_like(level)])


class LinearFit(NamedTuple):
    #: For the history and then the other features, as [features, steps].
    weights: Array
    bias: Array
    #: For each step, the mean absolute error over the mean standard deviation of a window.
    errors: Array


def fit_linear_forecast(
    read_chunks: ChunkReader,
    sample_count: int,
    shape: tuple[int, int],
    steps: Array,
    period: int,
    epsilon: float,
) -> LinearFit:
    """`shape` has the numbers of history rows and of other features. `epsilon` is added to a window's variance."""
    row_count, size = shape[0], sum(shape) + 2
    smoothing, typical_error = _select_smoothing(read_chunks, row_count, steps, period)
    mean_prior = np.zeros((size, len(steps)))
    mean_prior[-2] = 1
    coefficients = smoothing_prior = mean_prior.copy()
    smoothing_prior[:row_count] = smoothing
    for _ in range(_PASS_COUNT):
        equations = NormalEquations(sample_count, size, len(steps))
        for history, others, targets in read_chunks():
            predictions = (features := _create_features(history, others)) @ coefficients
            residuals = np.nan_to_num(targets - predictions)
            weights = 1 / (np.abs(residuals).mean(axis=1) + typical_error + 1e-9)
            equations.add_samples(features, predictions + residuals, weights)
        # A feature that hardly varies, as the mean of a stable series, must not get a large weight for little penalty.
        squares = equations.get_squares()
        squares = np.maximum(squares, squares[:row_count].mean())
        scales = squares, np.where(np.arange(size) < row_count, 1, _REMOVED) * squares
        coefficients = (equations.solve(mean_prior, scales) + equations.solve(smoothing_prior, scales)) / 2
        del equations
    errors, deviations = np.full((2, len(steps)), 1e-30)
    for history, others, targets in read_chunks():
        known = ~np.isnan(targets)
        errors += np.abs(targets - _create_features(history, others) @ coefficients).sum(axis=0, where=known)
        deviations += np.sqrt(history.var(axis=1) + epsilon) @ known
    weights = coefficients[:-2]
    weights[:row_count] += coefficients[-2] / row_count - weights[:row_count].mean(axis=0)
    return LinearFit(weights, coefficients[-1], errors / deviations)
