"""scikit-learn's metrics, for a model's predictions and for its dummy estimators."""

import warnings

import numpy as np
from sklearn import dummy, metrics

warnings.simplefilter("ignore")


def _score_classes(labels, probabilities, predictions):
    classes = np.arange(probabilities.shape[1])
    ranked = [1] if len(classes) == 2 else np.unique(labels)
    return {
        "accuracy": metrics.accuracy_score(labels, predictions),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions),
        "macro_f1": metrics.f1_score(labels, predictions, average="macro"),
        "log_loss": metrics.log_loss(labels, probabilities, labels=classes),
        "roc_auc": metrics.roc_auc_score(labels[:, None] == ranked, probabilities[:, ranked]),
        "average_precision": metrics.average_precision_score(
            labels[:, None] == ranked, probabilities[:, ranked]
        ),
    }


def score_classes(labels, probabilities, predictions):
    """Return the metrics and their baseline."""
    priors = np.tile(np.bincount(labels, minlength=probabilities.shape[1]) / len(labels), (len(labels), 1))
    majority = dummy.DummyClassifier().fit(labels, labels).predict(labels)
    return _score_classes(labels, probabilities, predictions), _score_classes(labels, priors, majority)


def _score_labels(labels, probabilities, predictions):
    return {
        "accuracy": 1 - metrics.hamming_loss(labels, predictions),
        "balanced_accuracy": np.mean(
            list(map(metrics.balanced_accuracy_score, labels.T, predictions.T, strict=True))
        ),
        "macro_f1": metrics.f1_score(labels, predictions, average="macro"),
        "log_loss": np.mean(list(map(metrics.log_loss, labels.T, probabilities.T, strict=True))),
        "roc_auc": metrics.roc_auc_score(labels, probabilities),
        "average_precision": metrics.average_precision_score(labels, probabilities),
    }


def score_labels(labels, probabilities):
    priors = np.tile(labels.mean(axis=0), (len(labels), 1))
    return _score_labels(labels, probabilities, probabilities >= 0.5), _score_labels(
        labels, priors, priors > 0.5
    )


def score_values(labels, predictions):
    means = dummy.DummyRegressor().fit(labels, labels).predict(labels)
    return [
        {
            "mae": metrics.mean_absolute_error(labels, each),
            "rmse": metrics.mean_squared_error(labels, each) ** 0.5,
            "r2": metrics.r2_score(labels, each),
        }
        for each in (predictions, means)
    ]


def compute_spearman(x, y):
    from scipy.stats import spearmanr

    return float(spearmanr(x, y).statistic)
