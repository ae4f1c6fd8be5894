"""From a classifier's outputs to its probabilities and its decisions."""

from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.transform import Calibrate
from nntrainer_cli.tasks.metrics.metric import Batch


@dataclass(frozen=True)
class DecisionRule:
    """A label, or the positive of two classes, is predicted if its probability reaches its threshold.

    Among more classes, the one with the highest ratio of probability to threshold is. Both are float32, as in C.
    """

    calibration: Calibrate | None
    #: One for each class or label; or none, for the most probable class and for labels from 0.5 on.
    thresholds: tuple[float, ...]
    #: None unless there are two exclusive classes.
    positive_index: int | None
    is_multilabel: bool

    def calibrate_outputs(self, outputs: Array) -> Array:
        return self.calibration.apply(outputs) if self.calibration else outputs

    def compute_decisions(self, probabilities: Array) -> Array:
        """Return scores of the same shape, in which the predicted class is the highest, and a label reaches 0.5."""
        if not self.thresholds:
            return probabilities
        thresholds, index = np.array(self.thresholds, np.float32), self.positive_index
        if index is None:
            return np.asarray(
                probabilities >= thresholds if self.is_multilabel else probabilities / thresholds, np.float32
            )
        is_single = probabilities.shape[-1] == 1
        positive = 1 - probabilities if is_single and not index else probabilities[..., -index, None]
        is_second = (positive >= thresholds[index]) == bool(index)
        return np.asarray(is_second if is_single else is_second == [False, True], np.float32)

    def convert_batch(self, batch: Batch) -> Batch:
        probabilities = self.calibrate_outputs(batch.outputs)
        return batch._replace(outputs=probabilities, decisions=self.compute_decisions(probabilities))
