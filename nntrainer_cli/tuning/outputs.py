"""The validation outputs of trials, from which an ensemble is scored without running its members."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from nntrainer_cli.data import Dataset
from nntrainer_cli.errors import RunError
from nntrainer_cli.formats.atomic import atomic_write
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.metrics import get_batch
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.batching import create_batcher

_MIN_PROBABILITY = 1e-30


def get_output_activation(node: LayerNode) -> str | None:
    """Return the function from the input of the loss layer `node` to its output; None if there is no simple one."""
    return getattr(node.layer, "output_activation", None) if node.input_dims == node.output_dims else None


def _invert_activation(outputs: Array, activation: str | None) -> Array:
    """The logits of a softmax are recovered up to a constant in each row, which changes no ensemble."""
    if activation == "none":
        return outputs
    logits: Array = np.log(np.maximum(outputs, _MIN_PROBABILITY))
    return logits if activation == "softmax" else logits - np.log(np.maximum(1 - outputs, 2.0**-25))


def record_outputs(run: Run, samples: Dataset, path: Path) -> None:
    """Write the input of the model's only loss layer for each of `samples`, as float32."""
    batcher, activation = create_batcher(run), get_output_activation(run.plan.model.graph.labels[0])
    batcher.expect_pass("score", samples)
    with atomic_write(path) as file:
        for program in batcher.run_pass("score", samples):
            file.write(_invert_activation(get_batch(program, 0).outputs, activation).tobytes())


class AveragedOutputs:
    """The samples of `folds`, one after another. Their input is the mean of the files in `paths` of their fold."""

    def __init__(self, folds: Sequence[Dataset]) -> None:
        self._folds = folds
        self._labels = [replace(dataset, inputs=dataset.labels, labels=()) for dataset in folds]
        self.paths: list[Sequence[Path]] = [()] * len(folds)
        bounds = list(accumulate((dataset.samples for dataset in folds), initial=0))
        #: The samples of each fold.
        self.positions = [range(start, stop) for start, stop in pairwise(bounds)]
        self.samples = bounds[-1]
        self.dense_labels, self.fingerprint = folds[0].dense_labels, folds[0].fingerprint

    def class_counts(self, index: int = 0) -> Array:
        return np.add.reduce([dataset.class_counts(index) for dataset in self._folds])

    def label_chunks(self, index: int) -> Iterator[Array]:
        return (chunk for dataset in self._folds for chunk in dataset.label_chunks(index))

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None:
        """`indices` are consecutive."""
        first = int(indices[0])
        for positions, paths, dataset in zip(self.positions, self.paths, self._labels, strict=True):
            rows = slice(max(0, positions.start - first), max(0, positions.stop - first))
            if not len(own_indices := indices[rows] - positions.start):
                continue
            dataset.read(own_indices, [label[rows] for label in labels], ())
            mean = inputs[0][rows]
            mean.fill(0)
            for path in paths:
                values = np.fromfile(path, np.float32, mean.size, offset=int(own_indices[0]) * mean[0].nbytes)
                if values.size < mean.size:
                    raise RunError(f"{path} is incomplete; pass --force to search again")
                mean += values.reshape(mean.shape)
            mean /= len(paths)
