"""Drawing a detector's objects on a copy of an image."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.decoders.image import open_image_file, transpose_upright
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.system import overheads

#: The decoded image, a converted or rotated copy, and the coefficients of a progressive JPEG.
_BYTES_PER_PIXEL = 10
#: In degrees. Consecutive classes get hues that are far apart.
_GOLDEN_ANGLE = 137.5


def _load_upright(path: Path, origin: Origin, capacity_bytes: int | None) -> Image.Image:
    with open_image_file(path, origin) as image:
        needed_bytes = _BYTES_PER_PIXEL * image.width * image.height + overheads.DRAWING_BYTES
        if capacity_bytes is not None and needed_bytes > capacity_bytes:
            raise origin.error(
                f"drawing on it takes more than the {format_size(capacity_bytes)} set aside for that; "
                f"scale it down, or set 'decode_memory = {math.ceil(needed_bytes / 2**20)}MiB'"
            )
        upright = transpose_upright(image)
        upright.load()
        if upright is not image:
            image.close()
        if upright.mode.startswith("I;16"):
            upright = upright.convert("I").point(lambda value: value / 257)
        return upright if upright.mode == "RGB" else upright.convert("RGB")


def draw_objects(
    path: Path,
    origin: Origin,
    objects: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    capacity_bytes: int | None,
) -> Image.Image:
    """Return the upright image with a box, or a dot for a centre, and a caption for each of `objects`."""
    image = _load_upright(path, origin, capacity_bytes)
    line_width = max(1, round(min(image.size) / 300))
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(max(10, 7 * line_width))
    for each in reversed(objects):  # The best is drawn last, on top.
        index = classes.index(each["class"]) if classes else int(each["class"])
        colour = ImageColor.getrgb(f"hsv({index * _GOLDEN_ANGLE % 360:.0f}, 75%, 100%)")
        if "x" in each:
            canvas.circle((each["x"], each["y"]), 2 * line_width, colour, "black")
            left, top = each["x"], each["y"] - 2 * line_width
        else:
            left, top = each["left"], each["top"]
            canvas.rectangle((left, top, each["right"], each["bottom"]), outline=colour, width=line_width)
        caption = f"{' '.join(each['class'].split())} {each['score']:.2f}"
        _, _, width, height = canvas.textbbox((0, 0), caption, font)
        left, top = max(0, min(left, image.width - width)), max(0, top - height - 1)
        canvas.rectangle((left, top, left + width, top + height), colour)
        canvas.text((left, top), caption, "black", font)
    return image
