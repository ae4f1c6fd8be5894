"""The distribution of a tensor's values, and the quantization that represents it with the least squared error."""

import math
from collections.abc import Sequence
from itertools import count

import numpy as np

from nntrainer_cli.ops.int8 import FULL_RANGE, Quantization
from nntrainer_cli.ops.tensor import Array

#: A bin is a value of the leading bits of a float32: its sign, its exponent and 4 bits of its fraction.
_SHIFT = 19
#: For each sign. They cover 20 powers of two below the largest magnitude, and the lowest takes all below those.
_BIN_COUNT = 320
HISTOGRAM_BYTES = 2 * _BIN_COUNT * 8 + 1024
#: Of a larger tensor, evenly spaced values are counted. Its minimum and maximum are exact.
_MAX_COUNTED = 1 << 15
#: The fractions of the observed minimum and maximum that are tried as the ends of the range.
_FRACTIONS = 2 ** (-np.arange(49) / 8)
#: Clipping must cut the estimated error to this share. The full range is safer on new data, and exact for pixels.
_WORTHWHILE_ERROR = 0.9
#: Of the range of a tensor that is always zero, and the limits for any other.
_DEFAULT_WIDTH, _MIN_WIDTH, _MAX_WIDTH = 1.0, 1e-12, 1e30


def find_stride(x: Array, minimum: float) -> int:
    """Return the least stride from `minimum` on that shares no factor with the size of `x`, so it skips no channel."""
    return next(stride for stride in count(max(1, math.ceil(minimum))) if math.gcd(stride, x.size) == 1)


class Histogram:
    """Bins of constant relative width need no range in advance, so one pass over the data is enough."""

    def __init__(self, limits: tuple[float, float] = (-math.inf, math.inf)) -> None:
        """Values are clamped to `limits` first."""
        self._limits = limits
        self.low = self.high = 0.0
        self.is_finite = True
        #: For positive and for negative values, from the largest magnitude down. Zeros are not counted.
        self._counts = np.zeros((2, _BIN_COUNT))
        self._top_bin = 0

    def update(self, x: Array) -> None:
        low, high = float(x.min()), float(x.max())
        if not math.isfinite(low + high):
            self.is_finite = False
            return
        self.low = min(self.low, max(low, self._limits[0]))
        self.high = max(self.high, min(high, self._limits[1]))
        self._raise_top_bin(int(np.float32(max(abs(self.low), self.high)).view(np.int32)) >> _SHIFT)
        stride = find_stride(x, x.size / _MAX_COUNTED)
        values = x.ravel("K")[::stride].clip(self.low, self.high)
        bits = values.view(np.int32)
        bins = (self._top_bin - ((bits & 0x7FFFFFFF) >> _SHIFT)).clip(0, _BIN_COUNT - 1)
        counts = np.bincount(bins + _BIN_COUNT * (bits < 0), values != 0, 2 * _BIN_COUNT)
        self._counts += stride * counts.reshape(2, -1)

    def _raise_top_bin(self, top_bin: int) -> None:
        if shift := min(top_bin - self._top_bin, _BIN_COUNT - 1):
            self._counts[:, -1 - shift] = self._counts[:, -1 - shift :].sum(axis=1)
            self._counts[:, shift:] = self._counts[:, :-shift].copy()
            self._counts[:, :shift] = 0
        self._top_bin = top_bin

    def get_bins(self) -> tuple[Array, Array]:
        """Return the middle value and the count of each bin that is not empty."""
        bins = np.maximum(self._top_bin - np.arange(_BIN_COUNT, dtype=np.int32), 0)
        middles = ((bins << _SHIFT) + (1 << _SHIFT - 1)).view(np.float32).astype(np.float64)
        values = np.stack((middles, -middles)).clip(self.low, self.high)
        return values[self._counts > 0], self._counts[self._counts > 0]


def create_quantization(low: float, high: float) -> Quantization:
    """Return the quantization whose codes span `low` <= 0 <= `high`, shifted so that zero has a code."""
    width = min(max(high - low or _DEFAULT_WIDTH, _MIN_WIDTH), _MAX_WIDTH)
    scale = float(np.float32(width / 255))
    return Quantization(scale, min(round(-low / scale), 255) - 128)


def narrow_quantization(quantization: Quantization, fraction: float) -> Quantization:
    """Return the quantization for magnitudes up to `fraction` of the largest that `quantization` has."""
    low, high = (quantization.scale * (code - quantization.zero_point) for code in FULL_RANGE)
    limit = fraction * max(-low, high)
    return create_quantization(max(low, -limit), min(high, limit))


def widen_quantization(quantization: Quantization, factor: float) -> Quantization:
    """Return the quantization whose range is `factor` times that of `quantization`."""
    return quantization._replace(scale=float(np.float32(factor * quantization.scale)))


def select_quantization(histograms: Sequence[Histogram], may_clip: bool = True) -> Quantization:
    """Return one quantization for the values of all `histograms`. Unless it `may_clip`, it covers their extremes."""
    low, high = min(each.low for each in histograms), max(each.high for each in histograms)
    if not may_clip:
        return create_quantization(low, high)
    lows, highs = low * _FRACTIONS, high * _FRACTIONS
    errors = np.zeros((len(lows), len(highs)))
    rounding_errors = ((highs - lows[:, None]) / 255) ** 2 / 12
    for values, counts in map(Histogram.get_bins, histograms):
        below = (np.minimum(values - lows[:, None], 0) ** 2 * counts).sum(axis=1)
        above = (np.maximum(values - highs[:, None], 0) ** 2 * counts).sum(axis=1)
        errors += below[:, None] + above + rounding_errors * counts.sum()
    low_index, high_index = divmod(int(errors.argmin()), len(highs))
    if errors[low_index, high_index] < _WORTHWHILE_ERROR * errors[0, 0]:
        low, high = float(lows[low_index]), float(highs[high_index])
    return create_quantization(low, high)
