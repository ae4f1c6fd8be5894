"""What the epoch loop sees of the data, whatever its format."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.augment import Augmentation
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, DiskArray, samples_per_chunk
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.graph.node import HeadKind
from nntrainer_cli.ops.embedding import ToIndices
from nntrainer_cli.ops.random import make_key
from nntrainer_cli.ops.tensor import INDEX, Array

if TYPE_CHECKING:
    from nntrainer_cli.data.label_history import LabelHistory
    from nntrainer_cli.data.splitting.folds import Fold

#: The encoded samples that are kept for the next batches of a pass in order. A table has its parser's memory too.
_READ_AHEAD_BYTES, _TABLE_READ_AHEAD_BYTES = 2 * CHUNK_BYTES, 512 << 10


#: A caller's single texts, or text pairs.
type Texts = Sequence[str] | Sequence[tuple[str, str]]


class TextSettings(NamedTuple):
    """What a language model asks of its text."""

    tokenizer: Path
    vocabulary: int
    max_length: int
    #: Whether a sample is a chosen and a rejected sequence, each of at most `max_length` tokens.
    has_pairs: bool = False


class SentenceSettings(NamedTuple):
    """What a model's `text_input` asks of its texts."""

    input: str
    tokenizer: Path
    vocabulary: int
    padding: int
    #: The ids of the separator and of its escape, if the model has segment ids.
    separator: tuple[int, int] | None = None
    #: For a bi-encoder, how many of a sample's two texts its outputs depend on. Else 0.
    separate_text_count: int = 0
    #: Whether the label is the ids of a pair's texts, and no column.
    labels_text_ids: bool = False


@dataclass(frozen=True)
class Signature:
    """The model's inputs and labels, by layer name and in order."""

    inputs: dict[str, Dims]
    labels: dict[str, Dims]
    classifies: bool
    #: The inputs that are fed as integers, each with the use that bounds it.
    indices: Mapping[str, ToIndices] = field(default_factory=dict)
    #: The labels whose loss can take class ids.
    class_labels: frozenset[str] = frozenset()
    #: What a user may call each input and label, best first.
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    heads: Mapping[str, HeadKind] = field(default_factory=dict)
    #: For an input of which only some values are used as indices: their flat positions, with each use.
    index_parts: Mapping[str, Sequence[tuple[Array, ToIndices]]] = field(default_factory=dict)
    text: TextSettings | None = None
    sentences: SentenceSettings | None = None
    #: In hertz, if a layer takes its input for audio.
    sample_rate: int | None = None
    #: The labels [height, width, classes] that give each pixel a class.
    pixel_labels: frozenset[str] = frozenset()
    #: The labels whose rows are boxes, each with its number of classes.
    box_labels: Mapping[str, int] = field(default_factory=dict)
    #: The labels [1, tokens, classes] that give each token a class.
    token_labels: frozenset[str] = frozenset()
    #: The labels in which a NaN stands for a missing value.
    partial_labels: frozenset[str] = frozenset()
    #: Whether inputs are rounded as on a device, so that an int8 model gets the device's codes.
    rounds_inputs: bool = False

    def names_of(self, name: str) -> tuple[str, ...]:
        return self.names.get(name, (name,))

    def head_names(self) -> list[str]:
        """What reports call each label."""
        names = [self.names_of(label)[0] for label in self.labels]
        return [
            name if names.count(name) == 1 else label for name, label in zip(names, self.labels, strict=True)
        ]

    def head(self, label: str) -> HeadKind:
        return self.heads.get(label, "classes" if self.classifies else "values")

    def accepts_class_indices(self, label: str) -> bool:
        """Whether the layer of `label` declares it a distribution over classes, which an index can stand for."""
        return self.head(label) != "values"


@dataclass
class Dataset:
    """Samples that can be read in any order."""

    inputs: Sequence[Field]
    labels: Sequence[Field]
    files: ExitStack
    #: Which of the stored samples belong to this set; None for all.
    selection: DiskArray | None = None
    checksums: dict[str, int] = field(default_factory=dict)
    augmentation: Augmentation | None = None
    seed: int = 0
    #: Of a forecast of numbers.
    label_history: LabelHistory | None = None
    #: For each row of each stored sample: 1 for an anomaly, 0 if it is normal, NaN if that is not known.
    ground_truth: DiskArray | None = None
    #: The rows, lines or files that were left out, such as those without a label.
    skipped_rows: int = 0
    #: Whether it is the validation side of `valid_split`.
    is_split_off: bool = False
    #: If set, it splits the stored samples again, and returns the `selection` of each side of a fold.
    select_fold: Callable[[Fold], Sequence[DiskArray]] | None = None
    #: The samples that were read ahead, and their inputs and labels.
    _block: tuple[range, list[Array]] = field(default=(range(0), []), init=False)
    #: The shape of a sample and the type of each of those arrays.
    _block_layouts: Sequence[object] = field(default=(), init=False)

    @property
    def samples(self) -> int:
        return (self.selection or self.inputs[0].array).samples

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None = None
    ) -> None:
        """Fill arrays [len(indices), C, H, W]; for class ids, W is 1.

        `labels` may be empty, and `epoch` is None outside training.
        """
        if len(indices) and not (epoch is None and self._read_from_block(indices, [*inputs, *labels])):
            self._read_fields(indices, inputs, labels, epoch)

    def _read_from_block(self, indices: Array, outputs: Sequence[Array]) -> bool:
        """Return False unless `indices` are consecutive samples, of which a block holds several batches."""
        start, count = int(indices[0]), len(indices)
        if indices.tolist() != list(range(start, start + count)):
            return False
        samples, arrays = self._block
        layouts = [(out.shape[1:], out.dtype) for out in outputs]
        is_present = start in samples and start + count <= samples.stop
        if not (is_present and layouts == self._block_layouts):
            is_table = all(each.feature.is_tabular for each in (*self.inputs, *self.labels))
            block_bytes = _TABLE_READ_AHEAD_BYTES if is_table else _READ_AHEAD_BYTES
            block_size = block_bytes // sum(out.nbytes for out in outputs) * count
            if block_size <= count:
                return False
            self._block = range(0), []
            samples = range(start, min(self.samples, start + block_size))
            arrays = [np.empty((len(samples), *shape), dtype) for shape, dtype in layouts]
            split = len(self.inputs)
            self._read_fields(np.arange(start, samples.stop), arrays[:split], arrays[split:], None)
            self._block, self._block_layouts = (samples, arrays), layouts
        rows = slice(start - samples.start, start - samples.start + count)
        for out, array in zip(outputs, arrays, strict=True):
            out[...] = array[rows]
        return True

    def _read_fields(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None:
        indices = self._stored(indices)
        key = None if epoch is None else make_key(self.seed, "augment", epoch)
        for source, out in zip(self.inputs, inputs, strict=True):
            source.read(indices, out, key)
        for source, out in zip(self.labels, labels, strict=bool(len(labels))):
            source.read(indices, out)
        if key is not None and self.augmentation:
            self.augmentation.apply(key, indices, (*inputs, *labels))

    def _stored(self, indices: Array) -> Array:
        return indices if self.selection is None else self.selection.take(indices)[:, 0]

    def ground_truths(self, indices: Array) -> Array:
        """A sample is an anomaly if any of its rows is."""
        assert self.ground_truth
        found: Array = np.fmax.reduce(self.ground_truth.take(self._stored(indices)), axis=1)
        return found

    def dense_labels(self) -> list[bool]:
        return [not label.feature.gives_class_ids for label in self.labels]

    def label_chunks(self, index: int = 0) -> Iterator[Array]:
        """One label of all samples, in order: as class ids, if it is stored so."""
        label = self.labels[index]
        shape, dtype = (
            (label.dims, np.dtype(np.float32))
            if self.dense_labels()[index]
            else ((*label.dims[:2], 1), INDEX)
        )
        step = samples_per_chunk(4 * math.prod(shape))
        for start in range(0, self.samples, step):
            indices = self._stored(np.arange(start, min(self.samples, start + step)))
            values = np.empty((len(indices), *shape), dtype)
            label.read(indices, values)
            yield values

    def class_counts(self, index: int = 0) -> Array:
        """How often each class is this label. A single output has two classes."""
        counts = np.zeros(self.labels[index].dims.width)
        for values in self.label_chunks(index):
            if values.dtype == INDEX and len(counts) > 1:
                np.add.at(counts, values.reshape(-1), 1)
            else:
                counts += values.sum(axis=(0, 1, 2), dtype=np.float64)
        if len(counts) == 1:
            return np.array([self.samples * self.labels[index].dims.size - counts[0], counts[0]])
        return counts

    def hash_inputs(self) -> Iterator[Array]:
        """Yield, in chunks, a hash of each sample's stored inputs."""
        from nntrainer_cli.data.hashing import hash_samples

        return hash_samples(self.inputs, self.selection)

    def fingerprint(self) -> dict[str, str]:
        """Differs if the contents do, wherever the files lie and whenever they were written."""
        checksums = dict(self.checksums)
        if self.selection is not None:
            checksums["selection"] = 0
            for _, indices in self.selection.chunks():
                checksums["selection"] = zlib.crc32(indices.data, checksums["selection"])
        return {"samples": str(self.samples)} | {name: f"{value:08x}" for name, value in checksums.items()}

    def close(self) -> None:
        self.files.close()


@dataclass
class Data:
    """The sets of a run, by role, and the preprocessing to store with the weights."""

    sets: dict[str, Dataset]
    preprocessing: Preprocessing

    def close(self) -> None:
        for dataset in self.sets.values():
            dataset.close()
