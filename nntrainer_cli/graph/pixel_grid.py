"""Whether a tensor has a value for each pixel of an image, so that it must move when the image does."""

from nntrainer_cli.config.values import Dims

#: A shape [planes, height, width, values] under which a sample's middle axes are the image's.
Grid = tuple[int, int, int, int]


def pixel_grid(image: Dims, dims: Dims, has_classes: bool) -> Grid | None:
    """`has_classes`: the last axis of `dims` runs over classes. The grid may be finer or coarser than the image."""
    channels, height, width = image
    if dims[1:] == (height, width) and not (has_classes and height == 1):
        return (*dims, 1)
    if height * width > 1 and dims[:2] in ((height, width), (1, height * width)):
        return 1, height, width, dims.width
    if min(height, dims.height) > 1 and dims.height * width == dims.width * height and not has_classes:
        return (*dims, 1)
    if dims.size == dims.width and dims.size in (height * width, image.size) and not has_classes:
        return channels if dims.size == image.size else 1, height, width, 1
    return None
