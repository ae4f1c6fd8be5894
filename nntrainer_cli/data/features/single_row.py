"""A faster copy of `EncodeColumns.fuse_standardizing` for one row, where the time is that of NumPy's dispatch.

That function makes about 30 calls on two-dimensional arrays. This makes 8 on vectors, and gives the same float32.
"""

import math
from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.features.column_transforms import (
    Cyclic,
    EncodeColumns,
    Identity,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
)
from nntrainer_cli.ops.tensor import Array

#: A start, a length, two bounds and a shift that map any finite value to 0.
_ZERO = (0.0, 1.0, 1.0, 1.0, 1.0)


class SingleRowEncoder:
    """Each output is clip((value - start) / length, low, high) - shift, except a few that are set one by one."""

    def __init__(self, encoding: EncodeColumns, mean: Sequence[float], std: Sequence[float]) -> None:
        self._fill_values = encoding.fill_values
        self._others: list[tuple[OneHot | Cyclic | MissingIndicator, int]] = []
        sources: list[int] = []
        operands: list[tuple[float, ...]] = []
        for transform in encoding.transforms:
            offset = len(sources)
            if isinstance(transform, Identity):
                operands.append(
                    (mean[offset] if mean else 0, std[offset] if std else 1, -math.inf, math.inf, 0)
                )
            elif isinstance(transform, PiecewiseLinear):
                operands += ((start, length, 0, 1, 0.5) for start, length in transform.intervals)
            else:
                self._others.append((transform, offset))
            sources += [transform.column] * transform.width
            operands += [_ZERO] * (len(sources) - len(operands))
        self._sources, self._operands = np.array(sources), tuple(np.array(operands, np.float64).T.copy())

    def encode(self, row: list[float]) -> Array | None:
        """Return the outputs as a vector. None if a value is NaN or infinite, even after imputation."""
        imputed = row
        if not math.isfinite(sum(row)):
            pairs = zip(row, self._fill_values or row, strict=True)
            imputed = [fill if math.isnan(value) else value for value, fill in pairs]
            if not math.isfinite(sum(imputed)):
                return None
        starts, lengths, lows, highs, shifts = self._operands
        values: Array = np.array(imputed, np.float64).take(self._sources)
        values -= starts
        values /= lengths
        values = np.minimum(np.maximum(values, lows), highs)
        values -= shifts
        for transform, offset in self._others:
            value = row[transform.column]
            if type(transform) is OneHot:
                if 0 <= value < transform.width:
                    values[offset + int(value)] = 1
            elif type(transform) is Cyclic:
                angle = imputed[transform.column] / transform.period % 1 * math.tau
                values[offset], values[offset + 1] = math.sin(angle), math.cos(angle)
            else:
                values[offset] = math.isnan(value)
        return values.astype(np.float32)
