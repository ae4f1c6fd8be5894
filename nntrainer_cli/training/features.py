"""`cache_features`: the frozen layers at the front run once for each sample, and the epochs read the result."""

from collections.abc import Sequence
from contextlib import ExitStack

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.training.batching.batcher import Batcher
from nntrainer_cli.training.batching.fixed import get_features_mode
from nntrainer_cli.training.data_loader import Samples
from nntrainer_cli.training.loop import Observer


class CachedSamples:
    """A set's features and labels, each in a file without a name."""

    def __init__(
        self, batcher: Batcher, split_name: str, source: Samples, files: ExitStack, observer: Observer
    ) -> None:
        self.samples, self.class_counts = source.samples, source.class_counts
        self.fingerprint, self.dense_labels = source.fingerprint, source.dense_labels
        self.label_chunks = source.label_chunks
        spools: list[Spool] = []
        observer.pass_started("features", 0, 0, -(-source.samples // batcher.pass_batch_size))
        for program in batcher.run_pass(get_features_mode(split_name), source):
            arrays = [*program.results.values(), *program.labels]
            spools = spools or [Spool(files) for _ in arrays]
            for spool, array in zip(spools, arrays, strict=True):
                spool.write(array.data)
            observer.batch_done(None)
        self._arrays: list[DiskArray] = [
            spool.array(Origin("the feature cache"), array.dtype, array.shape[1:])
            for spool, array in zip(spools, arrays, strict=True)
        ]

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None:
        for stored, out in zip(self._arrays, (*inputs, *labels), strict=True):
            stored.read_into(indices, out)
