"""Choosing the decision thresholds that maximize a metric.

The best threshold on a few positives is mostly noise. So each label is blended with its calibrated probability, which
gives a smooth estimate of the metric, and counts for more the more positives there are.
"""

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.samples import ValidationSamples
from nntrainer_cli.tasks.calibration.transform import Calibrate

#: With this many samples of a class, its labels and its probabilities count equally.
_BLEND_COUNT = 200
#: The candidates for two classes are the probabilities of these logits.
_LOGIT_STEP, _STEP_COUNT = 0.1, 120
#: With more classes, the thresholds are proportional to the classes' frequencies to one of these powers.
_EXPONENTS = np.linspace(0, 1, 11)


def _compute_merits(objective: str, actual: Array, predicted: Array, correct: Array) -> Array:
    """Return the `objective` from counts whose first axis is the class. Of two classes, the second is the positive."""
    if objective == "accuracy":
        merits = correct
    elif objective == "balanced_accuracy":
        merits = correct / np.maximum(actual, 1)
    else:
        merits = 2 * correct / np.maximum(actual + predicted, 1)
    total: Array = merits[1] if objective == "f1" and len(merits) == 2 else merits.sum(axis=0)
    return total


def _blend_labels(probabilities: Array, is_actual: Array, counts: Array) -> Array:
    blended: Array = (counts * is_actual + _BLEND_COUNT * probabilities) / (counts + _BLEND_COUNT)
    return blended


def fit_binary_thresholds(
    samples: ValidationSamples, calibration: Calibrate | None, objective: str, positive_index: int
) -> Array:
    """Return, for each problem, the probability from which the class `positive_index` is predicted."""
    logits = _LOGIT_STEP * np.arange(-_STEP_COUNT, _STEP_COUNT + 1)
    candidates, counts = 1 / (1 + np.exp(-logits)), samples.class_counts.min(axis=0)
    # By problem and by the number of candidates that a sample reaches: all samples, and the positives.
    histograms = np.zeros((2, len(counts), len(candidates) + 1))
    for probabilities, is_actual in samples.read_blocks(calibration):
        scores = probabilities[positive_index]
        indices = np.arange(len(counts))[:, None], candidates.searchsorted(scores, "right")
        np.add.at(histograms[0], indices, 1.0)
        np.add.at(histograms[1], indices, _blend_labels(scores, is_actual[positive_index], counts))
    cumulative = histograms[..., ::-1].cumsum(axis=2)[..., ::-1]
    (sample_count, positives), (predicted, correct) = cumulative[..., :1], cumulative[..., 1:]
    merits = _compute_merits(
        objective,
        np.stack([sample_count - positives, positives]),
        np.stack([sample_count - predicted, predicted]),
        np.stack([sample_count - positives - predicted + correct, correct]),
    )
    # Among equally good candidates, the nearest to 0.5 wins.
    thresholds: Array = candidates[(merits - 1e-9 * np.abs(logits)).argmax(axis=1)]
    return thresholds


def fit_class_thresholds(samples: ValidationSamples, calibration: Calibrate | None, objective: str) -> Array:
    """Return a threshold for each of three or more classes. The highest ratio of probability to threshold wins."""
    candidates = np.exp(samples.compute_log_priors()[:, 0] * _EXPONENTS)
    candidates /= candidates.sum(axis=0)
    actual, predicted, correct = np.zeros((3, *candidates.shape))
    for probabilities, is_actual in samples.read_blocks(calibration):
        labels = _blend_labels(probabilities, is_actual, samples.class_counts)[:, 0]
        actual += labels.sum(axis=1, keepdims=True)
        for index in range(len(_EXPONENTS)):
            classes = (probabilities[:, 0] / candidates[:, index, None]).argmax(axis=0)
            np.add.at(predicted[:, index], classes, 1.0)
            np.add.at(correct[:, index], classes, labels[classes, np.arange(len(classes))])
    thresholds: Array = candidates[:, _compute_merits(objective, actual, predicted, correct).argmax()]
    return thresholds
