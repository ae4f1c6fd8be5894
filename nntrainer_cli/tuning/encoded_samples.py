"""A small table's samples, encoded once for all epochs. Encoding each batch is a quarter of a small model's step."""

from collections.abc import Mapping, Sequence

import numpy as np

from nntrainer_cli.data import Dataset
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.ops.tensor import Array

_MAX_BYTES = 32 << 20


class EncodedSamples:
    """It reads `source` at the first batch, whose buffers tell the shapes and the types."""

    def __init__(self, source: Dataset) -> None:
        self._source, self._arrays = source, list[Array]()
        self.samples, self.class_counts = source.samples, source.class_counts
        self.fingerprint, self.dense_labels = source.fingerprint, source.dense_labels
        self.label_chunks = source.label_chunks

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None:
        outputs = [*inputs, *labels]
        if not self._arrays:
            arrays = [np.empty((self.samples, *out.shape[1:]), out.dtype) for out in outputs]
            self._source.read(np.arange(self.samples), arrays[: len(inputs)], arrays[len(inputs) :], None)
            self._arrays = arrays
        for array, out in zip(self._arrays, outputs, strict=True):
            array.take(indices, 0, out, "clip")


def encode_small_sets(plan: Plan, sets: Mapping[str, Dataset]) -> dict[str, EncodedSamples] | None:
    """Return None under a budget, for large sets, and where a sample is not the same in each epoch."""
    fields = *sets["train"].inputs, *sets["train"].labels
    size_bytes = 4 * sum(each.dims.size for each in fields) * sum(each.samples for each in sets.values())
    is_constant = (
        fields and all(each.feature.is_tabular for each in fields) and not sets["train"].augmentation
    )
    if not is_constant or size_bytes > _MAX_BYTES or plan.memory_options.budget_bytes is not None:
        return None
    return {name: EncodedSamples(dataset) for name, dataset in sets.items()}
