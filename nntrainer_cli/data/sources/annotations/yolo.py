"""YOLO: a text file for each image. A line has a class index, and a box or a polygon in fractions of the image."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_BOX_CLASSES, MAX_BOXES, MAX_YAML_BYTES
from nntrainer_cli.data.sources.annotations.annotation import Annotation, Box
from nntrainer_cli.data.sources.annotations.files import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    find_split_name,
    find_subdirectories,
    list_entries,
    parse_coordinate,
    peek_text,
    read_content,
    read_lines,
    resolve_path,
)
from nntrainer_cli.system.extras import import_extra

YAML_SUFFIXES = (".yaml", ".yml")
_LABEL_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+\d.,eE]+){4}")
_NAMES_FILE = re.compile(r"(?i)_?classes\.txt|.*\.names|_darknet\.labels")


class YoloConfig(NamedTuple):
    #: Empty if no file names the classes.
    class_names: tuple[str, ...] = ()
    #: Whether the values after a box are keypoints, as opposed to the rest of a polygon.
    has_keypoints: bool = False


def is_label_file(path: Path) -> bool:
    return bool(_LABEL_LINE.match(peek_text(path)))


def is_config_file(path: Path) -> bool:
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    return is_yaml and bool(
        re.search(r"""(^|[\r\n])["']?(names|nc)["']?\s*:""", peek_text(path, MAX_YAML_BYTES))
    )


def find_config_file(directory: Path) -> Path | None:
    """Of several, `data.yaml` has precedence."""
    paths = filter(is_config_file, list_entries(directory))
    return min(paths, key=lambda path: (path.stem != "data", path.name), default=None)


def _load_yaml(path: Path) -> dict[str, Any]:
    """All scalars stay text, so that a class may be called `no` or `1.10`, and no tag constructs an object."""
    origin = Origin(str(path))
    yaml, content = import_extra("yaml", origin.error), read_content(path, origin)
    if len(content) > MAX_YAML_BYTES:
        raise origin.error(f"is larger than {MAX_YAML_BYTES >> 10} KiB, which is the limit")
    try:
        document = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise origin.error(f"is not YAML: {' '.join(str(error).split()):.300}") from None
    if not isinstance(document, dict):
        raise origin.error("expected the keys 'train' and 'names'")
    return document


def read_split_paths(path: Path) -> tuple[dict[str, list[Path]], list[str]]:
    """Return the directories or list files of each split of a data.yaml, and the entries that do not exist."""
    document, directories = _load_yaml(path), [path.parent]
    if isinstance(root := document.get("path"), str) and (found := resolve_path(root, directories, False)):
        directories.append(found)
    splits: dict[str, list[Path]] = {}
    missing = []
    for key, value in document.items():
        if key not in ("train", "val", "valid", "validation", "test") or value in ("", "null", "~", "None"):
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise Origin(str(path)).error(f"'{key}': expected a path or a list of paths")
            if found := resolve_path(entry, directories, False):
                splits.setdefault(str(find_split_name(key)), []).append(found)
            else:
                missing.append(f"{key}: {entry:.200}")
    return splits, missing


def read_config_file(path: Path) -> YoloConfig:
    document = _load_yaml(path)
    names = document.get("names", [])
    if isinstance(names, dict):
        by_index = {int(key): name for key, name in names.items() if re.fullmatch(r"[0-9]{1,4}", key)}
        is_valid = len(by_index) == len(names)
        names = is_valid and [by_index.get(n, str(n)) for n in range(max(by_index, default=-1) + 1)]
    elif isinstance(names, str) and (names_file := resolve_path(names, [path.parent])):
        names = list(_read_names(names_file))
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise Origin(str(path)).error("'names': expected a list of class names, or a name for each index")
    return YoloConfig(tuple(name or str(n) for n, name in enumerate(names)), "kpt_shape" in document)


def _read_names(path: Path) -> tuple[str, ...]:
    return tuple(line for _, line in islice(read_lines(path, Origin(str(path))), MAX_BOX_CLASSES + 1))


def _list_config_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and its ancestors up to the data set's root, which is above any `images` or split."""
    directory = Path(os.path.abspath(directory))
    ancestors = [directory, *directory.parents[:3]]
    names = (each.name.lower() for each in ancestors[:3])
    depths = (n + 1 for n, name in enumerate(names) if name in IMAGE_DIRECTORIES or find_split_name(name))
    for ancestor in ancestors[: max(depths, default=0) + 1]:
        yield ancestor
        for labels in find_subdirectories(ancestor, (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES)):
            yield from (labels, labels / directory.name)


def find_config(directory: Path) -> YoloConfig:
    """Return the class names for the images in `directory`: from the nearest data.yaml, or else list of names."""
    directories = list(_list_config_directories(directory))
    if path := next(filter(None, map(find_config_file, directories)), None):
        return read_config_file(path)
    for each in directories:
        if paths := sorted(path for path in list_entries(each) if _NAMES_FILE.fullmatch(path.name)):
            return YoloConfig(_read_names(paths[0]))
    return YoloConfig()


def _parse_line(line: str, config: YoloConfig) -> Box:
    """A sixth value, a confidence or a track id, is ignored. A polygon gives its bounding box."""
    index, *values = map(parse_coordinate, line.split())
    if len(values) < 4:
        raise ValueError("expected a class index, and the x and y of the centre, the width and the height")
    class_count = len(config.class_names) or MAX_BOX_CLASSES
    if not (index.is_integer() and 0 <= index < class_count):
        raise ValueError(f"the class index is {index:g}; expected a whole number from 0 to {class_count - 1}")
    name = config.class_names[int(index)] if config.class_names else str(int(index))
    if len(values) > 5 and len(values) % 2 == 0 and not config.has_keypoints:
        return Box(name, min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values[:4]
    return Box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def read_label_file(path: Path, origin: Origin, image: Path, config: YoloConfig) -> Annotation:
    boxes = []
    for number, line in read_lines(path, origin):
        if line.startswith("#"):
            continue
        try:
            boxes.append(_parse_line(line, config))
        except ValueError as error:
            raise origin.within(f"line {number}").error(str(error)) from None
        if len(boxes) > MAX_BOXES:
            raise origin.error(f"has more than {MAX_BOXES} boxes, which is the limit")
    return Annotation(image, origin.name, boxes, "fractions")
