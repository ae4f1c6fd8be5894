"""Reading a bounded subset of a data set's samples in order, for fitting in closed form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nntrainer_cli.data.dataset import Signature
from nntrainer_cli.ops.ridge import CHUNK_VALUES
from nntrainer_cli.ops.tensor import Array

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class ReadableSamples(Protocol):
    @property
    def samples(self) -> int: ...

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None: ...


@dataclass
class SubsetReader:
    """A `SampleReader` for a model with one input and one label."""

    source: ReadableSamples
    signature: Signature
    max_samples: int = 16_384

    @property
    def sample_count(self) -> int:
        return min(self.source.samples, self.max_samples)

    def __call__(self) -> Iterator[tuple[Array, Array]]:
        """A large set gives one sample of each stretch, at varying offsets, so that no phase of a cycle is missed."""
        input_dims, label_dims = *self.signature.inputs.values(), *self.signature.labels.values()
        step, count = max(1, CHUNK_VALUES // (input_dims.size + label_dims.size)), self.sample_count
        for start in range(0, count, step):
            positions = np.arange(start, min(start + step, count))
            indices = ((positions + positions * _GOLDEN_RATIO % 1) * (self.source.samples / count)).astype(
                np.int64
            )
            inputs, labels = (
                np.empty((len(indices), *dims), np.float32) for dims in (input_dims, label_dims)
            )
            self.source.read(indices, [inputs], [labels], None)
            yield inputs.reshape(len(indices), -1), labels.reshape(len(indices), -1)
