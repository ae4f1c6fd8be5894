"""The fitted calibration. NumPy applies it, and each exporter translates it."""

import math
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.activation import sigmoid, softmax
from nntrainer_cli.ops.tensor import Array

#: For one row of up to this many classes, Python's arithmetic takes less time than NumPy's dispatch.
_MAX_SCALAR_COUNT = 16


@dataclass(frozen=True)
class Calibrate:
    """softmax(scale * log(p + floor) + offsets) for rows of probabilities p, with an offset for each column.

    Without `is_softmax`, it is sigmoid(scale * (log(p + floor) - log(1 - p + floor)) + offsets).
    """

    scale: float
    offsets: tuple[float, ...]
    #: Stands for what a probability of 0 was before it was rounded.
    floor: float
    is_softmax: bool

    def apply(self, values: Array) -> Array:
        """Compute in float64, and return float32 of the same shape."""
        if self.is_softmax and values.size == len(self.offsets) <= _MAX_SCALAR_COUNT:
            return np.array(self._apply_to_row(values.ravel().tolist()), np.float32).reshape(values.shape)
        probabilities = values.astype(np.float64)
        logits = np.log(probabilities + self.floor)
        if not self.is_softmax:
            logits -= np.log(1 - probabilities + self.floor)
        logits = logits * self.scale + self.offsets
        result = softmax(logits.reshape(-1, len(self.offsets))) if self.is_softmax else sigmoid(logits)
        return np.asarray(result, np.float32).reshape(values.shape)

    def _apply_to_row(self, probabilities: list[float]) -> list[float]:
        scale, floor, offsets = self.scale, self.floor, self.offsets
        logits = [math.log(p + floor) * scale + offsets[index] for index, p in enumerate(probabilities)]
        maximum = max(logits)
        exponentials = [math.exp(logit - maximum) for logit in logits]
        total = sum(exponentials)
        return [exponential / total for exponential in exponentials]
