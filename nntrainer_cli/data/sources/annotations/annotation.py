"""The boxes of one image as its annotation file has them, and their positions in the upright image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array

#: The flags of a label's rows. 0 is padding.
OBJECT, CROWD, DIFFICULT = 1, 2, 3
#: Labelling tools disagree on whether pixels count from 0 or from 1, so a box may exceed its image by this much.
_TOLERANCE_PIXELS = 1.01
_MAX_REPORTED_FILES = 10


class Box(NamedTuple):
    class_name: str
    left: float
    top: float
    right: float
    bottom: float
    flag: int = OBJECT


class Annotation(NamedTuple):
    image: Path
    #: Where messages say that the boxes are written.
    location: str
    boxes: Sequence[Box]
    unit: Literal["pixels", "fractions"] = "pixels"
    #: The width and the height that the annotation states, or zeros.
    declared_size: tuple[float, float] = (0, 0)


def get_sample_name(image: Path) -> str:
    """Return the name for `split = prefix`. Roboflow's augmented copies of `a.jpg` are called `a_jpg.rf.HASH.jpg`."""
    original, separator, _ = image.name.partition(".rf.")
    return f"{original}_aug1{image.suffix}" if separator else image.name


@dataclass
class ProblemReport:
    """Counts the defects of annotations by their description, and keeps the first files that have each."""

    counts: dict[str, int] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    #: The images and the annotation files that give no sample.
    skipped_count: int = 0

    def add_problem(self, description: str, file: object, count: int = 1) -> None:
        if count:
            self.counts[description] = self.counts.get(description, 0) + count
            files = self.files.setdefault(description, [])
            if len(files) <= _MAX_REPORTED_FILES and str(file) not in files:
                files.append(str(file))

    def skip_file(self, description: str, file: object) -> None:
        self.skipped_count += 1
        self.add_problem(f"{description}, and are left out", file)

    def issue_warnings(self, origin: Origin) -> None:
        for description, count in self.counts.items():
            files = self.files[description]
            names = ", ".join(name.removeprefix(f"{origin.name}/") for name in files[:_MAX_REPORTED_FILES])
            rest = " and others" if len(files) > _MAX_REPORTED_FILES else ""
            warn(origin.about(f"{count} {description}: {names}{rest}"))


def _rotate_upright(corners: Array, orientation: int) -> Array:
    """Map corners, as fractions of the stored pixels, through an EXIF `orientation` from 5 to 8."""
    corners = corners[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        corners[:, [0, 2]] = 1 - corners[:, [2, 0]]
    if orientation in (7, 8):
        corners[:, [1, 3]] = 1 - corners[:, [3, 1]]
    return corners


def _convert_to_fractions(
    corners: Array, annotation: Annotation, size: tuple[int, int], orientation: int, report: ProblemReport
) -> Array:
    """A declared size that differs from the image's `size` is used only if it explains the boxes."""
    declared, (width, height) = annotation.declared_size, size
    if min(declared) > 0 and declared != size and len(corners):
        fits_declared = (corners <= np.tile(declared, 2) + _TOLERANCE_PIXELS).all()
        if fits_declared and orientation >= 5 and declared == (height, width):
            description = (
                "annotation(s) ignore their image's EXIF rotation, so their boxes are rotated with it"
            )
            report.add_problem(description, annotation.location)
            return _rotate_upright(corners / np.tile(declared, 2), orientation)
        is_similar = abs(declared[0] * height / (declared[1] * width) - 1) < 0.01
        fits_image = (corners <= np.tile(size, 2) + _TOLERANCE_PIXELS).all()
        if fits_declared and (is_similar or not fits_image):
            description = "annotation(s) are for another size of their image, so their boxes are scaled"
            report.add_problem(description, annotation.location)
            return np.asarray(corners / np.tile(declared, 2))
        report.add_problem("annotation(s) state a wrong image size, which is ignored", annotation.location)
    return np.asarray(corners / np.tile(size, 2))


def locate_boxes(
    annotation: Annotation, size: tuple[int, int], orientation: int, report: ProblemReport
) -> tuple[list[Box], Array]:
    """Return the usable boxes, and their corners [n, 4] as fractions of the upright image, clipped to it.

    `size` is the upright width and height, and `orientation` the EXIF value of the image's file.
    """
    corners = np.array([box[1:5] for box in annotation.boxes], np.float64).reshape(-1, 4)
    if annotation.unit == "pixels":
        corners = _convert_to_fractions(corners, annotation, size, orientation, report)
    clipped = corners.clip(0, 1).astype(np.float32)
    has_area, is_visible = ((each[:, 2:] > each[:, :2]).all(axis=1) for each in (corners, clipped))
    is_clipped = (np.abs(corners - clipped) * np.tile(size, 2) > _TOLERANCE_PIXELS).any(axis=1)
    for description, is_affected in (
        ("box(es) have no area, and are left out", ~has_area),
        ("box(es) lie outside their image, and are left out", has_area & ~is_visible),
        ("box(es) lie partly outside their image, and are clipped", is_visible & is_clipped),
    ):
        report.add_problem(description, annotation.location, int(is_affected.sum()))
    return [annotation.boxes[index] for index in np.flatnonzero(is_visible).tolist()], clipped[is_visible]
