"""Joining small batches for the metrics that count classes."""

from types import SimpleNamespace

import numpy as np

from nntrainer_cli.runtime.metrics import MetricUpdater
from nntrainer_cli.tasks.metrics.classes import ConfusionMatrix


def test_each_sample_is_counted_once_although_batches_share_their_buffers():
    generator, metric, expected = np.random.default_rng(0), ConfusionMatrix(3, ()), np.zeros((3, 3), int)
    updater, outputs, labels = (
        MetricUpdater(0, [metric]),
        np.empty((400, 1, 1, 3)),
        np.empty((400, 1, 1, 1), np.int32),
    )
    for count in [5] * 20 + [400] + [5] * 20 + [2]:
        outputs[:], labels[:] = generator.random(outputs.shape), generator.integers(3, size=labels.shape)
        updater.update(SimpleNamespace(results={"scored0": outputs[:count]}, labels=[labels[:count]]))
        np.add.at(expected, (labels[:count].ravel(), outputs[:count].argmax(axis=3).ravel()), 1)
    updater.flush()
    assert metric.compute(None)["confusion_matrix"] == expected.tolist()
