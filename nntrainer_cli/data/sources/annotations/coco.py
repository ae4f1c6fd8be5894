"""COCO: one JSON file with the arrays `images`, `annotations` and `categories`. They are joined on disk."""

import json
import os
import re
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.limits import MAX_BOX_CLASSES, MAX_BOXES, MAX_COCO_ELEMENT_CHARACTERS
from nntrainer_cli.data.on_disk import sorted_on_disk
from nntrainer_cli.data.sources.annotations.annotation import CROWD, OBJECT, Annotation, Box, ProblemReport
from nntrainer_cli.data.sources.annotations.files import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    find_split_name,
    find_subdirectories,
    list_entries,
    parse_coordinate,
    peek_text,
    resolve_path,
)
from nntrainer_cli.data.sources.json_elements import read_member_elements
from nntrainer_cli.data.sources.text_reader import TextReader

#: The other annotation files of the COCO data set, which have no boxes of objects.
_OTHER_FILES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_IMAGE, _BOX = b"\0", b"\1"


def is_coco_file(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    text = peek_text(path, 1 << 20)
    patterns = r'"(images|annotations)"\s*:\s*\[\s*\{', '"(file_name|image_id)"'
    return not text.lstrip().startswith("[") and all(re.search(pattern, text) for pattern in patterns)


def find_coco_files(directory: Path) -> list[Path]:
    """Return the annotation files in `directory` and in its `annotations`."""
    directories = (directory, *find_subdirectories(directory, LABEL_DIRECTORIES))
    candidates = (
        path for each in directories for path in list_entries(each) if path.suffix.lower() == ".json"
    )
    paths = sorted(filter(is_coco_file, islice(candidates, 100)))
    return [path for path in paths if not path.name.startswith(_OTHER_FILES)] or paths


def _list_image_directories(path: Path) -> list[Path]:
    """The directories of the file's own split come first, since splits may use the same file names."""
    root = path.parent
    if Path(os.path.abspath(root)).name.lower() in LABEL_DIRECTORIES:
        root = Path(os.path.normpath(root / ".."))
    parents, split_name = [root, *find_subdirectories(root, IMAGE_DIRECTORIES)], find_split_name(path.stem)
    children = sorted(each for parent in parents for each in list_entries(parent) if each.is_dir())
    named = [each for each in children if path.stem.lower().endswith(each.name.lower())]
    named += [each for each in children if split_name and find_split_name(each.name) == split_name]
    nested = [each for parent in named for each in find_subdirectories(parent, IMAGE_DIRECTORIES)]
    others = [each for each in children[:100] if not (split_name and find_split_name(each.name))]
    return list(dict.fromkeys([*named, *nested, *parents, path.parent, *others]))


def _get_id(element: dict[str, Any], key: str) -> str:
    """Return an id as text in which numbers sort by value, as pycocotools orders images."""
    value = element[key]
    return f"{int(value) if isinstance(value, float) and value.is_integer() else value!s:0>20.200}"


def _parse_box(element: dict[str, Any]) -> list[Any]:
    """Return the fields of a `Box`, with the category's id as its name. Without a `bbox`, polygons give it."""
    polygons = element.get("segmentation")
    if not element.get("bbox") and polygons and isinstance(polygons, list):
        values = [parse_coordinate(value) for polygon in polygons for value in polygon]
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        values = list(map(parse_coordinate, element["bbox"] or [0] * 4))
        if len(values) != 4:
            raise ValueError(f"'bbox' has {len(values)} numbers; expected left, top, width and height")
        corners = [*values[:2], values[0] + values[2], values[1] + values[3]]
    flag = CROWD if element.get("iscrowd") in (1, "1") else OBJECT
    return [_get_id(element, "category_id"), *corners, flag]


class CocoSource:
    """`class_names` is complete once an annotation has been read."""

    format_name = "COCO"

    def __init__(self, path: Path, get_origin: Callable[[Path], Origin], report: ProblemReport) -> None:
        self._path, self._origin, self._report = path, get_origin(path), report
        #: By id: the name and the supercategory.
        self._categories: dict[str, tuple[str, str]] = {}
        self._used_ids: set[str] = set()

    @property
    def class_names(self) -> tuple[str, ...]:
        """In the order of the ids, without a category that only heads others, as Roboflow's first does."""
        parents = {parent for name, parent in self._categories.values() if parent != name}
        return tuple(
            name
            for key, (name, parent) in sorted(self._categories.items())
            if key in self._used_ids or not (name in parents and parent in ("none", ""))
        )

    def _parse_element(self, member: str, element: Any) -> tuple[bytes, list[Any]] | None:
        """Return the sort key and the fields of an image or a box."""
        if member == "images":
            size = [parse_coordinate(element.get(key) or 0) for key in ("width", "height")]
            return _get_id(element, "id").encode() + _IMAGE, [str(element["file_name"]), *size]
        if member == "annotations":
            box = _parse_box(element)
            self._used_ids.add(box[0])
            return _get_id(element, "image_id").encode() + _BOX, box
        if member == "categories":
            if element["name"] is None or not str(element["name"]).strip():
                raise ValueError("'name' is empty")
            names = str(element["name"]), str(element.get("supercategory") or "")
            self._categories[_get_id(element, "id")] = names
        return None

    def _read_records(self) -> Iterator[tuple[bytes, bytes]]:
        with open_regular(self._path, self._origin) as file:
            text = TextReader(file, "utf-8", self._origin)
            for member, index, element in read_member_elements(
                text, MAX_COCO_ELEMENT_CHARACTERS, self._origin
            ):
                try:
                    record = self._parse_element(member, element)
                except (KeyError, ValueError, TypeError, AttributeError) as error:
                    cause = str(error) if isinstance(error, ValueError) else "is not in COCO's format"
                    cause = f"has no {error}" if isinstance(error, KeyError) else cause
                    raise self._origin.within(f"{member}[{index}]").error(cause) from None
                if max(len(self._categories), len(self._used_ids)) > MAX_BOX_CLASSES:
                    raise self._origin.error(
                        f"has more than {MAX_BOX_CLASSES} categories, which is the limit"
                    )
                if record:
                    yield record[0], json.dumps(record[1]).encode()

    def _create_box(self, fields: list[Any], location: str) -> Box:
        if fields[0] not in self._categories:
            category_id = fields[0].lstrip("0") or 0
            raise Origin(location, self._origin.lead).error(
                f"the category_id {category_id} is not in 'categories'"
            )
        return Box(self._categories[fields[0]][0], *fields[1:])

    def read_annotations(self) -> Iterator[Annotation]:
        directories = _list_image_directories(self._path)
        for image_id, group in groupby(sorted_on_disk(self._read_records()), lambda record: record[0][:-1]):
            records = [(key[-1:], json.loads(value)) for key, value in islice(group, MAX_BOXES + 2)]
            origin = self._origin.within(f"image_id {image_id.decode().lstrip('0') or 0}")
            if len(records) > MAX_BOXES + 1:
                raise origin.error(f"has more than {MAX_BOXES} boxes, which is the limit")
            if records[0][0] == _BOX:
                description = "box(es) have an image_id that is not in 'images', and are left out"
                self._report.add_problem(description, origin.name, len(records))
                continue
            if records[1:] and records[1][0] == _IMAGE:
                raise origin.error("two images have this id")
            name, width, height = records[0][1]
            location = f"{self._origin.name} ({name:.200})"
            boxes = [self._create_box(fields, location) for _, fields in records[1:]]
            if image := resolve_path(name, directories):
                yield Annotation(image, location, boxes, declared_size=(width, height))
            else:
                self._report.skip_file("annotated image(s) do not exist", name[:200])
