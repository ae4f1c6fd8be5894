"""`type = images`, and the image feature of any section."""

import math
from contextlib import ExitStack
from typing import Any

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.features.image import DecodingMemory, ImageFeature
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.keys.media import ImageDirectoryKeys, ImageKeys
from nntrainer_cli.data.pipelines.files import store_batches
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.flagged_directories import FlaggedDirectorySection
from nntrainer_cli.data.sections.inheritance import resolve_pixel_scale
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.splitting.split import Splitter
from nntrainer_cli.errors import warn


def create_image_feature(
    section: DataSection, scaling: Scaling, has_std: bool, column: str = "path", **options: Any
) -> ImageFeature:
    """Return the feature that the `ImageKeys` of `section` describe. `has_std`: whether a deviation was chosen."""
    assert isinstance(section, ImageKeys)
    dims, resize = scaling.transform.dims, section.resize
    if dims.channel not in (1, 3) or dims.height == 1:
        raise section.get_origin(section.path.name).error(
            f"images need an input of 1:height:width or 3:height:width, but the model's is {dims}"
        )
    if resize and (resize[0] < dims.height or resize[1] < dims.width):
        raise section.error(
            "resize", f"'resize' must be at least the input's size, {dims.height},{dims.width}"
        )
    memory = DecodingMemory(section.decode_memory, section.is_budgeted, section.idle_bytes)
    return ImageFeature(
        column, scaling, memory, section, checks_contrast=section.is_training and not has_std, **options
    )


def require_whole_image(section: DataSection, label_description: str) -> None:
    """Reject the keys of `section` that crop an image, for a label that describes all of it."""
    assert isinstance(section, ImageKeys)
    for key in ("resize", "crop", "fit"):
        if section.given(key) and getattr(section, key) not in (False, "stretch"):
            raise section.error(key, f"would cut off a part of the image that {label_description}; remove it")
    section.resize, section.fit = None, "stretch"  # A backbone may have been trained with others.


@register_section("images")
class ImageSection(ImageDirectoryKeys, FlaggedDirectorySection):
    """Images that Pillow reads, in a directory per class. The model's input has 1 channel (grey) or 3 (RGB)."""

    feature_type, noun = ImageFeature, "images"

    def adopt(self, preprocessing: Preprocessing) -> None:
        super().adopt(resolve_pixel_scale(self, preprocessing))

    def check(self) -> None:
        super().check()
        if self.crop and self.is_training:
            dims = self.input_dims
            self.resize = self.resize or (math.ceil(dims.height * 8 / 7), math.ceil(dims.width * 8 / 7))
            if self.resize == dims[1:]:
                warn(self.about("crop", "no effect while 'resize' is the input's size; raise that"))

    def create_feature(self) -> ImageFeature:
        return create_image_feature(self, self.create_scaling(), self.has_std, random_crop=self.crop)

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        root, feature = self.locate_path(), self.create_feature()
        with self.list_files(root) as listing:
            source, labels = self.open_source(root, listing, labelled)
            features = {"pictures": (feature, self.get_origin(root)), **labels}
            dataset = store_batches(
                source.read_batches(feature.get_chunk_size()), features, files, self.worker_count
            )
        dataset.skipped_rows = listing.skipped_count
        return dataset

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        return self.hold_out_anomalies(*super().open_split(files, splitter))
