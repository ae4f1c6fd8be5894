"""Audio clips of a fixed length."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.data.augment import draw
from nntrainer_cli.data.decoders.amplitude import MAX_AMPLITUDE
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, Origin
from nntrainer_cli.data.features.feature import FeatureMemory
from nntrainer_cli.data.features.file import FileFeature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.limits import MAX_PREFETCHED_WINDOWS, PREFETCH_DEPTH
from nntrainer_cli.data.sources.directory import FileKind
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.random import make_key, uniform
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.extras import import_extra

if TYPE_CHECKING:
    from nntrainer_cli.data.decoders.audio import AudioDecoder

DEFAULT_SAMPLE_RATE = 16000
_NOISE_LEVELS = 1024


def decode_pcm(samples: Array) -> Array:
    """Map integer PCM to [-1, 1), as a file's samples are. Unsigned types are centred on half of their range."""
    if samples.dtype.kind not in "iu":
        return samples
    if samples.itemsize > 4:  # Python's integers, which have no bit depth
        if np.abs(samples).max() <= 1:
            return samples
        raise InputError(
            f"audio of type {samples.dtype} has no known full scale; pass int16, int32, int8 or uint8 samples, "
            "or floats from -1 to 1"
        )
    full_scale = 2.0 ** (8 * samples.itemsize - 1)
    midpoint = full_scale if samples.dtype.kind == "u" else 0.0
    return np.asarray((samples - midpoint) / full_scale, np.float32)


class AudioFeature(FileFeature):
    """The stored value is float32 [channels, length]. Of a longer file it is the loudest part."""

    suffixes = AUDIO_SUFFIXES
    encodes_in_place = True

    def __init__(
        self,
        column: str,
        scaling: Scaling,
        sample_rate: int,
        directory: str = ".",
        time_shift: float = 0.0,
        noise: float = 0.0,
        max_amplitude: float = MAX_AMPLITUDE,
    ) -> None:
        """In training, a clip is shifted by up to `time_shift` seconds, and gets white noise up to the RMS `noise`."""
        super().__init__(scaling.transform.dims, scaling)
        self.columns, self.directory, self.sample_rate = (column,), directory, sample_rate
        self._max_amplitude = max_amplitude
        self._max_shift, self._noise = round(time_shift * sample_rate), noise

    @staticmethod
    def import_decoder(create_error: Callable[[str], InputError]) -> FileKind:
        import_extra("soundfile", create_error)
        import_extra("soxr", create_error)
        from nntrainer_cli.data.decoders.audio import AUDIO_FILES

        return AUDIO_FILES

    @cached_property
    def decoder(self) -> AudioDecoder:
        from nntrainer_cli.data.decoders.audio import AudioDecoder

        return AudioDecoder(self.dims.channel, self.sample_rate, self._max_amplitude)

    def decode_file(self, path: Path, origin: Origin, batch: SourceBatch) -> Array:
        return self.preload_file(path, origin)

    def preload_file(self, path: Path, origin: Origin) -> Array:
        from nntrainer_cli.data.decoders.audio import loudest

        return loudest(self.decoder.file(path, origin), self.dims.width)[1].copy()

    def draw_augmentation(self, key: int, indices: Array) -> Sequence[Any] | None:
        """Return each clip's shift in samples, its noise level, and the key of its noise."""
        if not (self._max_shift or self._noise):
            return None
        shifts = [shift - self._max_shift for shift in draw(key, "later", indices, 2 * self._max_shift + 1)]
        noise_keys = [make_key(key, "noise", index) for index in indices.tolist()]
        return list(zip(shifts, draw(key, "loudness", indices, _NOISE_LEVELS), noise_keys, strict=True))

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        if augmentation is None:
            super().encode(values, out)
        for row, (shift, level, noise_key) in enumerate(augmentation or ()):
            clip, augmented = values[row].reshape(self.dims), np.zeros(self.dims, np.float32)
            if self._noise:
                augmented += uniform(noise_key, 0, clip.size).reshape(self.dims) - 0.5
                augmented *= 12**0.5 * self._noise * level / _NOISE_LEVELS
            start, stop = max(shift, 0), self.dims.width + min(shift, 0)
            augmented[..., start:stop] += clip[..., start - shift : stop - shift]
            self.scaling.apply(augmented[None], out[row : row + 1])

    def get_state(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate}

    def estimate_memory(self) -> FeatureMemory:
        """The resident part is the windows in flight while the loudest is chosen, or the random numbers of noise."""
        working_bytes = 32 * self.dims.size
        batch_bytes = max(CHUNK_BYTES, 4 * self.dims.size * MAX_PREFETCHED_WINDOWS)
        return FeatureMemory(
            overheads.AUDIO_LIBRARY_BYTES + overheads.DATABASE_BYTES,
            working_bytes,
            worker_bytes=overheads.AUDIO_DECODER_BYTES + working_bytes + PREFETCH_DEPTH * batch_bytes,
        )
