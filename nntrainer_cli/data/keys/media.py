"""The keys of images, masks and audio, whether the files lie in directories or a table names them."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Pair, Size, ValueType
from nntrainer_cli.data.keys.common import Factor
from nntrainer_cli.data.keys.stored import HEAD, Stored, is_valid
from nntrainer_cli.data.limits import MAX_SIDE
from nntrainer_cli.data.pixel_scale import UNKNOWN_SCALE

_PIXELS = Stored("image", "statistics")


def _parse_colour(text: str) -> str:
    """Accept a grey level of up to 16 bits, red/green/blue, or `transparent`."""
    parts = text.split("/") if text.isascii() and len(text) < 12 else []
    limit = {1: 65535, 3: 255}.get(len(parts))
    if text.lower() != "transparent" and not (limit and all(p.isdigit() and int(p) <= limit for p in parts)):
        raise ValueError(
            "expected a grey level such as 255, red/green/blue such as 128/0/0, or 'transparent'"
        )
    return text.lower()


Colour = Annotated[str, ValueType("grey level, R/G/B or transparent", _parse_colour)]


def _parse_colour_alias(text: str) -> str:
    alias, _, colour = text.partition(":")
    return f"{_parse_colour(alias.strip())}:{_parse_colour(colour.strip())}"


ColourAlias = Annotated[str, ValueType("colour:colour", _parse_colour_alias)]


def _is_pixel_scale(value: Any) -> bool:
    if not (is_valid(tuple[tuple[float, ...], ...], value) and len(value) == 2):
        return bool(value == UNKNOWN_SCALE)
    return all(value) and min(value[1]) > 0


class ImportedPixels:
    #: An imported model's `PixelScale`, or `UNKNOWN_SCALE`. It holds until `scale` is fitted.
    pixel_scale: Any = _PIXELS.field(_is_pixel_scale)


class ImageKeys:
    format_keys: ClassVar[tuple[str, ...]] = ("decode_memory",)

    resize: Pair | None = _PIXELS.prop(
        None,
        lambda size: len(size) in (0, 2) and max(size, default=0) <= MAX_SIDE,
        unapplied=(),
        min=1,
        max=MAX_SIDE,
        doc="Height and width to resize to; the input is cut from the middle of that. By default the input's size.",
    )
    fit: Literal["stretch", "cover", "shortest_side", "torchvision"] = _PIXELS.prop(
        "stretch",
        doc="`cover` keeps an image's proportions and cuts off what sticks out. `shortest_side` does so in whole "
        "pixels, as Transformers does, and `torchvision` as that library and timm do.",
    )
    resample: Literal["bilinear", "bicubic"] | None = _PIXELS.prop(
        None, doc="The filter for resizing; by default `bilinear`."
    )
    decode_memory: Size | None = prop(
        None, doc="Memory set aside for decoding one image: 64MiB, or 16MiB under a memory budget."
    )


class ImageDirectoryKeys(ImageKeys):
    """For a model whose only input is an image."""

    training_keys: ClassVar[tuple[str, ...]] = ("crop",)

    scale: tuple[Factor, ...] = prop((1 / 255,), doc="Multiplies the pixels, which run from 0 to 255.")
    crop: bool = prop(
        False,
        doc="In training, cut the input from a random position. `resize` then defaults to 8/7 of the input.",
    )


class MaskKeys(ImageDirectoryKeys):
    path: Path = prop(
        doc="The directory of images or, without `masks`, the one that holds `images` and `masks`."
    )
    masks: Path | None = prop(None, doc="The directory of masks.")
    mask_colours: tuple[Colour, ...] = HEAD.prop(
        (), doc="Each class's colour in the masks. By default those of the training masks, sorted."
    )
    mask_aliases: tuple[ColourAlias, ...] = HEAD.prop(
        (),
        doc="Colours that stand for another, as in `1:255, transparent:0`, for masks saved in several ways.",
    )
    mask_ignore: tuple[Colour, ...] = HEAD.prop(
        (),
        doc="The colours of pixels without a label, such as `255`. The loss and the metrics leave them out.",
    )
    mask_smoothed: bool = HEAD.prop(
        False,
        doc="Give a pixel on a smoothed edge, or in a JPEG mask, the closest of the `mask_colours` around it.",
    )


class BoxKeys(ImageDirectoryKeys):
    training_keys: ClassVar[tuple[str, ...]] = ("flip_vertical", "zoom", "brightness")

    path: Path = prop(
        doc="A directory of images with annotations, a list file or a COCO file. Of a `data.yaml` or a directory with "
        "splits, the section reads its own split."
    )
    shift: int = prop(0, min=0, doc="Move each training image by up to this many pixels each way.")
    flip_vertical: bool = prop(False, doc="Mirror half of the training images top to bottom.")
    zoom: float = prop(
        1.0,
        min=1,
        max=4,
        doc="Enlarge or reduce each training image by up to this factor, about a random point.",
    )
    brightness: float = prop(
        0.0, min=0, below=1, doc="Scale the pixels of each training image by up to this fraction either way."
    )


class AudioKeys:
    training_keys: ClassVar[tuple[str, ...]] = ("time_shift", "noise")

    sample_rate: int | None = Stored("audio", "statistics").prop(
        None, min=1, max=768_000, doc="Hertz to resample to. By default the `log_mel` layer's, else 16000."
    )
    max_amplitude: float | None = Stored("audio", "statistics").prop(
        None, above=0, doc="Reject audio with a larger sample. Full scale is 1, and the default is 16."
    )
    time_shift: float = prop(0.0, min=0, doc="Move each training clip by up to so many seconds either way.")
    noise: float = prop(
        0.0,
        min=0,
        max=1,
        doc="Add white noise to training clips, with an RMS up to this fraction of full scale.",
    )
