"""The interface of a feature."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import DiskArray, Origin, samples_per_chunk
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.transforms import Reshape, Standardize, Transform
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.columns import Column
    from nntrainer_cli.data.sources.source import SourceBatch

FLOAT32_MAX = float(np.finfo(np.float32).max)


class FeatureMemory(NamedTuple):
    #: The modules that the feature's type imports, which all its features share.
    import_bytes: int = 0
    resident_bytes: int = 0
    #: Needed only while the data is parsed.
    parsing_bytes: int = 0
    #: For each thread that runs `preload`, with its results in flight.
    worker_bytes: int = 0


class Feature:
    """Turns columns into one input or one label of a model, in two steps.

    `parse` turns a batch of cells into compact stored values. It needs nothing that is fitted, so a file is read once,
    and `fit` then works on the stored values. `encode` turns stored values into the tensor, for training and for
    inference alike. By default it only reshapes and standardizes them.
    """

    #: The source's columns that `parse` reads.
    columns: tuple[str, ...] = ()
    #: Whether the stored values of a sample are in height, width, channel order.
    channels_last = False
    #: Whether `encode` works if its values are `out` itself, so that a file can be read straight into the tensor.
    encodes_in_place = False
    #: Whether `parse` gives one number for each of `columns`, as opposed to an array for each row.
    is_tabular = False
    #: Whether `encode` can give a label as class ids, in place of one-hot rows.
    gives_class_ids = False
    #: The indices of the stored values that stand for categories.
    category_indices: Sequence[int] = ()
    #: Those that stand for dates or times.
    datetime_indices: Sequence[int] = ()

    def __init__(self, dims: Dims, scaling: Scaling | None = None) -> None:
        self.dims, self.scaling = dims, scaling or Scaling(Standardize(dims))

    def parse(self, batch: SourceBatch) -> Column:
        """Return the stored value of each row. A row may be parsed again, after an error in a later one."""
        raise NotImplementedError

    def preload(self, batch: SourceBatch) -> dict[Any, Any]:
        """Return decoded values by cell, which `parse` finds in `batch.preloaded`. It runs in a worker thread."""
        return {}

    def prepare_fit(self, resources: ExitStack) -> None:
        """Acquire what `parse` needs in order to collect statistics. `resources` is closed after `fit`."""

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        """Complete the state from the stored `values`, of which `rows` lists the indices of the training rows."""

    def validate(self, values: Array, first: int, origin: Origin) -> None:
        """Reject stored values [n, size] that cannot be used. `first` is the index of their first sample."""
        if message := self.find_index_error(values, first):
            raise origin.error(message)

    def find_index_error(self, values: Array, first: int | None = None) -> str | None:
        """Describe the first result of encoding `values` that the model cannot use as an index."""
        if not self.scaling.gives_indices:
            return None
        return self.scaling.find_index_error(self._arrange(values.copy()), first)

    def draw_augmentation(self, key: int, indices: Array) -> Sequence[Any] | None:
        """Return random parameters for each training sample at `indices`, or None if the feature has none."""
        return None

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        """Fill `out` [n, C, H, W] from the stored `values` of n samples, which may be overwritten."""
        self.scaling.apply(self._arrange(values), out)

    def _arrange(self, values: Array) -> Array:
        """Return stored values as [n, C, H, W], ready for standardizing."""
        return Reshape(self.dims, self.channels_last).apply(values)

    def get_chunk_size(self, stored_bytes: int = 0) -> int:
        """Return the number of samples to parse or encode at once. `stored_bytes` is the size of one, if known."""
        return samples_per_chunk(stored_bytes or 4 * self.dims.size)

    def get_transforms(self) -> tuple[Transform, ...]:
        """Return what an exported model applies to the caller's numbers, such as decoded pixels."""
        return (self.scaling.transform,)

    def get_state(self) -> dict[str, Any]:
        """Return what `fit` determined, under the field names of `Preprocessing`."""
        return {}

    def estimate_memory(self) -> FeatureMemory:
        return FeatureMemory()
