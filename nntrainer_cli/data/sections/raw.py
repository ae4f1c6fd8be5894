"""`type = file`: NNTrainer's sample files."""

from collections.abc import Collection
from contextlib import ExitStack

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import open_regular, size_bytes
from nntrainer_cli.data.sections.arrays import ArraySection
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.raw import FLOAT, open_raw
from nntrainer_cli.system import overheads


@register_section("file")
class RawSection(ArraySection):
    """Float32 samples back to back, without a header: every input of the model, then every label."""

    format_keys = ("allow_leftover",)
    import_bytes = overheads.RAW_READER_BYTES

    allow_leftover: bool = prop(
        False, doc="Ignore bytes after the last whole sample. They usually mean that a shape is wrong."
    )

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        """Without `labelled`, the file holds inputs alone."""
        path = self.locate_path()
        sizes = {f"input '{name}'": dims.size for name, dims in self.signature.inputs.items()}
        if labelled:
            sizes |= {f"label '{name}'": dims.size for name, dims in self.signature.labels.items()}
        arrays = open_raw(path, self.get_origin(path), files, sizes, self.allow_leftover)
        count = len(self.signature.inputs)
        return self.create_dataset(arrays[:count], arrays[count:], files)

    def get_dense_labels(self) -> Collection[str]:
        return self.signature.labels

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        with ExitStack() as files:
            if labelled and not self.signature.labels:
                raise self.get_origin(self.path).error(
                    "--with-labels: the model has no loss, so the size of a label is not known; "
                    "give it the loss that the file was made for, as with --set model.loss=mse"
                )
            labelled = self._has_labels() if labelled is None else labelled
            batch.add_all(self.open(files, labelled), str(self.path))

    def _has_labels(self) -> bool:
        """Told by the file's size. If that allows both readings, the user has to say."""
        origin = self.get_origin(self.path)
        with open_regular(self.path, origin) as file:
            size = size_bytes(file)
        alone = FLOAT.itemsize * sum(dims.size for dims in self.signature.inputs.values())
        full = alone + FLOAT.itemsize * sum(dims.size for dims in self.signature.labels.values())
        if not size or alone == full or (size % alone == 0) != (size % full == 0):
            return size % alone != 0
        if size % alone == 0:
            raise origin.error(
                f"its {size} bytes are either {size // alone} inputs or {size // full} samples with labels; "
                "say which with --no-labels or --with-labels"
            )
        raise origin.error(
            f"its {size} bytes are neither whole inputs ({alone} bytes each) nor whole samples with labels "
            f"({full} bytes); check the shapes, or give --no-labels or --with-labels and set 'allow_leftover = true'"
        )
