"""The forecasts that `eval` compares a model with. None of them is fitted to the labels that it is scored on."""

from collections.abc import Iterator, Sequence

import numpy as np

from nntrainer_cli.data.label_history import LabelHistory
from nntrainer_cli.data.sample_reader import SubsetReader
from nntrainer_cli.ops.ridge import NormalEquations, WindowFeatures
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.metrics.forecast import ErrorSums

#: A missing target takes the prediction of the previous pass, in at most so many passes.
_MAX_PASSES = 5


def score_naive_forecast(history: LabelHistory, steps: Sequence[int], season: int) -> ErrorSums:
    """Repeat the window's latest value from a whole number of seasons before each step, or else its latest value."""
    row_count, label_count = history.values.shape
    window, errors = row_count - steps[-1], ErrorSums(len(steps), label_count)
    phases = (np.array(steps) - 1) % season

    def find_latest(values: Array) -> Array:
        """Return the last value along axis 1 that is not NaN."""
        indices = values.shape[1] - 1 - np.isnan(values[:, ::-1]).argmin(axis=1, keepdims=True)
        return np.take_along_axis(values, indices, 1)[:, 0]

    for values in history.read_chunks():
        if np.isnan(forecasts := values[:, window - season + phases]).any():
            past = np.pad(values[:, :window], ((0, 0), (-window % season, 0), (0, 0)), constant_values=np.nan)
            forecasts = find_latest(past.reshape(len(past), -1, season, label_count))[:, phases]
            forecasts = np.where(np.isnan(forecasts), find_latest(past)[:, None], forecasts)
        errors.add_errors(forecasts - values[:, -len(steps) :])
    return errors


def _read_label(
    reader: SubsetReader, indices: Array, label: int, label_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the features at `indices` with a constant, and the targets of `label`."""
    for inputs, labels in reader():
        yield np.column_stack([inputs[:, indices], np.ones(len(inputs))]), labels[:, label::label_count]


def _fit_ridge(training: SubsetReader, indices: Array, label: int, shape: tuple[int, int]) -> Array:
    step_count, label_count = shape
    coefficients = prior = np.zeros((len(indices) + 1, step_count))
    scales = np.append(np.full(len(indices), training.sample_count), 0)  # The intercept is not shrunk.
    for _ in range(_MAX_PASSES):
        equations, has_missing = NormalEquations(training.sample_count, *prior.shape), False
        for features, targets in _read_label(training, indices, label, label_count):
            if (is_missing := np.isnan(targets)).any():
                targets, has_missing = np.where(is_missing, features @ coefficients, targets), True
            equations.add_samples(features, targets)
        coefficients = equations.solve(prior, [scales])
        del equations
        if not has_missing:
            break
    return coefficients


def score_ridge(
    training: SubsetReader, evaluated: SubsetReader, window: int, step_count: int, std: Sequence[float]
) -> ErrorSums:
    """Regress each step on the model's own input, whose first columns are the labels, with a deviation in `std`."""
    (dims,), errors = training.signature.inputs.values(), ErrorSums(step_count, len(std))
    for label, deviation in enumerate(std):
        indices = WindowFeatures.select(np.arange(dims.size), dims.size // window, label, window).indices
        coefficients = _fit_ridge(training, indices, label, (step_count, len(std)))
        for inputs, labels in evaluated():
            forecasts = inputs.take(indices, axis=1) @ coefficients[:-1] + coefficients[-1]
            differences = forecasts - labels[:, label :: len(std)]
            errors.add_errors(deviation * differences[:, :, None], slice(label, label + 1))
    return errors
