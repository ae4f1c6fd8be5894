"""Finding the splits of a detection data set, and the source that reads each."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.annotations import yolo
from nntrainer_cli.data.sources.annotations.annotation import Annotation, ProblemReport
from nntrainer_cli.data.sources.annotations.coco import CocoSource, find_coco_files
from nntrainer_cli.data.sources.annotations.files import (
    ANNOTATED_SUFFIXES,
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    find_split_name,
    find_subdirectories,
    has_images,
    list_entries,
    peek_text,
)
from nntrainer_cli.data.sources.annotations.sidecars import SidecarSource
from nntrainer_cli.errors import warn

#: For each split, its directories, list files or COCO files.
type Splits = dict[str, list[Path]]
_LIST_NAME = re.compile(r"(?i)(train|training|trainval|val|valid|validation|test)\.txt")


def _group_by_split(paths: Iterable[Path]) -> Splits:
    """A `trainval` is the training set unless `train` and `val` divide it."""
    splits: Splits = {}
    joined = []
    for path in sorted(paths):
        if "trainval" in path.name.lower():
            joined.append(path)
        elif split_name := find_split_name(path.name):
            splits.setdefault(split_name, []).append(path)
    if joined and not {"train", "valid"} <= splits.keys():
        splits["train"] = joined
        splits.pop("valid", None)
    return splits


def _read_config_splits(path: Path) -> Splits:
    splits, missing = yolo.read_split_paths(path)
    if missing and "train" in splits:
        warn(
            Origin(str(path)).about(
                f"names paths that do not exist, which are left out: {', '.join(missing)}"
            )
        )
    if splits.get("valid") == splits.get("train"):  # Ultralytics requires 'val', so people repeat 'train'.
        splits.pop("valid", None)
    if splits.get("test") in (splits.get("train"), splits.get("valid")):
        splits.pop("test", None)
    return splits


def _find_list_splits(directory: Path) -> Splits:
    """VOC also has a list for each class, such as `cat_train.txt`."""
    paths = (path for path in list_entries(directory) if _LIST_NAME.fullmatch(path.name))
    return _group_by_split(path for path in paths if peek_text(path).strip())


def _list_candidate_splits(root: Path) -> Iterator[Splits]:
    if config := yolo.find_config_file(root):
        yield _read_config_splits(config)
    yield _group_by_split(find_coco_files(root))
    for image_sets in find_subdirectories(root, ("imagesets",)):
        yield from map(_find_list_splits, (*find_subdirectories(image_sets, ("main",)), image_sets))
    lists = _find_list_splits(root)
    if "train" in lists and SidecarSource(lists["train"][0], _get_origin, ProblemReport()).format_name:
        yield lists
    for parent in (root, *find_subdirectories(root, IMAGE_DIRECTORIES)):
        directories = (each for each in list_entries(parent) if find_split_name(each.name))
        yield _group_by_split(filter(has_images, directories))


def _get_origin(path: Path) -> Origin:
    return Origin(str(path))


def find_splits(root: Path) -> Splits:
    """Return the splits of the data set at `root`, or nothing if it is not divided."""
    if root.suffix.lower() in yolo.YAML_SUFFIXES and not os.path.isdir(root):
        splits = _read_config_splits(root)
        if "train" not in splits:
            raise _get_origin(root).error("expected the key 'train', with a path that exists")
        return splits
    return next((splits for splits in _list_candidate_splits(root) if "train" in splits), {})


def find_root(directory: Path) -> Path:
    """Descend through directories that only wrap another one, as `VOCdevkit/VOC2007` does."""
    for _ in range(3):
        entries = list(islice(list_entries(directory), 20))
        children = [each for each in entries if each.is_dir()]
        if len(children) != 1 or len(entries) == 20 or find_splits(directory) or find_coco_files(directory):
            break
        data_suffixes = (".names", *yolo.YAML_SUFFIXES, *ANNOTATED_SUFFIXES)
        has_data = any(each.name.lower().endswith(("classes.txt", *data_suffixes)) for each in entries)
        if has_data or children[0].name.lower() in (*IMAGE_DIRECTORIES, *LABEL_DIRECTORIES):
            break
        directory = children[0]
    return directory


class AnnotationSource:
    """The annotated images of one split."""

    def __init__(
        self, path: Path, split_name: str, get_origin: Callable[[Path], Origin] = _get_origin
    ) -> None:
        """If `path` is a whole data set, `split_name` selects; an empty one means `test`, or else `valid`."""
        self.origin, self.report, self._get_origin = get_origin(path), ProblemReport(), get_origin
        if not os.path.exists(path):
            raise self.origin.error("no such file or directory")
        splits = find_splits(path := find_root(path))
        split_name = split_name or next((name for name in ("test", "valid") if name in splits), "train")
        if splits and split_name not in splits:
            raise self.origin.error(f"has no {split_name} split, only {' and '.join(splits)}")
        config_file = path if path.suffix.lower() in yolo.YAML_SUFFIXES else yolo.find_config_file(path)
        config = yolo.read_config_file(config_file) if config_file else None
        #: The directories or files of the split.
        self.paths = splits.get(split_name, [path])
        self._parts = [self._create_part(each, config) for each in self.paths]

    def _create_part(self, path: Path, config: yolo.YoloConfig | None) -> CocoSource | SidecarSource:
        is_json = path.suffix.lower() == ".json" and not os.path.isdir(path)
        coco_files = [path] if is_json else find_coco_files(path)
        if len(coco_files) > 1:
            names = ", ".join(each.name for each in coco_files[:5])
            raise self._get_origin(path).error(f"has several COCO files ({names}); name one of them")
        if coco_files:
            return CocoSource(coco_files[0], self._get_origin, self.report)
        return SidecarSource(path, self._get_origin, self.report, config)

    @property
    def format_name(self) -> str:
        """Empty if there are no images with annotations."""
        return self._parts[0].format_name

    @property
    def class_names(self) -> list[str]:
        """The classes that the data declares, in its order. They are known once it has been read."""
        return list(dict.fromkeys(name for part in self._parts for name in part.class_names))

    def read_annotations(self) -> Iterator[Annotation]:
        """Warn of the problems in `report` only if none can be read. Otherwise the caller does, after its own."""
        is_empty = True
        for part in self._parts:
            for annotation in part.read_annotations():
                is_empty = False
                yield annotation
        if is_empty:
            self.report.issue_warnings(self.origin)
            raise self.origin.error("has no image with annotations")
