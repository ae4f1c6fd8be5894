"""Images that have an annotation file each, as in YOLO and Pascal VOC: in a directory, or named by a list file."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.on_disk import Shelf, shelf_on_disk, sorted_on_disk
from nntrainer_cli.data.sources.annotations import voc, yolo
from nntrainer_cli.data.sources.annotations.annotation import Annotation, ProblemReport
from nntrainer_cli.data.sources.annotations.files import (
    ANNOTATED_SUFFIXES,
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    create_listing,
    find_by_stem,
    find_subdirectories,
    has_images,
    list_partner_directories,
    read_lines,
    resolve_path,
)

#: The files that are examined to tell the format.
_MAX_PROBED_FILES = 1000
_FORMAT_NAMES = {".xml": "Pascal VOC", ".txt": "YOLO"}


def _sort_paths(paths: Iterator[str]) -> Iterator[Path]:
    return (Path(os.fsdecode(key)) for key, _ in sorted_on_disk((os.fsencode(path), b"") for path in paths))


def _is_sidecar(path: Path) -> bool:
    return voc.is_annotation_file(path) if path.suffix.lower() == ".xml" else yolo.is_label_file(path)


def _get_key(path: Path) -> bytes:
    return os.fsencode(os.path.abspath(path))


class SidecarSource:
    """`path` is a directory, a list of image files, or a list of names in VOC's `ImageSets`."""

    def __init__(
        self,
        path: Path,
        get_origin: Callable[[Path], Origin],
        report: ProblemReport,
        config: yolo.YoloConfig | None = None,
    ) -> None:
        """Without `config`, YOLO's class names are looked for around `path`."""
        self._path, self._get_origin, self._report, self._given_config = path, get_origin, report, config
        self._is_list = not os.path.isdir(path)
        self._root = path.parent if self._is_list else path
        for depth, ancestor in enumerate(Path(os.path.abspath(path)).parents[:2] if self._is_list else ()):
            if ancestor.name.lower() == "imagesets":
                self._root = Path(os.path.normpath(path.parent.joinpath(*[".."] * (depth + 1))))
        self._image_directory = next(iter(find_subdirectories(self._root, IMAGE_DIRECTORIES)), self._root)
        self._list_label_directories = lru_cache(64)(
            partial(list_partner_directories, own_names=IMAGE_DIRECTORIES, names=LABEL_DIRECTORIES)
        )

    @cached_property
    def _label_directories(self) -> list[Path]:
        return self._list_label_directories(self._image_directory)

    def _list_sidecars(self, directory: Path) -> list[Path]:
        return list(
            map(Path, islice(create_listing(tuple(_FORMAT_NAMES)).walk(directory), _MAX_PROBED_FILES))
        )

    @cached_property
    def _suffix(self) -> str:
        """That of the annotation files, or empty if there is none. XML comes first, since it names its classes."""
        if self._is_list:
            images = filter(None, (image for _, image in islice(self._resolve_list(), _MAX_PROBED_FILES)))
            paths = [
                path
                for image in images
                for each in _FORMAT_NAMES
                if (path := self._find_sidecar(image, each))
            ]
        else:
            paths = [path for each in self._label_directories for path in self._list_sidecars(each)]
        paths.sort(key=lambda path: path.suffix.lower() != ".xml")
        return next((path.suffix.lower() for path in filter(_is_sidecar, paths) if self._has_image(path)), "")

    def _has_image(self, sidecar: Path) -> bool:
        """Any text file may hold five numbers, so it counts only beside an image. An XML file is unmistakable."""
        if sidecar.suffix.lower() == ".xml":
            return self._is_list or has_images(self._image_directory)
        directories = list_partner_directories(sidecar.parent, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
        return bool(find_by_stem(sidecar.stem, directories))

    @property
    def format_name(self) -> str:
        """Empty if no annotation file was found."""
        return _FORMAT_NAMES.get(self._suffix, "")

    @cached_property
    def _config(self) -> yolo.YoloConfig:
        return self._given_config or yolo.find_config(self._root)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._config.class_names if self._suffix == ".txt" else ()

    def _find_sidecar(self, image: Path, suffix: str) -> Path | None:
        return find_by_stem(image.stem, self._list_label_directories(image.parent), (suffix, suffix.upper()))

    def _read_sidecar(self, path: Path, image: Path) -> Annotation:
        if self._suffix == ".xml":
            return voc.read_annotation_file(path, self._get_origin(path))._replace(image=image)
        return yolo.read_label_file(path, self._get_origin(path), image, self._config)

    def _resolve_list(self) -> Iterator[tuple[str, Path | None]]:
        """Yield each entry with its image. A line of VOC may end in a flag, as in `000012 -1`."""
        directories = list(dict.fromkeys([self._root, self._image_directory]))
        for _, line in read_lines(self._path, self._get_origin(self._path)):
            if line.lower().endswith(ANNOTATED_SUFFIXES):
                yield line, resolve_path(line, directories)
            else:
                images = (find_by_stem(stem, directories[::-1]) for stem in (line, line.split()[0]))
                yield line, next(filter(None, images), None)

    def _find_named_image(self, sidecar: Path) -> Path | None:
        """Return the image that the <filename> of an XML file names, unless that has an annotation of its own."""
        if self._suffix != ".xml":
            return None
        name = str(voc.read_annotation_file(sidecar, self._get_origin(sidecar)).image)
        image = resolve_path(
            name, list_partner_directories(sidecar.parent, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
        )
        return image if image and not self._find_sidecar(image, self._suffix) else None

    def _read_unlabelled(self, image: Path) -> Iterator[Annotation]:
        """YOLO defines an image without a label file as background. In VOC it has not been annotated yet."""
        if self._suffix == ".xml":
            self._report.skip_file("image(s) have no XML file", image)
        else:
            self._report.add_problem("image(s) have no label file, and count as having no objects", image)
            yield Annotation(image, str(image), ())

    def _read_list(self) -> Iterator[Annotation]:
        for line, image in self._resolve_list():
            if image:
                sidecar = self._find_sidecar(image, self._suffix)
            elif sidecar := find_by_stem(line, self._label_directories, (self._suffix,)):
                image = self._find_named_image(sidecar)
            if not image:
                self._report.skip_file("listed image(s) do not exist", line[:200])
            elif sidecar:
                yield self._read_sidecar(sidecar, image)
            else:
                yield from self._read_unlabelled(image)

    def _read_directory(self, partners: Shelf) -> Iterator[Annotation]:
        """`partners` gets the image of each annotation file that is used, and the reverse."""

        def pair_files(sidecar: Path, image: Path) -> Annotation:
            if other := partners.get(_get_key(sidecar)) or partners.get(_get_key(image)):
                cause = f"is paired with {image} and also with {os.fsdecode(other)}; rename or remove one"
                raise self._get_origin(sidecar).error(cause)
            partners.put(_get_key(sidecar), os.fsencode(image))
            partners.put(_get_key(image), os.fsencode(sidecar))
            return self._read_sidecar(sidecar, image)

        def list_unpaired(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
            paths = create_listing(suffixes).walk(directory)
            return _sort_paths(path for path in paths if not partners.get(_get_key(Path(path))))

        listing = create_listing()
        for image in _sort_paths(listing.walk(self._image_directory)):
            if sidecar := self._find_sidecar(image, self._suffix):
                yield pair_files(sidecar, image)
        listing.report(self._image_directory)
        for directory in self._label_directories:
            for sidecar in filter(_is_sidecar, list_unpaired(directory, (self._suffix,))):
                if named_image := self._find_named_image(sidecar):
                    yield pair_files(sidecar, named_image)
                else:
                    partners.put(_get_key(sidecar), b"-")
                    self._report.skip_file("annotation file(s) have no image", sidecar)
        for image in list_unpaired(self._image_directory, ANNOTATED_SUFFIXES):
            yield from self._read_unlabelled(image)

    def read_annotations(self) -> Iterator[Annotation]:
        if not self._suffix:
            raise self._get_origin(self._path).error(
                "found no images with annotations in the format of YOLO, COCO or Pascal VOC"
            )
        if self._is_list:
            yield from self._read_list()
        else:
            with shelf_on_disk() as partners:
                yield from self._read_directory(partners)
