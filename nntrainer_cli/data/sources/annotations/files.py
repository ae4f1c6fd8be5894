"""Reading annotation files, and finding the files that they name."""

import codecs
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin, open_regular, size_bytes
from nntrainer_cli.data.limits import MAX_ANNOTATION_BYTES, MAX_ROW_CHARACTERS
from nntrainer_cli.data.sources.directory import DirectoryListing, FileKind
from nntrainer_cli.data.suffixes import IMAGE_SUFFIXES

#: The images that an annotation may belong to.
ANNOTATED_SUFFIXES = (*IMAGE_SUFFIXES, ".avif", ".mpo", ".ppm", ".pgm", ".jp2")
IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img")
LABEL_DIRECTORIES = ("labels", "annotations", "label", "annotation", "annots", "xmls", "xml")
_SPLIT_WORDS = {"train": "train|training", "valid": "val|valid|validation", "test": "test|testing"}
_IMAGE_SUFFIXES = (*ANNOTATED_SUFFIXES, *map(str.upper, ANNOTATED_SUFFIXES))


def find_split_name(name: str) -> str | None:
    """Return the split that a file's or a directory's `name` states, as `instances_val2017.json` does."""
    patterns = ((split, f"(?<![a-z])({words})(?![a-z])") for split, words in _SPLIT_WORDS.items())
    return next((split for split, pattern in patterns if re.search(pattern, name.lower())), None)


def list_entries(directory: Path) -> Iterator[Path]:
    """Yield the visible entries of `directory` in no order, or nothing if it cannot be listed."""
    if os.path.isdir(directory) and os.access(directory, os.R_OK):
        with os.scandir(directory) as entries:
            yield from (Path(entry.path) for entry in entries if not entry.name.startswith((".", "__MACOSX")))


def create_listing(suffixes: tuple[str, ...] = ANNOTATED_SUFFIXES) -> DirectoryListing:
    """Return a listing of the files that have one of `suffixes`, which reports no other file."""
    listing = DirectoryListing(FileKind("file", "", lambda path: path.lower().endswith(suffixes)))
    listing.silent_suffixes = ("",)
    return listing


def has_images(directory: Path) -> bool:
    return os.path.isdir(directory) and any(create_listing().walk(directory))


def find_subdirectories(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the subdirectories that have one of the lower-case `names`, in that order."""
    found = (each for each in list_entries(directory) if each.name.lower() in names and each.is_dir())
    return sorted(found, key=lambda each: names.index(each.name.lower()))


def _mask_words(name: str, words: Sequence[str]) -> str:
    """Return `name` in lower case, with a `/` for any of `words` in it."""
    return re.sub(f"(?<![a-z])({'|'.join(words)})(?![a-z])", "/", name.lower())


def list_partner_directories(directory: Path, own_names: Sequence[str], names: Sequence[str]) -> list[Path]:
    """Return `directory` with the last of `own_names` in it replaced by each of `names`, and then itself.

    So `images/train` gives `labels/train`, and `train_images` gives `train_labels`.
    """
    start, partners = Path(os.path.abspath(directory)), []
    for ancestor in (start, *start.parents[:3]):
        if "/" in (pattern := _mask_words(ancestor.name, own_names)):
            siblings = (
                each for each in list_entries(ancestor.parent) if _mask_words(each.name, names) == pattern
            )
            for sibling in sorted(siblings):
                partners += [sibling / start.relative_to(ancestor), *find_subdirectories(sibling, names)]
    if not directory.is_absolute():
        partners = [Path(os.path.relpath(each)) for each in partners]
    return [*filter(os.path.isdir, dict.fromkeys(partners)), directory]


def resolve_path(name: str, directories: Iterable[Path], is_file: bool = True) -> Path | None:
    """Find `name`, which may come from another machine, by dropping leading components until it is in a directory."""
    name, directories = name.strip().replace("\\", "/"), list(directories)
    parts = [part for part in name.split("/") if part not in ("", ".", "..")][-32:]
    candidates = [each.joinpath(*parts[start:]) for start in range(len(parts)) for each in directories]
    candidates.insert(len(directories), directories[0] / name)
    return next(filter(os.path.isfile if is_file else os.path.exists, candidates), None)


def find_by_stem(
    stem: str, directories: Iterable[Path], suffixes: Sequence[str] = _IMAGE_SUFFIXES
) -> Path | None:
    candidates = (directory / (stem + suffix) for directory in directories for suffix in suffixes)
    return next(filter(os.path.isfile, candidates), None)


def _detect_encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def peek_text(path: Path, byte_count: int = 4096) -> str:
    """Return the start of a file, or nothing if it cannot be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with path.open("rb") as file:
        start = file.read(byte_count)
    return start.decode(_detect_encoding(start), "replace")


def read_content(path: Path, origin: Origin) -> bytes:
    with open_regular(path, origin) as file:
        if size_bytes(file) > MAX_ANNOTATION_BYTES:
            raise origin.error(f"is larger than {MAX_ANNOTATION_BYTES >> 20} MiB, which is the limit")
        return file.read()


def read_lines(path: Path, origin: Origin) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each line that is not blank."""
    with open_regular(path, origin) as file:
        encoding = _detect_encoding(file.read(2))
    max_characters = 8 * MAX_ROW_CHARACTERS
    with path.open(
        encoding=encoding, errors="surrogateescape" if encoding != "utf-16" else "replace"
    ) as text:
        for number, line in enumerate(iter(lambda: text.readline(max_characters + 1), ""), 1):
            if len(line) > max_characters:
                raise origin.error(f"line {number} is past the limit of {max_characters} characters")
            if line := line.strip():
                yield number, line


def parse_coordinate(value: object) -> float:
    """Raise ValueError unless `value` is a finite number, or the text of one with a point or a comma."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not abs(number) < 1e15:
        raise ValueError(f"expected a number, not {value!r:.40}")
    return number
