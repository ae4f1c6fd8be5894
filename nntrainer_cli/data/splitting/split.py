"""`valid_split`: a seeded, stratified choice that keeps the copies of an input on one side."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import DiskArray, Spool, samples_per_chunk
from nntrainer_cli.data.external_sort import read_blocks, sort_records, spool_records
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.hashing import hash_samples
from nntrainer_cli.data.splitting.stratify import Strata, draw_held_out
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.splitting.folds import Fold


def _count_distinct(hashes: DiskArray) -> int:
    count, previous = 0, -1
    for block, _ in sort_records(read_blocks(hashes)):
        count += int(np.count_nonzero(np.diff(block[:, 0], prepend=previous)))
        previous = block[-1, 0]
    return count


def _spool_hashes(
    hashes: Iterable[Array], inputs: Sequence[Field], files: ExitStack
) -> tuple[DiskArray, int]:
    """Return a hash that each item shares with its copies, and the distinct count. `hashes` are of whole items."""
    found = None
    if len(inputs) == 1 and inputs[0].feature.is_tabular:
        from nntrainer_cli.data.splitting.near_duplicates import hash_near_duplicates

        found = hash_near_duplicates(inputs[0], files)
    stored, may_repeat = found or (spool_records(hashes, 1, files), True)
    return stored, _count_distinct(stored) if may_repeat else stored.samples


def get_max_copies(inputs: Sequence[Field], distinct_count: int) -> float:
    """Return how often a value of `inputs` may occur and still be taken for copies of one observation."""
    if len(inputs) != 1 or inputs[0].indirection:
        return math.inf
    from nntrainer_cli.data.splitting.discrete_rows import find_max_copies

    return find_max_copies(inputs[0].array, inputs[0].feature.category_indices, distinct_count)


def get_coincident_share(inputs: Sequence[Field]) -> float:
    """Return the share of samples that may be equal by coincidence, as rows of a few rounded values are."""
    value_count = sum(field.array.size for field in inputs)
    return 0.5 if value_count == 1 else 0.02 if 1 < value_count <= 4 else 0


@dataclass
class Splitter:
    """Assigns items, which are samples or groups of them, to training and validation."""

    fraction: float
    seed: int
    #: False reproduces the split of weights that were trained with copies on both sides.
    clusters_duplicates: bool = True
    #: If set, it selects the items that are held out.
    fold: Fold | None = None
    #: A further key for each item, in chunks. Items with equal keys stay on one side, as copies do.
    group_keys: Iterable[Array] | None = None
    #: Set by `assign`: whether there were duplicates to keep together.
    has_duplicates: bool = False
    #: Set by `drop_training_copies`.
    dropped_count: int = 0

    def assign(
        self, strata: Strata, class_count: int, hashes: Iterable[Array], inputs: Sequence[Field] = ()
    ) -> Iterator[Array]:
        """Yield, in chunks, whether each item is held out.

        `hashes` has a content hash of each item. The stored `inputs` tell whether equal items repeat by nature.
        """
        draw = partial(draw_held_out, fraction=self.fraction, seed=self.seed, fold=self.fold)
        with ExitStack() as files:
            (stored, distinct_count), sides = _spool_hashes(hashes, inputs, files), None
            if self.group_keys:
                from nntrainer_cli.data.splitting.components import find_components

                components = find_components(stored, spool_records(self.group_keys, 1, files))
                stored, inputs = spool_records(components, 1, files), ()
                distinct_count = _count_distinct(stored)
            max_copies = get_max_copies(inputs, distinct_count) if distinct_count < stored.samples else 1
            if max_copies > 1:
                from nntrainer_cli.data.splitting.duplicates import split_clusters

                sides = split_clusters(stored, strata, class_count, self.fraction, draw, max_copies, files)
            self.has_duplicates = sides is not None
            if sides is None or not self.clusters_duplicates:
                sides = draw(strata, class_count)
            yield from sides

    def drop_training_copies(
        self, runs: Iterable[tuple[range, bool]], inputs: Sequence[Field]
    ) -> Iterator[tuple[Array, bool]]:
        """Yield the rows of `runs` by side, without the training rows that are copies of held-out rows.

        It is for runs of whole groups, whose rows cannot change sides. `runs` cover all rows in order.
        """
        with ExitStack() as files:
            chunks = (np.full(len(rows), side, np.int64) for run, side in runs for rows in chunk_indices(run))
            sides = spool_records(chunks, 1, files)
            hashes, distinct_count = _spool_hashes(hash_samples(inputs), inputs, files)
            # Without a continuous column, equal rows of different groups are independent observations.
            if distinct_count < hashes.samples and math.isinf(get_max_copies(inputs, distinct_count)):
                from nntrainer_cli.data.splitting.duplicates import mark_training_copies

                marks = mark_training_copies(hashes, sides, files)
                copy_count = sum(int(np.count_nonzero(block < 0)) for block in read_blocks(marks))
                if copy_count > get_coincident_share(inputs) * hashes.samples:
                    self.has_duplicates = True
                    if self.clusters_duplicates:
                        sides, self.dropped_count = marks, copy_count
            for start, chunk in sides.chunks():
                yield start + np.flatnonzero(chunk == 0), False
                yield start + np.flatnonzero(chunk == 1), True


def get_indices_by_side(held_out: Iterable[Array]) -> Iterator[tuple[Array, bool]]:
    """For each chunk of `held_out`, yield the indices of its items on each side, and whether that is validation."""
    start = 0
    for is_held_out in held_out:
        yield start + np.flatnonzero(~is_held_out), False
        yield start + np.flatnonzero(is_held_out), True
        start += len(is_held_out)


def select_sides(dataset: Dataset, sides: Iterable[tuple[Array, bool]]) -> tuple[Dataset, Dataset]:
    """Return the training and the validation part of `dataset`, from indices with whether they are held out."""
    spools, origin = (Spool(dataset.files), Spool(dataset.files)), dataset.inputs[0].array.origin
    for indices, is_held_out in sides:
        spools[is_held_out].write(indices.data)
    train, valid = (replace(dataset, selection=spool.array(origin, np.int64)) for spool in spools)
    return train, valid


def split_samples(
    dataset: Dataset, by_class: bool, splitter: Splitter, hashes: Iterable[Array] | None = None
) -> tuple[Dataset, Dataset]:
    """The training part and the validation part of a set that has no selection yet.

    `hashes`, in chunks, replace those of the samples' inputs in saying which samples stay together.
    """
    dims = dataset.labels[0].dims
    if dataset.samples < 2:
        raise dataset.inputs[0].array.origin.error("'valid_split' needs at least 2 samples")
    by_class = by_class and dims.size == dims.width
    classes = (predicted_classes(values.reshape(len(values), -1)) for values in dataset.label_chunks())
    strata = spool_records(((chunk * by_class).astype(np.int64) for chunk in classes), 1, dataset.files)
    held_out = splitter.assign(
        lambda: (chunk[:, 0] for _, chunk in strata.chunks()),
        max(2, dims.width),
        hashes or hash_samples(dataset.inputs),
        () if hashes else dataset.inputs,
    )
    return select_sides(dataset, get_indices_by_side(held_out))


def chunk_indices(indices: range | Array, item_bytes: int = 8) -> Iterator[Array]:
    """Yield `indices` as int64 arrays, each of which addresses at most one chunk of items of `item_bytes`."""
    step = samples_per_chunk(item_bytes)
    for start in range(0, len(indices), step):
        chunk = indices[start : start + step]
        yield (
            np.arange(chunk.start, chunk.stop, chunk.step, dtype=np.int64)
            if isinstance(chunk, range)
            else chunk
        )
