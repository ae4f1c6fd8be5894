"""A field is one input or one label of a data set: its stored values on disk, and the feature that encodes them."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.ops.tensor import INDEX, Array, Shape

if TYPE_CHECKING:
    from nntrainer_cli.data.columns import Column


@dataclass
class Field:
    """Reads the samples of `array` through `feature`."""

    array: DiskArray
    feature: Feature
    #: For each sample, its index in `array`. None if they are the same.
    indirection: DiskArray | None = None
    #: Finds the sample with a given index in its file. None if `array` is that file's own array.
    locator: Callable[[int], SampleLocation] | None = None

    @property
    def dims(self) -> Dims:
        return self.feature.dims

    def resolve_indices(self, indices: Array) -> Array:
        """Return the index in `array` of each of the samples `indices`."""
        return self.indirection.take(indices)[:, 0].astype(np.int64) if self.indirection else indices

    def locate_sample(self, index: int) -> SampleLocation:
        return self.locator(index) if self.locator else SampleLocation(self.array.origin.name, index)

    def read(self, indices: Array, out: Array, key: int | None = None) -> None:
        """Fill `out` [len(indices), C, H, W]. `key` seeds the augmentation, and is None outside training."""
        array, feature, indices = self.array, self.feature, self.resolve_indices(indices)
        augmentation = None if key is None else feature.draw_augmentation(key, indices)
        if feature.encodes_in_place and array.dtype == out.dtype != INDEX and out.flags.c_contiguous:
            array.read_into(indices, out)
            feature.encode(out, out, augmentation)
            return
        step = feature.get_chunk_size(array.sample_bytes)
        for start in range(0, len(indices), step):
            chunk = slice(start, start + step)
            feature.encode(array.take(indices[chunk]), out[chunk], augmentation and augmentation[chunk])

    def validate(self) -> int:
        """Reject any stored value that cannot be used. Return the checksum of them all."""
        checksum = 0
        for start, values in self.array.chunks(reports_progress=True):
            with np.errstate(all="ignore"):
                self.feature.validate(values, start, self.array.origin)
            checksum = zlib.crc32(values.data, checksum)
        return checksum


class ColumnStore:
    """Appends a feature's parsed values to a temporary file. A wider type, as of a 16-bit image, promotes them all."""

    def __init__(self, files: ExitStack, origin: Origin) -> None:
        self._files, self._origin, self._spool = files, origin, Spool(files)
        self._dtype: np.dtype = np.dtype(np.uint8)
        self._shape: Shape = ()
        self.checksum = self.row_count = 0

    def append(self, column: Column) -> None:
        for values in [column] if isinstance(column, np.ndarray) else (value[None] for value in column):
            if values.itemsize > self._dtype.itemsize:
                self._promote(values.dtype)
            self._shape = values.shape[1:]
            values = np.ascontiguousarray(values)
            self._spool.write(values.astype(self._dtype, copy=False).data)
            self.checksum = zlib.crc32(values.data, self.checksum)
        self.row_count += len(column)

    def _promote(self, dtype: np.dtype) -> None:
        if self._spool.size_bytes:
            earlier, self._spool = self.to_array(), Spool(self._files)
            for _, chunk in earlier.chunks():
                self._spool.write(chunk.astype(dtype).data)
        self._dtype = dtype

    def to_array(self) -> DiskArray:
        return self._spool.array(self._origin, self._dtype, self._shape)
