"""Images, which are decoded and resized once, and cropped and scaled each time that they are read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntrainer_cli.data.augment import draw
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, DiskArray, Origin, samples_per_chunk
from nntrainer_cli.data.features.feature import FeatureMemory
from nntrainer_cli.data.features.file import FileFeature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.keys.media import ImageKeys
from nntrainer_cli.data.limits import BUDGETED_DECODING_BYTES, DECODING_BYTES, PREFETCH_DEPTH
from nntrainer_cli.data.sources.directory import FileKind
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.suffixes import IMAGE_SUFFIXES
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.extras import import_extra

if TYPE_CHECKING:
    from nntrainer_cli.data.decoders.image import Decoder

#: Enough for a PNG of 1920 x 1080 pixels. A JPEG of one scan needs less, as it is decoded at a reduced size.
_MAX_WORKER_BYTES = 11 << 20


@dataclass(frozen=True)
class DecodingMemory:
    """The memory for decoding one image."""

    #: The key `decode_memory`.
    requested_bytes: int | None
    is_budgeted: bool
    #: Memory that the predicted peak counts, and that is not in use while the data is opened.
    idle_bytes: int

    @property
    def reserved_bytes(self) -> int:
        return self.requested_bytes or (BUDGETED_DECODING_BYTES if self.is_budgeted else DECODING_BYTES)

    @property
    def capacity_bytes(self) -> int:
        return self.requested_bytes or max(self.reserved_bytes, self.idle_bytes)

    @property
    def exclusive_bytes(self) -> int:
        """`reserved_bytes` without what a budget lends from Pillow's other decoders until they are loaded."""
        return max(0, self.reserved_bytes - overheads.OTHER_DECODERS_BYTES * self.is_budgeted)

    @property
    def worker_bytes(self) -> int:
        """The capacity of a worker thread. An image that fits it also fits `capacity_bytes`."""
        return min(self.exclusive_bytes, _MAX_WORKER_BYTES)


class ImageFeature(FileFeature):
    """The stored value is [height, width, channels] from 0 to 255: uint8, or float32 for more than 8 bits."""

    suffixes = IMAGE_SUFFIXES

    def __init__(
        self,
        column: str,
        scaling: Scaling,
        memory: DecodingMemory,
        keys: ImageKeys,
        *,
        directory: str = ".",
        random_crop: bool = False,
        checks_contrast: bool = False,
    ) -> None:
        super().__init__(scaling.transform.dims, scaling)
        self.columns, self.directory, self.memory, self._keys = (column,), directory, memory, keys
        self._random_crop, self._checks_contrast = random_crop, checks_contrast
        # With these values of `fit`, the decoder does the centre crop itself.
        self._crops_whole_pixels = keys.fit in ("shortest_side", "torchvision")
        input_size = self.dims.height, self.dims.width
        self._stored_size = (
            input_size if self._crops_whole_pixels and not random_crop else keys.resize or input_size
        )

    @staticmethod
    def import_decoder(create_error: Callable[[str], InputError]) -> FileKind:
        import_extra("PIL.Image", create_error)
        from nntrainer_cli.data.decoders.image import is_image

        return FileKind("image", "Pillow", is_image)

    @cached_property
    def _decoder(self) -> Decoder:
        from nntrainer_cli.data.decoders.image import Decoder

        return Decoder(
            self.dims.channel,
            *self._stored_size,
            cover=self._keys.fit != "stretch",
            memory_bytes=self.memory.capacity_bytes,
            budgeted=self.memory.is_budgeted,
            bicubic=self._keys.resample == "bicubic",
            uncut=self._keys.resize or self._stored_size if self._crops_whole_pixels else None,
            rounds=self._keys.fit == "torchvision",
        )

    def decode_file(self, path: Path, origin: Origin, batch: SourceBatch) -> Array:
        pixels, has_more_frames = self._decoder.decode(path, origin)
        if has_more_frames and batch.report_ignored:
            batch.report_ignored(str(path), "image(s)' later pages or frames, as in {}; save each as a file")
        return pixels

    @cached_property
    def _worker_decoder(self) -> Decoder:
        return replace(self._decoder, memory_bytes=self.memory.worker_bytes, is_worker=True)

    def preload_file(self, path: Path, origin: Origin) -> Array | None:
        pixels, has_more_frames = self._worker_decoder.decode(path, origin)
        return None if has_more_frames else pixels

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        """A sensor's raw counts often span so little of their 16 bits that a model cannot tell them apart."""
        if values.dtype == "uint8" or not self._checks_contrast:
            return
        low, high = math.inf, -math.inf
        for _, chunk in values.chunks():
            low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
        low, high = sorted(value * self.scaling.transform.scale for value in (low, high))
        if 0 < high - low < 1 / 32:
            warn(
                values.origin.about(
                    f"all pixels lie between {low:.6g} and {high:.6g}, too close together to learn from; "
                    f"set 'mean = {(low + high) / 2:.6g}' and 'std = {(high - low) / 2:.3g}'"
                )
            )

    @property
    def _margins(self) -> tuple[int, int]:
        return self._stored_size[0] - self.dims.height, self._stored_size[1] - self.dims.width

    def draw_augmentation(self, key: int, indices: Array) -> Sequence[Any] | None:
        """Return the top left corner of each crop."""
        if not (self._random_crop and any(self._margins)):
            return None
        tops = draw(key, "top", indices, self._margins[0] + 1)
        return list(zip(tops, draw(key, "left", indices, self._margins[1] + 1), strict=True))

    def _crop(self, values: Array, top: int, left: int) -> Array:
        images = values.reshape(-1, *self._stored_size, self.dims.channel)
        return images[:, top : top + self.dims.height, left : left + self.dims.width].transpose(0, 3, 1, 2)

    def _arrange(self, values: Array) -> Array:
        return self._crop(values, self._margins[0] // 2, self._margins[1] // 2)

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        if augmentation is None:
            super().encode(values, out)
        for row, corner in enumerate(augmentation or ()):
            self.scaling.apply(self._crop(values[row], *corner), out[row : row + 1])

    def get_chunk_size(self, stored_bytes: int = 0) -> int:
        return samples_per_chunk(stored_bytes or self.dims.channel * math.prod(self._stored_size))

    def estimate_memory(self) -> FeatureMemory:
        # A value in flight is a float32, or a uint8 and the int32 of its mask.
        batch_bytes = 5 * max(CHUNK_BYTES, self.dims.channel * math.prod(self._stored_size))
        return FeatureMemory(
            overheads.IMAGE_LIBRARY_BYTES + overheads.DATABASE_BYTES + overheads.OTHER_DECODERS_BYTES,
            12 * math.prod(self._stored_size),
            self.memory.exclusive_bytes,
            self.memory.worker_bytes + PREFETCH_DEPTH * batch_bytes,
        )
