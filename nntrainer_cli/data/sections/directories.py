"""What the sections share whose samples are files in directories."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.classes import NameIndex, class_name, sorted_classes, unknown_class
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.class_name import ClassNameFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.file import FileFeature
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.pipelines.files import stream_files
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.sources.directory import DirectoryListing, DirectorySource, FileKind, list_directory
from nntrainer_cli.data.splitting.split import Splitter
from nntrainer_cli.errors import warn


def _find_classes(
    names: Collection[str], origin: Origin, output_count: int, is_training: bool
) -> tuple[str, ...]:
    """Return `names` in order. Whole numbers from 0 are the indices of outputs, and then some may be absent."""
    indices = tuple(map(str, range(max(2, output_count))))
    if len(names) == len(indices):
        return tuple(sorted_classes(names))
    if not set(map(class_name, names)) <= set(indices):
        raise origin.error(
            f"has {len(names)} classes ({', '.join(names):.200}), but the model has {output_count} outputs"
        )
    if is_training:
        warn(
            origin.about(
                f"the model has {output_count} outputs, but the directories are of {len(names)} classes"
            )
        )
    return indices


class DirectorySection(DataSection):
    """Each file is a sample of the model's only input. By default, `path` holds a directory for each class."""

    training_keys: ClassVar[tuple[str, ...]] = ("split",)
    finds_classes: ClassVar[bool] = True
    feature_type: ClassVar[type[FileFeature]]
    #: What messages call the samples.
    noun: ClassVar[str]

    path: Path = prop(doc="The directory that holds a directory for each class.")
    split: Literal["stratified", "prefix"] = prop(
        "stratified",
        doc="`prefix`: `valid_split` keeps files together whose names differ only in their last number and the word "
        "before it, as `speaker3_take1.wav` and `speaker3_take2.wav` do.",
    )

    def create_feature(self) -> FileFeature:
        raise NotImplementedError

    @property
    def has_std(self) -> bool:
        """Whether `std` is set, or the weights were trained with or without one."""
        return bool(self.std) or "std" in self.adopted.get_input("array")

    def create_decoding_features(self) -> Collection[Feature]:
        return [self.create_feature()]

    def import_decoder(self) -> FileKind:
        return self.feature_type.import_decoder(partial(self.error, "path"))

    def check(self) -> None:
        super().check()
        self.require_single_input(self.noun)
        feature = self.create_feature()
        if self.is_training:
            self.keep_state(feature)

    def reads_file(self, path: Path) -> bool:
        root, real_path = Path(os.path.realpath(self.find_path())), Path(os.path.realpath(path))
        if not (
            path.name.lower().endswith(self.feature_type.suffixes) or os.path.isfile(path)
        ) or not os.path.isdir(root):
            return False
        with os.scandir(root) as entries:
            targets = [os.path.realpath(entry) for entry in entries if entry.is_symlink()]
        is_inside = any(map(real_path.is_relative_to, targets)) or root in real_path.parents[1:]
        return is_inside and self.import_decoder().accepts(str(path))

    def get_unfitted_parts(self) -> set[Part]:
        return {"classes"} if self.signature.labels and not self.classes else set()

    def fit_preprocessing(self, seed: int) -> None:
        if self.get_unfitted_parts() and os.path.isdir(root := self.locate_path()):
            self._fit_classes(root, DirectoryListing(self.import_decoder(), self.get_origin))

    def _fit_classes(self, root: Path, listing: DirectoryListing) -> list[tuple[str, Path]]:
        """Return the name and the path of each class's directory. Without the key `classes`, set it from the names."""
        origin, label, noun = self.get_origin(root), self.label_dims, listing.kind.noun
        if label.size != label.width:
            raise origin.error(
                f"a directory gives one class for each {noun}, but the model's label is {label}"
            )
        directories = sorted(
            (unicodedata.normalize("NFC", directory.name), directory)
            for directory in islice(listing.filled_directories(root), max(2, label.width) + 1000)
        )
        if not directories:
            raise origin.error(f"expected a directory of {noun}s for each class, and found none")
        for entry in listing.entries(root):
            if not os.path.isdir(entry) and listing.kind.accepts(entry.path):
                listing.leave_out(
                    entry.path, f"{noun}(s) in no class's directory, such as {{}}; move them into one"
                )
        self.classes = self.classes or _find_classes(dict(directories), origin, label.width, self.is_training)
        index = NameIndex(self.classes)
        for name, directory in directories:
            if index.find_class(name) is None:
                raise self.get_origin(directory).error(
                    unknown_class(name, self.classes, self.inherits("classes"))
                )
        return directories

    def list_files(self, root: Path) -> AbstractContextManager[DirectoryListing]:
        return list_directory(root, self.get_origin, self.import_decoder())

    def open_source(
        self, root: Path, listing: DirectoryListing, labelled: bool
    ) -> tuple[DirectorySource, dict[str, tuple[Feature, Origin]]]:
        """Return the source of the files under `root` and, if `labelled`, the feature of their labels."""
        if not labelled:
            return DirectorySource(listing, root, ("path",), zip(listing.files(root), strict=True)), {}
        directories = self._fit_classes(root, listing)
        rows = ((path, name) for name, directory in directories for path in listing.files(directory))
        label = ClassNameFeature(self.label_dims, "class", self.classes, stores_output_ids=True)
        source = DirectorySource(listing, root, ("path", "class"), rows)
        return source, {"classes": (label, self.get_origin(root))}

    def list_sample_names(self) -> Iterator[str]:
        """Yield the path of each file, in the order of the samples, relative to its class's directory."""
        listing = DirectoryListing(self.import_decoder(), self.get_origin)
        for _, directory in self._fit_classes(self.find_path(), listing):
            yield from (str(path.relative_to(directory)) for path in listing.files(directory))

    def group_by_prefix(self, splitter: Splitter) -> None:
        """Apply `split = prefix` to `splitter`. The names are listed once the files have been read."""
        if self.split == "prefix":
            from nntrainer_cli.data.splitting.name_prefixes import hash_prefixes

            splitter.group_keys = hash_prefixes(self.list_sample_names())

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        self.group_by_prefix(splitter)
        return super().open_split(files, splitter)

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        with self.list_files(self.path) as listing:
            source = self.open_source(self.path, listing, False)[0]
            stream_files(source, self.create_feature(), batch, worker_count=self.worker_count)
