"""`init` for images with boxes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.progress import report_progress
from nntrainer_cli.data.sources.annotations.annotation import OBJECT, get_sample_name, locate_boxes
from nntrainer_cli.data.sources.annotations.class_names import ClassCounter
from nntrainer_cli.data.sources.annotations.coco import is_coco_file
from nntrainer_cli.data.sources.annotations.files import has_images
from nntrainer_cli.data.sources.annotations.layout import AnnotationSource, find_root, find_splits
from nntrainer_cli.data.sources.annotations.yolo import find_config_file, is_config_file
from nntrainer_cli.data.sources.mask_pairs import find_directory_pair
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.file_names import add_prefix_split, select_shared_prefix
from nntrainer_cli.scaffold.images import input_for
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, few
from nntrainer_cli.scaffold.training import create_template

_TASKS = ("detect", "locate")
#: The training images whose names, sizes and boxes are kept.
_MAX_SAMPLED_IMAGES = 10_000


def recognises(request: Request) -> bool:
    """A data set that also has masks is taken for segmentation, unless `--task` says otherwise."""
    data = request.data
    if request.task or request.label:
        return request.task in _TASKS
    if not data.is_dir():
        return is_config_file(data) or is_coco_file(data)
    pair = find_directory_pair(request.sets()["train"])
    if (pair and has_images(pair[1])) or not has_images(data):
        return False
    with quietly():
        return bool(AnnotationSource(data, "train").format_name)


@dataclass
class _Profile:
    """What reading all splits has found."""

    classes: ClassCounter = field(default_factory=ClassCounter)
    declared_classes: list[str] = field(default_factory=list)
    max_box_count: int = 0
    #: The remaining fields describe the training set.
    image_count: int = 0
    object_count: int = 0
    images: list[Path] = field(default_factory=list)
    image_sizes: list[tuple[int, int]] = field(default_factory=list)
    box_sizes: list[Array] = field(default_factory=list)

    def add_source(self, source: AnnotationSource, is_training: bool) -> None:
        from nntrainer_cli.data.decoders.image import read_geometry

        for index, annotation in enumerate(source.read_annotations()):
            size, orientation = read_geometry(annotation.image, Origin(str(annotation.image)))
            boxes, corners = locate_boxes(annotation, size, orientation, source.report)
            self.classes.add_annotation(annotation)
            self.max_box_count = max(self.max_box_count, len(boxes))
            report_progress(source.origin.name, "files", index + 1, 0)
            if not is_training:
                continue
            corners = corners[np.array([box.flag == OBJECT for box in boxes], bool)]
            self.image_count += 1
            self.object_count += len(corners)
            if len(self.images) < _MAX_SAMPLED_IMAGES:
                self.images.append(annotation.image)
                self.image_sizes.append(size)
            if len(corners) and len(self.box_sizes) < _MAX_SAMPLED_IMAGES:
                self.box_sizes.append(corners[:, 2:] - corners[:, :2])
        self.declared_classes += source.class_names
        source.report.issue_warnings(source.origin)


def _find_sets(root: Path) -> tuple[dict[str, Path], dict[str, str]]:
    """Return the `path` of each data section, and the reason for each split that is left out.

    A split is named by `root` if it has several parts, or if a data.yaml holds its class names.
    """
    splits, sets, left_out = find_splits(root) or {"train": [root]}, {}, {}
    config = root if is_config_file(root) else find_config_file(root)
    for name in filter(splits.__contains__, ("train", "valid", "test")):
        path = splits[name][0] if len(splits[name]) == 1 and not config else root
        if name == "train" or AnnotationSource(path, name).format_name:
            sets[name] = path
        else:
            left_out[str(splits[name][0])] = "which has no annotations"
    return sets, left_out


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    from nntrainer_cli.scaffold.detectors import BoxStatistics, create_detectors

    request.accept("images with boxes", "pretrained", tasks=_TASKS)
    ImageFeature.import_decoder(InputError)
    (sets, left_out), profile = _find_sets(find_root(request.data)), _Profile()
    sources = {name: AnnotationSource(path, name) for name, path in sets.items()}
    for name, source in sources.items():
        profile.add_source(source, name == "train")
    if not profile.object_count:
        raise InputError(f"{sets['train']}: no training image has a usable box, so there is nothing to learn")
    classes = profile.classes.list_classes(profile.declared_classes)
    width, height = map(int, np.median(profile.image_sizes, axis=0))
    channel_count = input_for(profile.images[:: 1 + len(profile.images) // 50]).channel
    statistics = BoxStatistics(
        profile.image_count,
        len(classes),
        profile.max_box_count,
        Dims(channel_count, height, width),
        np.concatenate(profile.box_sizes),
    )
    title = f"Finds the objects in an image like those in {request.data_name}."
    decided = {
        "data": f"{profile.image_count} images with {profile.object_count} boxes ({sources['train'].format_name})",
        "task": f"detect objects of {len(classes)} class(es): {few(classes)}",
    }
    keys = {
        "classes": class_list(classes),
        "flip": Noted(True, "remove it if left and right matter; add 'flip_vertical' if up and down do not"),
        "zoom": Noted(1.33, "the largest factor, either way"),
        "brightness": 0.2,
    }
    prefix = select_shared_prefix([list(map(get_sample_name, profile.images))])

    def create_data_template() -> ModelTemplate:
        template = create_template(request, title, decided, "boxes", sets, **keys)
        template.left_out |= left_out
        for name, topic in (("valid", "validation"), ("test", "test")):
            if name in sources:
                template.decided[topic] = ", ".join(map(str, sources[name].paths))
        add_prefix_split(template, sets, prefix)
        return template

    return create_detectors(request, statistics, create_data_template)
