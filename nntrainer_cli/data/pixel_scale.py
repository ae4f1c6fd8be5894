"""The scale at which an imported model expects pixels. It applies to images, and not to arrays of floats."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from nntrainer_cli.config.values import parse_float

#: Stored in place of a `PixelScale` for a model whose file does not state one.
UNKNOWN_SCALE = "unknown"
#: For error messages.
COMMON_SCALES = (
    "mean 0 and std 1 give 0..1, mean 0.5 and std 0.5 give -1..1, mean 0 and std 0.00392157 give 0..255, and "
    "ImageNet's are mean 0.485,0.456,0.406 and std 0.229,0.224,0.225"
)


class PixelScale(NamedTuple):
    """input = (pixel / 255 - mean) / std. Each has one value, or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_range(cls, black: float, white: float) -> Self:
        return cls(((0 - black) / (white - black),), (1 / (white - black),))

    def compute_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum input over all channels."""
        count = max(len(self.mean), len(self.std))
        channels = [(self.mean[i % len(self.mean)], self.std[i % len(self.std)]) for i in range(count)]
        return min(-mean / std for mean, std in channels), max((1 - mean) / std for mean, std in channels)


IMAGENET_SCALE = PixelScale((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def parse_pixel_scale(text: str) -> PixelScale:
    """Parse `imagenet`, or the inputs for black and white as `MIN..MAX`."""
    if text.strip().lower() == "imagenet":
        return IMAGENET_SCALE
    bounds = [parse_float(part.strip()) for part in text.split("..")] if text.count("..") == 1 else [0, 0]
    if not 1e-6 <= bounds[1] - bounds[0] <= 1e6:
        raise ValueError("expected 'imagenet', or MIN..MAX such as 0..1, -1..1 or 0..255")
    return PixelScale.from_range(*bounds)


def is_image_shape(shape: Sequence[int]) -> bool:
    """Whether the image readers can feed an input whose samples have this shape, channels first."""
    return len(shape) == 3 and shape[0] in (1, 3) and shape[1] > 1
