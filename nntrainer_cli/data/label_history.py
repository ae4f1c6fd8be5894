"""The labels in and after each window of a forecast, from which its naive baselines are computed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, samples_per_chunk
from nntrainer_cli.ops.tensor import Array


class LabelHistory(NamedTuple):
    #: For each stored sample, the rows from the start of its window to its last step, in the labels' own units.
    values: DiskArray
    #: Whether each of those rows was imputed. None if no row of the table was.
    is_imputed: DiskArray | None
    #: The stored samples that belong to the set.
    starts: DiskArray

    def read_chunks(self) -> Iterator[Array]:
        """Yield [samples, rows, labels], with NaN for a missing or an imputed label."""
        step = 4 * samples_per_chunk(self.values.sample_bytes)
        for _, indices in self.starts.chunks():
            for first in range(0, len(indices), step):
                own = indices[first : first + step, 0]
                values = self.values.take(own).reshape(len(own), *self.values.shape)
                if self.is_imputed:
                    values[self.is_imputed.take(own)] = np.nan
                yield values
