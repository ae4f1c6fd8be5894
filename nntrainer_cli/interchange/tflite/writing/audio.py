"""`log_mel` in operators that TFLite Micro has, which include no floating-point Fourier transform.

A matrix for the whole transform would take 1 MiB for frames of 512 samples. So a frame of N = R x C samples is seen
as R rows of C, as in one step of the Cooley-Tukey algorithm. Bin k1 + R k2 is then a transform of size R down each
column, times a twiddle factor, followed by a transform of size C across the columns. A real signal needs only
k1 up to R / 2.
"""

import math
from dataclasses import replace

import numpy as np

from nntrainer_cli.interchange.tflite.writing.node import (
    Node,
    concatenate,
    create_constant,
    cut,
    gather,
    reshape,
)
from nntrainer_cli.interchange.tflite.writing.windows import convolve, pool
from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.ops.window import Window

#: Frames are transformed in chunks, which bounds a runtime's arena. Each chunk adds its operators to the file.
_MIN_CHUNK_SAMPLES = 4096
_MAX_CHUNK_COUNT = 16


def _compute_phasors(turns: Array) -> Array:
    """Return exp(-2 pi i `turns`), with a last axis for the real and the imaginary part."""
    return np.stack([np.cos(math.tau * turns), -np.sin(math.tau * turns)], -1)


class _Spectrogram:
    """The constants of one kernel, which all chunks share."""

    def __init__(self, kernel: LogMel) -> None:
        self.kernel = kernel
        self.rows = 1 << (kernel.size.bit_length() - 1) // 2
        self.columns = kernel.size // self.rows
        self.low_bin_count = self.rows // 2 + 1
        self.column_filters = create_constant(self._compute_column_filters())
        self.row_filters = create_constant(self._compute_row_filters())
        self.band_indices, band_weights = self._compute_bands()
        # The powers are means of two squares, not sums.
        self.band_filters = create_constant(2 * band_weights.T[:, None, :, None])

    def _compute_column_filters(self) -> Array:
        """Return the depthwise filters [(column, k1, part), 1, row, 1], with the window and the twiddle factors."""
        samples = np.arange(self.kernel.size).reshape(self.rows, self.columns, 1)
        phasors = _compute_phasors(samples * np.arange(self.low_bin_count) / self.kernel.size)
        windowed: Array = phasors * self.kernel.window()[samples][..., None]
        return windowed.reshape(self.rows, -1).T[:, None, :, None]

    def _compute_row_filters(self) -> Array:
        """Return the filters [(k2, output part), column, input part, 1] of a complex product."""
        indices = np.arange(self.columns)
        real, imaginary = np.moveaxis(_compute_phasors(np.outer(indices, indices) / self.columns), -1, 0)
        parts = np.stack([np.stack([real, -imaginary], -1), np.stack([imaginary, real], -1)], 1)
        return parts.reshape(-1, self.columns, 2, 1)

    def _compute_bands(self) -> tuple[Array, Array]:
        """Return the indices among the powers, and the weights, of the bins of each band: both [bins, bands]."""
        size = self.kernel.size
        filters = np.empty((size // 2 + 1, self.kernel.bands))
        self.kernel.fill_filters(filters)
        edges = self.kernel.edges()
        width = min(len(filters), math.ceil((edges[2:] - edges[:-2]).max()) + 1)
        bins = np.minimum(edges[:-2].astype(int), len(filters) - width) + np.arange(width)[:, None]
        mirrored = np.where(bins % self.rows < self.low_bin_count, bins, size - bins)
        return mirrored % self.rows * self.columns + mirrored // self.rows, np.take_along_axis(
            filters, bins, 0
        )

    def write_energies(self, frames: Node) -> Node:
        """Return [frames, 1, 1, bands], with epsilon added."""
        images = reshape(frames, (-1, 1, self.rows, self.columns))
        count, bin_count = images.shape[0], self.low_bin_count * self.columns
        partial = convolve(images, self.column_filters, None, Window((1, self.rows)))
        partial = reshape(partial, (count, self.columns, -1, 1))
        spectra = convolve(partial, self.row_filters, None, Window((self.columns, 2), (1, 2)))
        powers = pool(reshape(spectra * spectra, (count, bin_count, 2, 1)), Window((1, 2)), average=True)
        bands = reshape(
            gather(powers, 1, self.band_indices.reshape(-1)), (count, 1, *self.band_indices.shape)
        )
        epsilon = create_constant(np.full(self.kernel.bands, self.kernel.epsilon))
        return convolve(bands, self.band_filters, epsilon, Window((1, len(self.band_indices))))


def write_log_mel(kernel: LogMel, x: Node) -> Node:
    """Map [signals, samples] to [signals, frames, bands]."""
    (signal_count, sample_count), spectrogram = x.shape, _Spectrogram(kernel)
    frame_count, block_size = kernel.frames(sample_count), math.gcd(kernel.size, kernel.hop)
    chunk_size = max(
        math.ceil(_MIN_CHUNK_SAMPLES / kernel.size / signal_count), math.ceil(frame_count / _MAX_CHUNK_COUNT)
    )
    chunks = []
    for first in range(0, frame_count, chunk_size):
        starts = kernel.hop * np.arange(min(chunk_size, frame_count - first))
        samples = cut(x, 1, first * kernel.hop, first * kernel.hop + int(starts[-1]) + kernel.size)
        block_indices = (starts[:, None] + np.arange(0, kernel.size, block_size)) // block_size
        frames = gather(reshape(samples, (signal_count, -1, block_size)), 1, block_indices.reshape(-1))
        chunks.append(reshape(spectrogram.write_energies(frames), (signal_count, -1, kernel.bands)))
    settings = " ".join(map(repr, (*x.shape, *vars(kernel).values())))
    return replace(concatenate(chunks, 1).apply("LOG"), description=f"log_mel {settings}")
