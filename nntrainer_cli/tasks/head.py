"""What a task is chosen from: the model's output, and the labelled data if there is any."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import DataSections
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.ops.tensor import Array


class Head(NamedTuple):
    """A layer that takes a label, or an output of a model that has no such layer there."""

    #: What reports call it.
    name: str
    #: Its index among the model's labels, or among the outputs if it takes no label.
    label_index: int
    node: LayerNode
    #: The function that the layer's input has just been through.
    input_activation: str
    sections: DataSections

    @property
    def dims(self) -> Dims:
        """Of one sample's output."""
        return self.node.output_dims[0]


class LabelSource(Protocol):
    """The part of a data set that a task examines."""

    @property
    def samples(self) -> int: ...

    def dense_labels(self) -> list[bool]:
        """For each label, whether it is "dense": it has whole rows of values, and not just class ids."""

    def label_chunks(self, index: int) -> Iterator[Array]:
        """One label of all samples [n, C, H, W], in order; as class ids, with a W of 1, unless it is dense."""


def read_dense_labels(head: Head, *datasets: LabelSource) -> Iterator[Array]:
    """Yield the head's labels in chunks, from those `datasets` that do not store them as class ids."""
    for dataset in datasets:
        if dataset.dense_labels()[head.label_index]:
            yield from dataset.label_chunks(head.label_index)


def sums_to_one(labels: Array, axis: int) -> Array:
    """Whether the labels add up to 1 along `axis`, allowing for values that were rounded to two digits."""
    is_near: Array = np.abs(labels.sum(axis=axis, dtype=np.float64) - 1) < 0.02
    return is_near
