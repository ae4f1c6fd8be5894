"""Labels that are class ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import Origin, samples_per_chunk
from nntrainer_cli.data.features.array import describe_invalid_value
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.ops.tensor import Array


class ClassIdFeature(Feature):
    """The stored values are class ids. For a loss that cannot take them as they are, they become one-hot rows."""

    gives_class_ids = True

    def __init__(self, dims: Dims, renumbering: Array | None = None) -> None:
        """`renumbering` maps each stored id to the index of its output."""
        super().__init__(dims)
        self.renumbering = renumbering
        self.class_count = max(2, dims.width)
        #: The largest id that `validate` has seen.
        self.max_id = 0

    def validate(self, values: Array, first: int, origin: Origin) -> None:
        ids = values.astype(np.float64)
        is_valid = (ids >= 0) & (ids < self.class_count) & (ids == np.floor(ids))
        if not is_valid.all():
            raise origin.error(
                f"{describe_invalid_value(is_valid, values, first)}; the model has {self.dims.width} outputs, "
                f"so expected a class number from 0 to {self.class_count - 1}"
            )
        self.max_id = max(self.max_id, int(ids.max()))

    def get_chunk_size(self, stored_bytes: int = 0) -> int:
        return samples_per_chunk(8 * self.dims.size // self.dims.width)

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        ids = values.astype(np.intp)
        if self.renumbering is not None:
            ids = self.renumbering[ids]
        ids = ids.reshape(*out.shape[:3], 1)
        if out.shape[3] == 1:
            out[...] = ids
        else:
            out.fill(0)
            np.put_along_axis(out, ids, 1, axis=3)
