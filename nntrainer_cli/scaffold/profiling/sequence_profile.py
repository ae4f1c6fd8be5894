"""Statistics of numbers or dates that depend on the order of the rows."""

import math
from dataclasses import dataclass, field

import numpy as np

from nntrainer_cli.ops.tensor import Array

_MAX_STEPS = 500


@dataclass
class Sequenced:
    """Numbers or dates, in the order of the rows."""

    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    last: float = math.nan
    falls: int = 0
    whole: bool = True
    #: The first few differences from one to the next.
    steps: list[float] = field(default_factory=list)

    def add(self, values: Array) -> None:
        """Append `values`, none of which is NaN."""
        if not len(values):
            return
        if len(self.steps) < _MAX_STEPS:
            with np.errstate(all="ignore"):
                steps = np.diff(values[: _MAX_STEPS + 1], prepend=self.last)[not self.count :]
            self.steps += steps[: _MAX_STEPS - len(self.steps)].tolist()
        self.falls += int(np.count_nonzero(values[1:] < values[:-1])) + bool(values[0] < self.last)
        self.count, self.last = self.count + len(values), float(values[-1])
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self.whole = self.whole and bool((np.floor(values) == values).all())
