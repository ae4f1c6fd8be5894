"""Guarded online updates: the labels and the learning rate that keep a stream from erasing what a model knows.

docs/guides/online-learning.md describes the method. The C export's library/guard.c has the same arithmetic.
"""

import math
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.optimizers.rules import Optimizer, Sgd
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.task import Task
from nntrainer_cli.training.batching import select_batcher

#: The most samples by which a class may lead another and still be trained against it.
MAX_LEAD = 4
#: The bound on the remembered net probability mass that updates moved between two classes.
MAX_FLOW = 8
#: The samples that the moving averages span. They start at zero, so this is also the warm-up.
AVERAGING_SAMPLES = 48
#: The mean errors at which the rate peaks: a probability mass, and a squared error relative to the labels' variance.
PEAK_CLASS_ERROR, PEAK_VALUE_ERROR = 0.25, 0.5
#: A batch of this size gets half of the peak rate.
HALF_RATE_BATCH_SIZE = 8
#: The most values of a label that a `ValueGuard` watches.
MAX_WATCHED_VALUES = 64
#: A `ClassGuard` holds two values for each pair of classes, so larger heads get a `ValueGuard`.
_MAX_CLASSES = 1024
#: Bounds on the peak rate. That of SGD is for the rate divided by 1 - momentum.
_MAX_ADAM_RATE, _MAX_SGD_RATE = 0.003, 0.02


@dataclass(frozen=True)
class GuardConfig:
    """What the guard needs to know about a model. It watches the first label."""

    peak_rate: float
    label_size: int
    #: 0 for a model that is no classifier with one label. A single sigmoid counts as two classes.
    class_count: int

    @property
    def watched_stride(self) -> int:
        return math.ceil(self.label_size / MAX_WATCHED_VALUES)

    @property
    def watched_count(self) -> int:
        return math.ceil(self.label_size / self.watched_stride)

    def estimate_memory(self, batch_size: int) -> MemoryOverhead:
        """For the guard's state, and for a batch's outputs, labels and temporaries."""
        return MemoryOverhead("online updates", 8 * self.class_count**2 + 24 * batch_size * self.label_size)


def _limit_rate(optimizer: Optimizer | None, rate: float) -> float:
    """SGD does not normalize its steps, so a misclassified sample in a small batch moves the weights much further."""
    if isinstance(optimizer, Sgd):
        return min(rate / 4, _MAX_SGD_RATE * (1 - optimizer.momentum))
    return min(rate, _MAX_ADAM_RATE)


def configure_guard(model: CompiledModel) -> GuardConfig | None:
    """None if the model takes only plain updates: it has no outputs like its labels, or learns without gradients."""
    graph = model.graph
    if select_batcher(model).scoring_mode != "score" or model.why_untrainable() or not model.rate_schedule:
        return None
    learns_without_gradients = any(node.layer.learns_without_gradients for node in graph.labels)
    if learns_without_gradients or not any(weight.trainable for weight in graph.weights.values()):
        return None
    dims = model.tasks[0].head.dims
    # A guard compares each output with its label.
    if dims != graph.labels[0].label_dims or graph.labels[0].layer.compares_inputs:
        return None
    if model.tasks[0].raises_alarms and not model.tasks[0].labels_are_inputs:  # The label is only a flag.
        return None
    has_one_class = model.tasks[0].has_exclusive_classes and dims.size == dims.width
    is_classifier = len(model.tasks) == 1 and has_one_class and dims.size <= _MAX_CLASSES
    return GuardConfig(
        peak_rate=_limit_rate(model.optimizer, model.rate_schedule.fit_to_run(1).rate(0)),
        label_size=dims.size,
        class_count=max(dims.size, 2) if is_classifier else 0,
    )


def select_guard(model: CompiledModel, has_trained_weights: bool) -> GuardConfig | None:
    """None for plain updates: if the model file asks for them, or if there are no trained weights to protect."""
    is_trained = has_trained_weights or model.graph.is_fully_pretrained()
    return configure_guard(model) if is_trained and model.settings.online_updates == "guarded" else None


def _update_average(average: float, batch_mean: float, sample_count: int) -> float:
    return average + (batch_mean - average) * sample_count / (sample_count + AVERAGING_SAMPLES)


def _scale_rate(config: GuardConfig, relative_error: float, sample_count: int) -> float:
    batch_factor = sample_count / (sample_count + HALF_RATE_BATCH_SIZE)
    return config.peak_rate * min(1.0, relative_error) ** 2 * batch_factor


class ClassGuard:
    """Keeps the updates between each pair of classes in balance.

    With a softmax, the gradient of a sample of class c moves probability to c from each other class d. Giving d its
    predicted probability as its label removes that term, with no change to the loss or to a kernel.
    """

    def __init__(self, config: GuardConfig) -> None:
        self._config, self._error = config, 0.0
        #: Antisymmetric. At [c, d]: by how many samples c leads d, and the net mass that was moved from d to c.
        self._lead, self._flow = np.zeros((2, config.class_count, config.class_count), np.float32)

    def observe(self, outputs: Array, labels: Array) -> float | None:
        """Rewrite `labels` [samples, label_size] in place. Returns the rate, or None to skip the update."""
        is_binary = labels.shape[1] == 1
        targets = np.hstack([1 - labels, labels]) if is_binary else labels
        excess = (np.hstack([1 - outputs, outputs]) if is_binary else outputs) - targets
        classes = targets.argmax(axis=1)
        counts = np.bincount(classes, minlength=self._config.class_count)
        present = np.flatnonzero(counts)
        excess[np.arange(len(classes)), classes] = 0
        masses = np.array([np.maximum(excess[classes == c], 0).sum(axis=0) for c in present])
        shares = self._balance_pairs(present, counts, masses)
        for c, share in zip(present, shares, strict=True):
            removed = (1 - share) * excess[classes == c]
            removed[:, c] = -removed.sum(axis=1)
            targets[classes == c] += removed
        if is_binary:
            labels[...] = targets[:, 1:]
        self._error = _update_average(self._error, float((shares * masses).sum()) / len(labels), len(labels))
        if not shares.any():
            return None
        return _scale_rate(self._config, self._error / PEAK_CLASS_ERROR, len(labels))

    def _balance_pairs(self, present: Array, counts: Array, masses: Array) -> Array:
        """Record a batch, and return the share of `masses` [present classes, all classes] that it may move."""
        lead, own_counts = self._lead[present], counts[present, None]
        shares: Array = np.clip((MAX_LEAD - lead + counts) / own_counts, 0, 1)
        moved = shares * masses
        flow = self._flow[present] + moved
        flow[:, present] -= moved[:, present].T
        # A class that leads may still take back the mass that was moved away from it. That preserves the priors.
        returned = np.clip(-flow, 0, masses - moved)
        flow += returned
        flow[:, present] -= returned[:, present].T
        shares += returned / np.maximum(masses, 1e-30)
        shares[np.arange(len(present)), present] = 0
        for matrix, rows, limit in (
            (self._lead, lead + own_counts - counts, MAX_LEAD),
            (self._flow, flow, MAX_FLOW),
        ):
            matrix[present] = np.clip(rows, -limit, limit)
            matrix[:, present] = -matrix[present].T
        return shares


class ValueGuard:
    """Lowers the rate while the recent labels cover little of their range."""

    def __init__(self, config: GuardConfig, task: Task) -> None:
        self._config = config
        #: The labels of an anomaly detector are its inputs, whose mean may rightly move with a sensor's offset.
        self._has_centered_labels = bool(task.get_label_scale()[1])
        self._is_standardized = task.has_standardized_labels()
        self._sample_count, self._error, self._variance = 0, 0.0, 0.0
        self._means = np.zeros(config.watched_count)

    def observe(self, outputs: Array, labels: Array) -> float:
        """Record a batch of [samples, label_size], and return its rate."""
        stride = self._config.watched_stride
        for output, label in zip(outputs[:, ::stride], labels[:, ::stride], strict=True):
            self._sample_count = min(self._sample_count + 1, AVERAGING_SAMPLES)
            weight, deviations = 1 / self._sample_count, label - self._means
            self._means += weight * deviations
            self._variance = (1 - weight) * (self._variance + weight * float(np.mean(deviations**2)))
            self._error = _update_average(
                self._error, float(np.mean(np.square(output - label, dtype=float))), 1
            )
        reference = 1.0 if self._is_standardized else self._variance + self._error + 1e-30
        coverage = min(1.0, 2 * self._variance / reference)
        if self._has_centered_labels:
            coverage *= coverage * max(0.0, 1 - float(np.mean(self._means**2))) ** 2
        return coverage * _scale_rate(self._config, self._error / reference / PEAK_VALUE_ERROR, len(labels))


type Guard = ClassGuard | ValueGuard


def create_guard(config: GuardConfig, task: Task) -> Guard:
    return ClassGuard(config) if config.class_count else ValueGuard(config, task)
