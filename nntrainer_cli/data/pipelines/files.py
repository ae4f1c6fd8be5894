"""The pipeline of sources that have one sample in each row, such as a directory of images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice

import numpy as np

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.fields import ColumnStore, Field
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.data.object_spool import ObjectSpool
from nntrainer_cli.data.prefetch import Prefetcher
from nntrainer_cli.data.sources.source import Source, SourceBatch, parse_batch


def _locate_files(batch: SourceBatch) -> list[SampleLocation]:
    return [SampleLocation(str(path)) for path in batch["path"]]


def store_batches(
    batches: Iterable[SourceBatch],
    features: Mapping[str, tuple[Feature, Origin]],
    files: ExitStack,
    worker_count: int = 0,
    locate: Callable[[SourceBatch], Sequence[SampleLocation]] = _locate_files,
) -> Dataset:
    """Parse, store and fit `features`: an input, then any labels, each under the name of its checksum.

    Every file is decoded now, so that a corrupt one is found before training, and an epoch only reads arrays.
    """
    stores = {name: ColumnStore(files, origin) for name, (_, origin) in features.items()}

    def parse_columns(batch: SourceBatch) -> list[Column]:
        return [feature.parse(batch) for feature, _ in features.values()]

    decoded_features, locations = [feature for feature, _ in features.values()], ObjectSpool(files)
    for batch in Prefetcher(worker_count).preload_batches(decoded_features, batches):
        locations.append(list(locate(batch)))
        for _, columns in parse_batch(batch, parse_columns):
            for store, column in zip(stores.values(), columns, strict=True):
                store.append(column)
    fields = [Field(stores[name].to_array(), feature) for name, (feature, _) in features.items()]
    fields[0].locator = lambda index: next(islice(chain.from_iterable(locations), index, None))
    for field in reversed(fields):
        field.feature.fit(field.array)
    checksums = {name: store.checksum for name, store in stores.items()}
    return Dataset(fields[:1], fields[1:], files, checksums=checksums)


def stream_files(
    source: Source,
    feature: Feature,
    target: InferenceBatch,
    locate: Callable[[SourceBatch], Sequence[SampleLocation]] = _locate_files,
    worker_count: int = 0,
) -> None:
    """Pass every row of `source` to `target`, for a model whose only input is `feature`."""
    batches = source.read_batches(feature.get_chunk_size())
    for batch in Prefetcher(worker_count).preload_batches([feature], batches):
        for rows, column in parse_batch(batch, feature.parse):
            target.add_samples([feature], [np.array(column)], locate(rows))
