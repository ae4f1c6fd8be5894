"""The mel spectrogram of a microcontroller: one frame at a time, from constant tables."""

import math
from dataclasses import dataclass

import numpy as np

from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor

#: Of a `ClipReader` in csrc/clip_reader.h.
CLIP_READER_BYTES = 32


def create_tables(kernel: LogMel) -> list[Array]:
    """Return the window, the twiddle factors, the bit-reversed indices, and each band's range of bins and weights.

    They have the values that csrc/log_mel.c computes on a host.
    """
    pair_count, edges = kernel.size // 2, kernel.edges()
    angles = 2 * math.pi * np.arange(pair_count + 1) / kernel.size
    turns = np.stack([np.cos(angles), -np.sin(angles)], axis=1)
    bit_count = pair_count.bit_length() - 1
    reversed_indices = [int(f"{index:0{bit_count}b}"[::-1], 2) for index in range(pair_count)]
    ranges, weights = [], []
    for start, top, end in zip(edges, edges[1:], edges[2:], strict=False):
        bins = np.arange(int(start) + 1, min(math.ceil(end), pair_count + 1))
        ranges.append((int(start) + 1, int(start) + 1 + len(bins)))
        weights.append(
            np.where(bins < top, (bins - start) * (1 / (top - start)), (end - bins) * (1 / (end - top)))
        )
    return [
        kernel.window().astype(np.float32),
        turns.astype(np.float32),
        np.array(reversed_indices, np.int32),
        np.array(ranges, np.int32),
        np.concatenate(weights).astype(np.float32),
    ]


@dataclass(frozen=True)
class FramedLogMel(Kernel):
    """`spectrogram` of (x, *tables), where x is [rows, samples]. It has no NumPy body: `LogMel` is its reference."""

    spectrogram: LogMel
    samples: int

    def outputs(self, x: Tensor, *tables: Tensor) -> list[Spec]:
        return self.spectrogram.outputs(x)


@dataclass(frozen=True)
class StreamedLogMel(Kernel):
    """The same, of (readers, *tables). Each row of `readers` reads `channels` rows of x, once and in order."""

    spectrogram: LogMel
    samples: int
    channels: int
    has_effect = True  # so that it is never recomputed

    def outputs(self, readers: Tensor, *tables: Tensor) -> list[Spec]:
        frame_count = self.spectrogram.frames(self.samples)
        return [Spec((readers.shape[0] * self.channels, frame_count, self.spectrogram.bands), np.float32)]
