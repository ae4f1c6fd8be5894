"""Pixels of any depth as planes that Pillow can resize, on a scale of 0 to 255, laid on white."""

from typing import IO, Any

import numpy as np
from PIL import Image

from nntrainer_cli.ops.tensor import Array

#: Pillow keeps only the high bytes of 16-bit colour. Read as the other byte order, a file gives the low ones.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
_GREY_SHARES = np.array([0.299, 0.587, 0.114], np.float32)


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def has_low_bytes(image: Any) -> bool:
    """Whether an image that is not loaded yet has more bits than its mode holds."""
    raw_mode = _raw_mode(image.tile[0]) if image.tile else ""
    return image.mode in ("RGB", "RGBA") and str(raw_mode)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16", "LA;16")


def low_bytes(file: IO[bytes], image_format: str) -> Image.Image:
    """The image again, with the low byte of each value."""
    image: Any = Image.open(file, formats=[image_format])
    raw_mode = _raw_mode(image.tile[0])
    other = "RGBA" if raw_mode == "LA;16B" else raw_mode[:-1] + _OTHER_ORDER[raw_mode[-1]]
    image.tile = [
        tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        for tile in image.tile
    ]
    image.load()
    low: Image.Image = image
    if raw_mode == "LA;16B":  # Its four bytes were taken as they lie.
        _, grey, _, alpha = image.split()
        low = Image.merge("RGBA", (grey, grey, grey, alpha))
    return low


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def planes(strip: Image.Image, low: Image.Image | None, channels: int) -> list[Image.Image]:
    """One image of 8 bits a channel or, for deeper pixels, one of floats for each channel."""
    if not (low or is_deep(strip)):
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        return [strip.convert("L" if channels == 1 else "RGB")]
    values: Array = np.atleast_3d(np.array(strip, np.float32))
    if low:
        values = 256 * values + np.asarray(low)
    if "transparency" in strip.info:
        values[(values == strip.info["transparency"]).all(axis=2)] = 65535
    if strip.mode != "F":
        values /= 257
    if values.shape[2] == 4:
        values = 255 + (values[..., :3] - 255) * (values[..., 3:] / 255)
    if values.shape[2] > channels:
        values = (values * _GREY_SHARES).sum(axis=2, keepdims=True)
    return [Image.fromarray(np.ascontiguousarray(values[..., n % values.shape[2]])) for n in range(channels)]
