"""The logarithm of a mel spectrogram."""

import math
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class LogMel(Kernel):
    """y[row, t, band] = log(epsilon + sum over k of filters[k, band] * |rfft(window * frame t of x[row])[k]|^2).

    x is [rows, samples]. Frame t is the `size` samples from t * hop on, and `size` is a power of two.
    """

    size: int
    window_length: int
    hop: int
    bands: int
    #: Where the first filter starts and the last one ends, as the natural logarithm of 1 + hertz / 700.
    low: float
    high: float
    #: 700 hertz, in bins of the transform.
    corner: float
    epsilon: float

    def frames(self, samples: int) -> int:
        return 1 + (samples - self.size) // self.hop

    def window(self) -> Array:
        """A periodic Hann window in the middle of the frame, and zeros around it."""
        places = np.arange(self.size) - (self.size - self.window_length) // 2
        inside = (places >= 0) & (places < self.window_length)
        window: Array = inside * (0.5 - 0.5 * np.cos(2 * math.pi / self.window_length * places))
        return window

    def edges(self) -> Array:
        """In bins. Filter b rises from 0 at edge b to 1 at edge b + 1, and is 0 again at edge b + 2."""
        edges: Array = self.corner * np.expm1(np.linspace(self.low, self.high, self.bands + 2))
        return edges

    def fill_filters(self, filters: Array) -> None:
        """[size / 2 + 1, bands]."""
        edges, bins = self.edges(), np.arange(len(filters))
        for band in range(self.bands):
            filters[:, band] = np.interp(bins, edges[band : band + 3], (0, 1, 0))

    def outputs(self, x: Tensor) -> list[Spec]:
        return [x.like(x.shape[0], self.frames(x.shape[1]), self.bands)]

    def scratch(self, x: Tensor) -> list[Spec]:
        return [x.like(self.size // 2 + 1, self.bands)]

    def flops(self, x: Tensor) -> int:
        return x.shape[0] * self.frames(x.shape[1]) * self.size * (3 * self.size.bit_length() + 4)

    def run(self, x: Array, y: Array, filters: Array) -> None:
        self.fill_filters(filters)
        window, step = self.window().astype(x.dtype), max(1, BLOCK // self.size)
        for signal, energies in zip(x, y, strict=True):
            frames = np.lib.stride_tricks.sliding_window_view(signal, self.size)[:: self.hop]
            for first in range(0, len(frames), step):
                spectra = np.fft.rfft(frames[first : first + step] * window)
                np.matmul(spectra.real**2 + spectra.imag**2, filters, out=energies[first : first + step])
        y += self.epsilon
        np.log(y, out=y)
