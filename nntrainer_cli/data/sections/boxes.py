"""`type = boxes`: images with annotations for object detection."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.box_augmentation import BoxAugmentation
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.features import create_feature
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.keys.media import BoxKeys
from nntrainer_cli.data.locations import LocationColumns
from nntrainer_cli.data.pipelines.files import store_batches, stream_files
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.directories import DirectorySection
from nntrainer_cli.data.sections.images import create_image_feature, require_whole_image
from nntrainer_cli.data.sections.inheritance import resolve_pixel_scale
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sources.annotations.annotation import get_sample_name
from nntrainer_cli.data.sources.annotations.class_names import ClassCounter
from nntrainer_cli.data.sources.annotations.layout import AnnotationSource
from nntrainer_cli.data.sources.directory import DirectoryListing, DirectorySource
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import quietly
from nntrainer_cli.system import overheads

_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".yaml", ".yml", ".names")


@register_section("boxes")
class BoxSection(BoxKeys, DirectorySection):
    """Images with boxes in the format of YOLO, COCO or Pascal VOC. For a model that ends in a `detection` layer."""

    feature_type, noun = ImageFeature, "images"
    import_bytes = overheads.ANNOTATION_IMPORT_BYTES

    def adopt(self, preprocessing: Preprocessing) -> None:
        super().adopt(resolve_pixel_scale(self, preprocessing))

    def create_feature(self) -> ImageFeature:
        return create_image_feature(self, self.create_scaling(), self.has_std)

    def check(self) -> None:
        require_whole_image(self, "its boxes cover")
        if not self.signature.box_labels:
            raise self.error("type", "boxes need a model that ends in a 'detection' layer")
        super().check()

    def create_augmentation(self) -> BoxAugmentation | None:
        if not (super().create_augmentation() or self.flip_vertical or self.zoom > 1 or self.brightness):
            return None
        zeros = np.zeros((1, *self.input_dims), np.float32)
        self.create_scaling().apply(zeros, zeros)
        black_levels = tuple(zeros[0, :, 0, 0].tolist())
        return BoxAugmentation(
            self.flip, self.shift, (), self.flip_vertical, self.zoom, self.brightness, black_levels
        )

    def estimate_resident_bytes(self) -> int:
        """A batch of annotations is held as objects, and augmentation copies one plane a few times."""
        box_bytes = overheads.BYTES_PER_BOX * self.label_dims.height * self._get_batch_size()
        plane_bytes = 24 * self.input_dims.height * self.input_dims.width
        return super().estimate_resident_bytes() + box_bytes + plane_bytes

    def estimate_opening_bytes(self) -> int:
        return super().estimate_opening_bytes() + overheads.ANNOTATION_PARSER_BYTES

    def _get_batch_size(self) -> int:
        return min(8, self.create_feature().get_chunk_size())

    def reads_file(self, path: Path) -> bool:
        own_path, real_path = Path(os.path.realpath(self.find_path())), Path(os.path.realpath(path))
        is_data = path.suffix.lower() in (*self.feature_type.suffixes, ".txt", ".xml")
        return real_path == own_path or (is_data and real_path.is_relative_to(own_path))

    def _create_source(self) -> AnnotationSource:
        return AnnotationSource(self.locate_path(), self.split_name, self.get_origin)

    def get_data_key(self) -> object:
        """Sections may name the same data set, and read different splits of it."""
        with quietly():
            return tuple(self._create_source().paths)

    def fit_preprocessing(self, seed: int) -> None:
        if self.get_unfitted_parts() and os.path.exists(self.find_path()):
            self._find_classes()

    def _find_classes(self) -> None:
        source, counter = self._create_source(), ClassCounter()
        for annotation in source.read_annotations():
            counter.add_annotation(annotation)
        names, (class_count,) = counter.list_classes(source.class_names), self.signature.box_labels.values()
        if len(names) != class_count:
            raise source.origin.error(
                f"has {len(names)} classes ({', '.join(names):.200}), but the detector's scores have "
                f"{class_count} channels; change that, or list 'classes'"
            )
        self.classes = tuple(names)

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        if not self.classes:
            self._find_classes()
        source, image = self._create_source(), self.create_feature()
        label = create_feature(
            "boxes", self.label_dims, self.classes, source.report, self.inherits("classes")
        )
        rows = ((annotation.image, annotation) for annotation in source.read_annotations())
        with self.list_files(path := self.find_path() if self.split_name else self.path) as listing:
            batches = DirectorySource(listing, path, ("path", "annotation"), rows, 0).read_batches(
                self._get_batch_size()
            )
            features = {"pictures": (image, source.origin), "boxes": (label, source.origin)}
            dataset = store_batches(batches, features, files, self.worker_count)
        source.report.issue_warnings(source.origin)
        dataset.skipped_rows = source.report.skipped_count
        return dataset

    def list_sample_names(self) -> Iterator[str]:
        return (get_sample_name(annotation.image) for annotation in self._create_source().read_annotations())

    def _list_images(self, listing: DirectoryListing) -> Iterator[Path]:
        """A file of annotations stands for its images. In a directory, such files are passed over in silence."""
        if self.path.suffix.lower() in _ANNOTATION_SUFFIXES and not os.path.isdir(self.path):
            source = self._create_source()
            yield from (annotation.image for annotation in source.read_annotations())
            source.report.issue_warnings(source.origin)
        else:
            listing.silent_suffixes = _ANNOTATION_SUFFIXES
            yield from listing.files(self.path)

    def _locate_images(self, batch: SourceBatch) -> LocationColumns:
        """The metadata is each image's upright width and height."""
        from nntrainer_cli.data.decoders.image import read_geometry

        sizes = [read_geometry(path, self.get_origin(path))[0] for path in batch["path"]]
        return LocationColumns(batch.row_count, {"file": list(map(str, batch["path"]))}, metadata=sizes)

    def write_drawing(
        self, file: IO[bytes], image: Path, objects: Sequence[Mapping[str, Any]], image_format: str
    ) -> None:
        """Write a copy of `image` with the task's records of `objects`. Only a budget limits its size."""
        from nntrainer_cli.data.decoders.drawing import draw_objects

        capacity_bytes = self.create_feature().memory.capacity_bytes if self.is_budgeted else None
        drawing = draw_objects(image, self.get_origin(image), objects, self.classes, capacity_bytes)
        drawing.save(file, image_format, quality=90, icc_profile=None)

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        with self.list_files(self.path) as listing:
            source = DirectorySource(
                listing, self.path, ("path",), zip(self._list_images(listing), strict=True)
            )
            stream_files(source, self.create_feature(), batch, self._locate_images, self.worker_count)
