"""`type = masks`: images, each with a mask that gives a class for every pixel."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.features import create_feature
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.keys.media import MaskKeys
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.limits import MAX_MASK_CLASSES
from nntrainer_cli.data.pipelines.files import store_batches
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.directories import DirectorySection
from nntrainer_cli.data.sections.images import create_image_feature, require_whole_image
from nntrainer_cli.data.sections.inheritance import resolve_pixel_scale
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.directory import DirectoryListing, DirectorySource
from nntrainer_cli.data.sources.mask_pairs import find_directory_pair, list_pairs
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.features.mask import MaskFeature


@register_section("masks")
class MaskSection(MaskKeys, DirectorySection):
    """Images, and masks of the same names whose colours are the pixels' classes. For the loss `cross_pixel`."""

    feature_type, noun = ImageFeature, "images"
    finds_classes = False

    def adopt(self, preprocessing: Preprocessing) -> None:
        super().adopt(resolve_pixel_scale(self, preprocessing))

    def create_feature(self) -> ImageFeature:
        return create_image_feature(self, self.create_scaling(), self.has_std)

    def check(self) -> None:
        require_whole_image(self, "its mask covers")
        super().check()
        for name, label in self.signature.labels.items():
            if (
                name not in self.signature.pixel_labels
                or label.width + bool(self.mask_ignore) > MAX_MASK_CLASSES
            ):
                raise self.error(
                    "type",
                    f"masks need 'loss = cross_pixel' after a channel for each of up to {MAX_MASK_CLASSES} "
                    f"classes, but the model's label is {label}",
                )
            if self.mask_colours and not len(set(self.mask_colours)) == len(self.mask_colours) == label.width:
                raise self.error(
                    "mask_colours", f"expected {label.width} different ones, one for each channel"
                )
        if self.mask_smoothed and not self.mask_colours:
            raise self.error("mask_smoothed", "needs 'mask_colours'")
        for colour in set(self.mask_ignore).intersection(self.mask_colours):
            raise self.error("mask_ignore", f"{colour} is also a class, in 'mask_colours'")

    def get_dense_labels(self) -> Collection[str]:
        return self.signature.labels if self.mask_ignore else ()

    def estimate_resident_bytes(self) -> int:
        pixel_count = max((dims.channel * dims.height for dims in self.signature.labels.values()), default=0)
        return super().estimate_resident_bytes() + (256 if self.mask_smoothed else 64) * pixel_count

    def get_unfitted_parts(self) -> set[Part]:
        return set() if self.mask_colours else {"classes"}

    def fit_preprocessing(self, seed: int) -> None:
        if not self.mask_colours and self.signature.labels and os.path.isdir(self.find_path()):
            with ExitStack() as files:
                self.open(files, True)

    def reads_file(self, path: Path) -> bool:
        directories = [self.find_path(key) for key in ("path", "masks") if self.given(key)]
        real_path = Path(os.path.realpath(path))
        return any(
            real_path.is_relative_to(os.path.realpath(directory))
            for directory in (not self.masks and find_directory_pair(directories[0])) or directories
        ) and self.import_decoder().accepts(str(path))

    def _locate_directories(self) -> tuple[Path, Path]:
        root = self.locate_path()
        if directories := (root, self.locate_path("masks")) if self.masks else find_directory_pair(root):
            return directories
        hint = "; or name the two with 'path' and 'masks'" if self.split_name else ""
        raise self.get_origin(root).error(
            f"expected a directory that holds the directories 'images' and 'masks'{hint}"
        )

    def _create_label(self, dims: Dims) -> MaskFeature:
        memory = self.create_feature().memory
        label: MaskFeature = create_feature("mask", dims, self, memory, self.is_training)
        return label

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        (root, mask_root), image = self._locate_directories(), self.create_feature()
        with self.list_files(root) as listing:
            label = self._create_label(self.label_dims)
            source = DirectorySource(listing, root, ("path", "mask"), list_pairs(listing, root, mask_root))
            features = {
                "pictures": (image, self.get_origin(root)),
                "masks": (label, self.get_origin(mask_root)),
            }
            dataset = store_batches(
                source.read_batches(image.get_chunk_size()), features, files, self.worker_count
            )
        dataset.skipped_rows = listing.skipped_count
        self.keep_state(label)
        self.classes = self.classes or self.mask_colours
        return dataset

    def list_sample_names(self) -> Iterator[str]:
        root, mask_root = self._locate_directories()
        pairs = list_pairs(DirectoryListing(self.import_decoder(), self.get_origin), root, mask_root)
        return (str(image.relative_to(root)) for image, _ in pairs)

    def write_mask(self, file: IO[bytes], image: Path, class_ids: Array, class_count: int) -> None:
        label = self._create_label(Dims(class_ids.shape[0], class_ids.shape[1], class_count))
        label.write_mask(file, image, self.get_origin(image), class_ids)
