"""Images and their masks, paired by name across two directories."""

import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from nntrainer_cli.data.on_disk import sorted_on_disk
from nntrainer_cli.data.sources.directory import DirectoryListing

_IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "pictures", "photos", "jpegimages")
_MASK_DIRECTORIES = ("masks", "mask", "labels", "annotations", "segmentationclass")
#: What a mask's name may have after its image's.
_MASK_SUFFIX = re.compile(r"[-_. ](mask|seg|label|gt)$", re.IGNORECASE)


def find_directory_pair(root: Path) -> tuple[Path, Path] | None:
    """The images and the masks in a directory, if both have one of their conventional names."""
    found = [
        [entry for entry in root.iterdir() if entry.name.lower() in names and entry.is_dir()]
        for names in (_IMAGE_DIRECTORIES, _MASK_DIRECTORIES)
        if os.path.isdir(root) and os.access(root, os.R_OK)
    ]
    return (found[0][0], found[1][0]) if list(map(len, found)) == [1, 1] else None


def list_pairs(listing: DirectoryListing, images: Path, masks: Path) -> Iterator[tuple[Path, Path]]:
    """Each image with the mask of its name. One without a partner is counted as left out."""

    def entries() -> Iterator[tuple[bytes, bytes]]:
        for side, directory in ((b"p", images), (b"m", masks)):
            if not os.path.isdir(directory):
                raise listing.origin(directory).error("expected a directory")
            for found in listing.walk(directory):
                name = unicodedata.normalize("NFC", os.path.splitext(os.path.relpath(found, directory))[0])
                yield os.fsencode(_MASK_SUFFIX.sub("", name)), side + os.fsencode(found)

    has_pairs = False
    for _, group in groupby(sorted_on_disk(entries()), lambda entry: entry[0]):
        named = sorted(os.fsdecode(value) for _, value in islice(group, 3))
        sides = "".join(name[0] for name in named)
        if sides == "mp":
            has_pairs = True
            yield Path(named[1][1:]), Path(named[0][1:])
        elif sides == "p":
            listing.leave_out(named[0][1:], "image(s) without a mask of their name, such as {}; add one")
        elif sides == "m":
            listing.leave_out(named[0][1:], "mask(s) without an image of their name, such as {}; add one")
        else:
            first, second = [name[1:] for name in named if sides.count(name[0]) > 1][:2]
            raise listing.origin(Path(first)).error(
                f"goes by the same name as {second}; rename or remove one"
            )
    if not has_pairs:
        raise listing.origin(masks).error(f"no mask here has the name of an image in {images}")
