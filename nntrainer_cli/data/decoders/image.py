"""Decoding one image to a given size, within a stated amount of memory."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.decoders.pixels import has_low_bytes, is_deep, low_bytes, planes
from nntrainer_cli.data.disk_arrays import Origin, open_regular, size_bytes
from nntrainer_cli.data.limits import MAX_PIXELS
from nntrainer_cli.data.suffixes import IMAGE_SUFFIXES
from nntrainer_cli.errors import quietly
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory

#: The decoders of all other formats are imported when the first such file comes up.
_USUAL_FORMATS = [
    str(decoder.format)
    for decoder in (JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile, BmpImagePlugin.BmpImageFile)
]
#: Pillow knows these, but runs another program on them or cannot decode them.
_EXTERNAL_FORMATS = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
#: What a decoder holds for each pixel beside the image itself, if that is not the 16 bytes allowed for any other.
_WORKING_BYTES = {"JPEG": 0, "MPO": 0, "PNG": 0, "BMP": 0, "GIF": 4, "TIFF": 8, "JPEG2000": 32}
DECODER_ERRORS = (
    RuntimeError,
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    OverflowError,
    struct.error,
)
_START_OF_SCAN = 0xFFDA
#: Pixels that are converted at once, so that a large image is never copied whole.
_STRIP_PIXELS = 1 << 16
#: An image is resized whole, and then cut, if it is at most so many times the result.
_MAX_UNCUT = 3
Box = tuple[float, float, float, float]
#: By EXIF orientation: what turns the image upright, and whether its top then comes from the far end.
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False),
    3: (Image.Transpose.ROTATE_180, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, True),
    5: (Image.Transpose.TRANSPOSE, False),
    6: (Image.Transpose.ROTATE_270, False),
    7: (Image.Transpose.TRANSVERSE, True),
    8: (Image.Transpose.ROTATE_90, True),
}


#: The orientations in which the upright image's left comes from the far end.
_MIRRORED = (2, 3, 6, 7)


@cache
def load_all_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _EXTERNAL_FORMATS]


def _has_all_formats() -> bool:
    return bool(load_all_formats.cache_info().currsize)


def open_image(file: IO[bytes], may_import: bool = True) -> Image.Image:
    """Without `may_import`, a file is unidentified if its decoder is not loaded yet."""
    try:
        return Image.open(file, formats=_USUAL_FORMATS)
    except UnidentifiedImageError:
        if not (may_import or _has_all_formats()):
            raise
        return Image.open(file, formats=load_all_formats())


@contextmanager
def open_image_file(path: Path, origin: Origin, may_import: bool = True) -> Iterator[Image.Image]:
    with open_regular(path, origin) as file, quietly():
        try:
            yield open_image(file, may_import)
        except (*DECODER_ERRORS, Image.DecompressionBombError) as error:
            raise origin.error(f"cannot read it as an image: {error!s:.200}") from None


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is left to apply. Pillow applies a TIFF's, to `size` even before loading."""
    orientation = None if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _ORIENTATIONS else 1


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and the height as the image is displayed."""
    return image.size[::-1] if get_orientation(image) >= 5 else image.size


def read_geometry(path: Path, origin: Origin) -> tuple[tuple[int, int], int]:
    """Return the upright width and height, and the orientation. Pillow may decode a PNG to find that."""
    with open_image_file(path, origin) as image:
        return get_upright_size(image), get_orientation(image)


def transpose_upright(image: Image.Image) -> Image.Image:
    orientation = get_orientation(image)
    return image if orientation == 1 else image.transpose(_ORIENTATIONS[orientation][0])


def is_image(path: str) -> bool:
    """By its name or, if that says nothing, by its first bytes."""
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    formats = load_all_formats()
    if Image.EXTENSION.get(os.path.splitext(path)[1].lower()) in formats:
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = file.read(16)
    # The signatures of the rarer formats are so short that other files have them by chance.
    checks = (Image.OPEN[name][1] for name in ("JPEG", "PNG", "GIF", "TIFF", "WEBP") if name in formats)
    return any(accepts and accepts(start) is True for accepts in checks)


def _coefficient_bytes(image: Image.Image, file: IO[bytes]) -> int:
    """A JPEG of several scans is held at full size, two bytes a sample, however small the result.

    That is a progressive one, or one whose first scan lacks a colour. Pillow has just read that scan's header.
    """
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return 0
    length = 6 + 2 * len(image.layer)
    header = os.pread(file.fileno(), 5, max(file.tell() - length - 2, 0))
    if header == struct.pack(">HHB", _START_OF_SCAN, length, len(image.layer)) and not image.info.get(
        "progressive"
    ):
        return 0
    densities = [across * down for _, across, down, _ in image.layer]
    return 2 * (image.width + 32) * (image.height + 32) * sum(densities) // max(1, *densities)


def _whole_pixels(side: float, factor: float, expected: int, rounds: bool) -> tuple[float, float]:
    """The start and the length of the part of a side that gives the middle pixels, once it is shrunk by `factor`."""
    resized = max(expected, int(side / factor + 1e-9))
    start = round((resized - expected) / 2) if rounds else (resized - expected) // 2
    return start * side / resized, expected * side / resized


@dataclass(frozen=True)
class Decoder:
    channels: int
    height: int
    width: int
    #: Keep the proportions and cut off the sides, as opposed to stretching.
    cover: bool
    memory_bytes: int
    budgeted: bool
    bicubic: bool = False
    #: With `cover`: as if the whole image were resized to cover this height and width, and the result cut from it.
    uncut: tuple[int, int] | None = None
    #: Whether that cut starts at the even pixel, and not the earlier one, if the middle lies between two.
    rounds: bool = False
    #: A worker thread imports no decoder, so `memory_bytes` need not hold one.
    is_worker: bool = False

    def decode(self, path: Path, origin: Origin) -> tuple[Array, bool]:
        """[height, width, channels] from 0 to 255, and whether the file has further pages or frames.

        The type is uint8, or float32 for an image of more than 8 bits.
        """
        too_large = f"has more than {MAX_PIXELS} pixels, which is the limit; scale it down"
        with open_regular(path, origin) as file, quietly():
            try:
                image = open_image(file, not self.is_worker)
                if image.width * image.height > MAX_PIXELS:
                    raise origin.error(too_large)
                if image.format == "AVIF" and self.budgeted:
                    raise origin.error(
                        "a memory budget has no room for the AVIF decoder; convert it to JPEG or PNG"
                    )
                full_size, needed_bytes = image.size, file.tell() + _coefficient_bytes(image, file)
                side = 2 * max(self.height, self.width)
                draft = image.draft(None, (side, side))  # A large JPEG is decoded at down to an eighth.
                needed_bytes += self._decoding_bytes(image, full_size[0], size_bytes(file))
                if needed_bytes > self.memory_bytes:
                    raise origin.error(
                        f"decoding it takes more than the {format_size(self.memory_bytes)} set aside for that; "
                        f"scale it down, or set 'decode_memory = {math.ceil(needed_bytes / 2**20)}MiB'"
                    )
                low = low_bytes(file, str(image.format)) if has_low_bytes(image) else None
                # Its last column and row may then stand for less than the others.
                spare = (image.width - draft[1][2], image.height - draft[1][3]) if draft else (0, 0)
                pixels = self._resize(image, low, spare)
                has_more = image.format != "MPO" and bool(getattr(image, "is_animated", False))
                del image, low
            except Image.DecompressionBombError:
                raise origin.error(too_large) from None
            except UnidentifiedImageError:
                raise origin.error("is empty, or not an image that Pillow reads") from None
            except DECODER_ERRORS as error:
                raise origin.error(f"the image is corrupt: {error!s:.200}") from None
        if needed_bytes > 4 << 20:
            release_freed_memory()  # or the image's pages would stay resident beside the arena
        if pixels.dtype != np.uint8 and not np.isfinite(pixels).all():
            raise origin.error("holds a NaN or an infinity")
        return pixels, has_more

    def _decoding_bytes(self, image: Image.Image, full_width: int, file_bytes: int) -> int:
        pixel_bytes = 1 if image.mode in ("1", "L", "P") and image.format != "BMP" else 4
        working_bytes = _WORKING_BYTES.get(str(image.format), 16)
        twice = has_low_bytes(image)
        deep, longest = twice or is_deep(image), max(image.size)
        return (
            image.width * image.height * (pixel_bytes * (3 if twice else 1) + working_bytes)
            + (2 * file_bytes if working_bytes else 0)
            + overheads.OTHER_DECODERS_BYTES * (self.budgeted and not self.is_worker and _has_all_formats())
            + 12 * self.channels * self.height * self.width * deep  # the result as planes, and joined
            + 4 * _MAX_UNCUT * max(self.height * self.width, _STRIP_PIXELS) * bool(self.uncut)
            + longest * self.width * 4 * (self.channels if deep else 1)  # resized across, but not yet down
            + max(_STRIP_PIXELS, longest) * (96 if deep else 24)  # a strip and its converted copies
            + (full_width + longest) * 64 * (1 + self.bicubic)  # the decoder's rows and the filter's weights
        )

    def _resized(self, image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
        """Pillow rounds a box to float32, which can change a pixel by one level. Cutting afterwards does not."""
        resample = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
        across, down = size[0] / (box[2] - box[0]), size[1] / (box[3] - box[1])
        whole, left, top = (
            (round(image.width * across), round(image.height * down)),
            round(box[0] * across),
            round(box[1] * down),
        )
        if self.uncut and math.prod(whole) <= _MAX_UNCUT * math.prod(size):
            return image.resize(whole, resample).crop((left, top, left + size[0], top + size[1]))
        return image.resize(size, resample, box)

    def _resize(self, image: Image.Image, low: Image.Image | None, spare: tuple[float, float]) -> Array:
        """Turn upright and resize: across, and then down.

        `spare` is the part of the last column and row that lies beyond the image.
        """
        image.load()
        # Reading the orientation takes as long as decoding an icon, and an image without metadata has none.
        orientation = get_orientation(image) if image.info or image.format != "PNG" else 1
        is_plain = (
            orientation == 1
            and image.mode == ("L" if self.channels == 1 else "RGB")
            and not (low or image.has_transparency_data)
        )
        if is_plain and image.size == (self.width, self.height) and spare == (0, 0) and not self.uncut:
            return np.frombuffer(image.tobytes(), np.uint8).reshape(self.height, self.width, self.channels)
        _, from_end = _ORIENTATIONS.get(orientation, (None, False))
        sideways = orientation >= 5
        columns, rows = image.size[::-1] if sideways else image.size
        spare_across, spare_down = spare[::-1] if sideways else spare
        width, height = columns - spare_across, rows - spare_down
        factor = min(width / self.width, height / self.height)
        kept_width, kept_height = (
            (factor * self.width, factor * self.height) if self.cover else (width, height)
        )
        left, top = max(0.0, (width - kept_width) / 2), max(0.0, (height - kept_height) / 2)
        if self.uncut:
            factor = min(width / self.uncut[1], height / self.uncut[0])
            left, kept_width = _whole_pixels(width, factor, self.width, self.rounds)
            top, kept_height = _whole_pixels(height, factor, self.height, self.rounds)
        left, top = left + spare_across * (orientation in _MIRRORED), top + spare_down * from_end

        right = min(columns, left + kept_width)
        if is_plain and not self.uncut:  # Nothing is converted or enlarged, so it needs no strips.
            narrow = [self._resized(image, (self.width, rows), (left, 0, right, rows))]
        else:
            narrow = self._resize_across(image, low, orientation, left, right)
        kept = (0, top, self.width, min(rows, top + kept_height))
        size = self.width, self.height
        return np.dstack([np.asarray(self._resized(plane, size, kept)) for plane in narrow])

    def _resize_across(
        self, image: Image.Image, low: Image.Image | None, orientation: int, left: float, right: float
    ) -> list[Image.Image]:
        """Return the upright `planes` between `left` and `right` at the result's width, converted strip by strip."""
        turn, from_end = _ORIENTATIONS.get(orientation, (None, False))
        sideways = orientation >= 5
        columns, rows = image.size[::-1] if sideways else image.size

        def upright(image: Image.Image, first: int, count: int) -> Image.Image:
            strip = image.crop(
                (first, 0, first + count, columns) if sideways else (0, first, columns, first + count)
            )
            return strip if turn is None else strip.transpose(turn)

        narrow: list[Image.Image] = []
        step = max(1, _STRIP_PIXELS // max(columns, self.width))
        for row in range(0, rows, step):
            count = min(step, rows - row)
            first = rows - row - count if from_end else row
            strips = planes(upright(image, first, count), low and upright(low, first, count), self.channels)
            narrow = narrow or [Image.new(strip.mode, (self.width, rows)) for strip in strips]
            for plane, strip in zip(narrow, strips, strict=True):
                plane.paste(self._resized(strip, (self.width, count), (left, 0, right, count)), (0, row))
        return narrow
