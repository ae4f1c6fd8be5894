"""`type = idx`: the files of MNIST and its relatives."""

from contextlib import ExitStack
from pathlib import Path

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import DiskArray
from nntrainer_cli.data.sections.arrays import ArraySection
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.idx import get_label_path, open_idx
from nntrainer_cli.system import overheads
from nntrainer_cli.system.file_status import same_file


@register_section("idx")
class IdxSection(ArraySection):
    """An IDX file of inputs and one of labels, each gzipped or not."""

    import_bytes = overheads.IDX_READER_BYTES

    path: Path = prop(aliases=("images",), doc="The file of inputs, such as `train-images-idx3-ubyte.gz`.")
    labels: Path | None = prop(
        None,
        aliases=("label", "label_path", "labels_path"),
        doc="The file of labels. By default `path` with `labels-idx1` in place of `images-idx3`.",
    )

    def check(self) -> None:
        super().check()
        self.require_single_input("IDX files")

    def reads_file(self, path: Path) -> bool:
        labels = self.find_path("labels") if self.labels else get_label_path(self.find_path())
        return super().reads_file(path) or same_file(path, labels)

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        path = self.locate_path()
        inputs = [open_idx(path, self.get_origin(path), files)]
        return self.create_dataset(inputs, [self._open_labels(files)] if labelled else [], files)

    def read_label_sizes(self, files: ExitStack) -> list[int]:
        return [self._open_labels(files, shape_only=True).size]

    def _open_labels(self, files: ExitStack, shape_only: bool = False) -> DiskArray:
        path = self.locate_path()
        if self.labels:
            label_path = self.locate_path("labels")
        else:
            label_path = get_label_path(path)
            if label_path == path:
                raise self.get_origin(path).error(
                    "its name does not lead to a file of labels; set the key 'labels'"
                )
        origin = self.get_origin(label_path, "labels" if self.labels else "path")
        return open_idx(label_path, origin, files, shape_only)
