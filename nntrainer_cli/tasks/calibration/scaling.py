"""Platt scaling for any number of classes, with two parameters that are shrunk towards no change.

The logits become log p + u * (log p - log prior) + v * log prior. So u sharpens or flattens the evidence, and v
corrects the base rates, which `class_weights` distorts. Both minimize the log loss plus a Gaussian prior.
"""

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.samples import ValidationSamples
from nntrainer_cli.tasks.calibration.transform import Calibrate

#: The prior's standard deviations of u and of v. A few samples cannot move them far, and thousands can.
_DEVIATIONS = np.array([0.5, 0.5])
#: The scale stays positive, so that the order of the samples is kept.
_MIN_SCALE = 0.1
_MAX_ITERATIONS, _TOLERANCE = 30, 1e-3


def _compute_objective(
    samples: ValidationSamples, floor: float, parameters: Array
) -> tuple[float, Array, Array]:
    """Return the negative log posterior, its gradient and its Hessian."""
    log_priors, precisions = samples.compute_log_priors(), _DEVIATIONS**-2
    total, gradient = float((precisions * parameters**2).sum() / 2), precisions * parameters
    hessian = np.diag(precisions)
    for probabilities, is_actual in samples.read_blocks():
        logits = np.log(np.maximum(probabilities, 0) + floor)
        features = logits - log_priors, log_priors
        logits += parameters[0] * features[0] + parameters[1] * features[1]
        logits -= logits.max(axis=0)
        weights = np.exp(logits)
        sums = weights.sum(axis=0)
        weights /= sums
        total += float(np.log(sums).sum() - (logits * is_actual).sum())
        centered = [each - (weights * each).sum(axis=0) for each in features]
        gradient -= [(each * is_actual).sum() for each in centered]
        hessian += [[(weights * first * second).sum() for second in centered] for first in centered]
    return total, gradient, hessian


def _solve_system(matrix: Array, vector: Array) -> Array:
    """Cramer's rule for 2 x 2, which pages in no LAPACK."""
    ((a, b), (c, d)), (x, y) = matrix, vector
    return np.array([d * x - b * y, a * y - c * x]) / float(a * d - b * c)


def fit_calibration(samples: ValidationSamples, floor: float) -> Calibrate:
    """Newton's method, whose step is halved until the objective falls."""
    best, best_total = np.zeros(2), np.inf
    step = np.zeros(2)
    for _ in range(_MAX_ITERATIONS):
        parameters = np.maximum(best - step, [_MIN_SCALE - 1, -np.inf])
        total, gradient, hessian = _compute_objective(samples, floor, parameters)
        if total < best_total:
            best, best_total, step = parameters, total, _solve_system(hessian, gradient)
        else:
            step /= 2
        if np.abs(step).max() < _TOLERANCE:
            break
    offsets = (best[1] - best[0]) * samples.compute_log_priors()
    offsets = offsets - offsets.mean() if samples.is_softmax else offsets[1] - offsets[0]
    return Calibrate(1 + float(best[0]), tuple(offsets.ravel().tolist()), floor, samples.is_softmax)
