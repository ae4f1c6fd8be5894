"""Arrays of numbers, which are used as they are stored, apart from their order and scaling."""

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import FLOAT32_MAX, Feature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array


def describe_invalid_value(is_valid: Array, values: Array, first: int) -> str:
    """Locate the first invalid one of `values` [n, size], whose first sample has the index `first`."""
    sample, position = np.unravel_index(is_valid.argmin(), is_valid.shape)
    location = f"value {position} of sample" if values.shape[1] > 1 else "sample"
    return f"{location} {first + sample} (counting from 0) is {values[sample, position]}"


class ArrayFeature(Feature):
    def __init__(
        self,
        dims: Dims,
        scaling: Scaling | None = None,
        *,
        channels_last: bool = False,
        allows_mask: bool = False,
        is_probability: bool = False,
    ) -> None:
        """With `allows_mask`, -inf is valid, as in an attention mask. With `is_probability`, values lie in [0, 1]."""
        super().__init__(dims, scaling)
        self.channels_last, self.encodes_in_place = channels_last, not channels_last
        self._allows_mask, self._checks_range = allows_mask, is_probability

    def validate(self, values: Array, first: int, origin: Origin) -> None:
        if values.dtype.kind == "f":
            floats = values.astype(np.float32) if values.itemsize < 4 else values
            if not (floats.min() >= -FLOAT32_MAX and floats.max() <= FLOAT32_MAX):
                is_valid = (np.abs(floats) <= FLOAT32_MAX) | (self._allows_mask & np.isneginf(floats))
                if not is_valid.all():
                    cause = describe_invalid_value(is_valid, floats, first)
                    raise origin.error(f"{cause}; expected a finite number that float32 can hold")
        if self._checks_range and not (is_valid := (values >= 0) & (values <= 1)).all():
            cause = describe_invalid_value(is_valid, values, first)
            if self.dims.size == 1:
                raise origin.error(f"{cause}; a classifier with one output needs labels from 0 to 1")
            warn(origin.about(f"{cause}, but a classifier's labels lie between 0 and 1"))
            self._checks_range = False
        super().validate(values, first, origin)
