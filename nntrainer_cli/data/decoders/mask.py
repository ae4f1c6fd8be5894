"""Reading and writing a mask: an image whose colours stand for classes.

A colour is a code here: a grey level is itself, any other colour is `_COLOURED` plus its 24 bits.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.decoders.image import (
    get_orientation,
    get_upright_size,
    open_image_file,
    transpose_upright,
)
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.ops.tensor import Array

Size = tuple[int, int]
_COLOURED, TRANSPARENT = 1 << 24, -1


class Mask(NamedTuple):
    #: [height, width], of the nearest pixels at the requested size.
    codes: Array
    #: The width and the height that the file has.
    size: Size
    is_jpeg: bool
    #: In a file with a palette: the index of each pixel.
    indices: Array | None = None


def colour_code(text: str) -> int:
    """From how `mask_colours` spells it."""
    if text == "transparent":
        return TRANSPARENT
    if not (match := re.fullmatch(r"(\d{1,3})/(\d{1,3})/(\d{1,3})", text)):
        return int(text)
    red, green, blue = map(int, match.groups())
    return red if red == green == blue else _COLOURED | red << 16 | green << 8 | blue


def colour_text(code: int) -> str:
    if code == TRANSPARENT:
        return "transparent"
    return "/".join(map(str, (code - _COLOURED).to_bytes(3))) if code >= _COLOURED else str(code)


def to_rgba(codes: Array) -> Array:
    """Return int32 [..., 4]. A grey level of 16 bits keeps its range."""
    channels = np.where(codes[..., None] >= _COLOURED, codes[..., None] >> [16, 8, 0] & 255, codes[..., None])
    rgba: Array = np.concatenate([channels, np.full_like(channels[..., :1], 255)], axis=-1, dtype=np.int32)
    rgba[codes == TRANSPARENT] = 0
    return rgba


def is_grey(code: int) -> bool:
    return 0 <= code < _COLOURED


def _require_capacity(needed_bytes: int, capacity_bytes: int, origin: Origin) -> None:
    if needed_bytes > capacity_bytes:
        raise origin.error(
            f"a mask of its size takes more than the {format_size(capacity_bytes)} set aside for that; "
            f"scale it down, or set 'decode_memory = {math.ceil(needed_bytes / 2**20)}MiB'"
        )


def upright_size(path: Path, origin: Origin, may_import: bool = True) -> Size:
    """Width and height, as the image is shown."""
    with open_image_file(path, origin, may_import) as image:
        return get_upright_size(image)


def read_mask(path: Path, origin: Origin, size: Size, capacity_bytes: int, may_import: bool = True) -> Mask:
    """A palette's colours give the codes, not its indices, which a program that packs each file may change."""
    with open_image_file(path, origin, may_import) as image:
        pixel_bytes = (1 if image.mode in ("1", "L", "P") else 4) + 16 * (image.format not in ("PNG", "BMP"))
        needed_bytes = image.width * image.height * pixel_bytes + 64 * max(image.size)
        _require_capacity(
            needed_bytes, capacity_bytes, origin
        )  # first, as a PNG is decoded to find its orientation
        if get_orientation(image) != 1:
            _require_capacity(2 * needed_bytes, capacity_bytes, origin)
        own_size, is_jpeg = get_upright_size(image), image.format in ("JPEG", "MPO")
        small = transpose_upright(image).resize(size, Image.Resampling.NEAREST)
        if small.mode.startswith(("I", "F")):
            codes = np.asarray(small)
            if not ((codes >= 0) & (codes <= 65535) & (codes == np.floor(codes))).all():
                raise origin.error("expected a mask of whole numbers from 0 to 65535")
            return Mask(codes.astype(np.int32), own_size, is_jpeg)
        if small.mode == "L" and not small.has_transparency_data:
            return Mask(np.asarray(small).astype(np.int32), own_size, is_jpeg)
        red, green, blue, alpha = np.asarray(small.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    codes = np.where((red == green) & (green == blue), red, _COLOURED | red << 16 | green << 8 | blue)
    codes = np.where(alpha == 0, TRANSPARENT, codes).astype(np.int32)
    return Mask(codes, own_size, is_jpeg, np.asarray(small) if small.mode == "P" else None)


def write_mask(
    file: IO[bytes], classes: Array, colours: Sequence[str], size: Size, capacity_bytes: int, origin: Origin
) -> None:
    """A PNG of this size from class ids [height, width]. `origin` is the image that it belongs to."""
    codes = list(map(colour_code, colours))
    grey = all(map(is_grey, codes))
    if grey:
        image = Image.fromarray(np.array(codes, np.uint8 if max(codes) < 256 else np.uint16)[classes])
    else:
        image = Image.fromarray(classes.astype(np.uint8))
        image.putpalette(to_rgba(np.array(codes))[:, :3].astype(np.uint8).tobytes())
    _require_capacity(size[0] * size[1] * (1 + (image.mode == "I;16")) + (1 << 19), capacity_bytes, origin)
    options = {"transparency": codes.index(TRANSPARENT)} if TRANSPARENT in codes else {}
    image.resize(size, Image.Resampling.NEAREST).save(file, "PNG", **options)
