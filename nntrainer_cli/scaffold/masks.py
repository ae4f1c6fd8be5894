"""`init` for a directory of images beside one of masks."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.limits import MAX_MASK_CLASSES
from nntrainer_cli.data.prefetch import Prefetcher
from nntrainer_cli.data.sources.directory import DirectoryListing, DirectorySource
from nntrainer_cli.data.sources.mask_pairs import find_directory_pair, list_pairs
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.engines.choice import usable_cores
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.file_names import add_prefix_split, find_shared_prefix
from nntrainer_cli.scaffold.images import create_shift_value, input_for
from nntrainer_cli.scaffold.networks import SIZES, add_input, add_normalized_convolution
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, few, listed
from nntrainer_cli.scaffold.training import add_training, create_template

if TYPE_CHECKING:
    from nntrainer_cli.scaffold.mask_colours import MaskColours

_SIDE, _LOOKED_AT = 96, 30
#: The model halves an image this often, so its sides are multiples of 2 to that power.
_LEVELS = 3
_DECODING_BYTES, _WORKER_BYTES = 1 << 30, 16 << 20


def recognises(request: Request) -> bool:
    return bool(find_directory_pair(request.sets()["train"]))


def _look(root: Path) -> tuple[int, Dims, MaskColours]:
    """The number of pairs, the input, and the masks' colours at that size."""
    listing, directories = (
        DirectoryListing(ImageFeature.import_decoder(InputError)),
        find_directory_pair(root),
    )
    from nntrainer_cli.data.decoders.mask import Mask, read_mask
    from nntrainer_cli.scaffold.mask_colours import MaskColours

    assert directories
    first = [image for image, _ in islice(list_pairs(listing, *directories), _LOOKED_AT)]
    channels, *sides = input_for(first, _SIDE)
    height, width = (max(1, round(side / 2**_LEVELS)) << _LEVELS for side in sides)
    count, colours = 0, MaskColours()

    def decode_mask(batch: SourceBatch, capacity_bytes: int = _WORKER_BYTES) -> Mask:
        return read_mask(batch["mask"][0], Origin(str(batch["mask"][0])), (width, height), capacity_bytes)

    source = DirectorySource(listing, directories[0], ("path", "mask"), list_pairs(listing, *directories))
    for batch, mask in Prefetcher(usable_cores()).map_batches(decode_mask, source.read_batches(1)):
        count += 1
        colours.add_mask(mask or decode_mask(batch, _DECODING_BYTES))
    colours.resolve()
    if len(colours.counts) > MAX_MASK_CLASSES:
        cause = f"the masks have {len(colours.counts)} colours; expected one for each class, up to {MAX_MASK_CLASSES}"
        raise InputError(f"{directories[1]}: {cause}")
    if len(colours.counts) < 2:
        hint = "; JPEG cannot hold class indices, so export them as PNG" if colours.has_jpeg else ""
        raise InputError(f"{directories[1]}: the masks have one colour, so there is nothing to learn{hint}")
    return count, Dims(channels, height, width), colours


def _add_u_net(template: ModelTemplate, classes: int, divisor: int) -> None:
    def convolve(name: str, level: int, stride: int | None = None) -> None:
        filters = max(4, min(12 << level, 48) // divisor)
        shape = {"filters": filters, "kernel_size": 3, "stride": stride, "padding": 1}
        add_normalized_convolution(template, f"{name}_conv", name, **shape)

    for level in range(_LEVELS + 1):
        convolve(f"down{level}", level, 2 if level else None)
    convolve("bottom", _LEVELS)
    for level in reversed(range(_LEVELS)):
        template.add(f"larger{level}", type="upsample2d", upsample="bilinear", kernel_size=2)
        template.add(f"joined{level}", type="concat", input_layers=f"larger{level}, down{level}", axis=1)
        convolve(f"up{level}", max(level - 1, 0))
    template.add("output", type="conv2d", filters=Noted(classes, "a channel for each class"), kernel_size=1)
    template.decided["model"] = f"a U-Net of {_LEVELS + 1} levels, trained from scratch"


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("images with masks")
    sets = request.sets()
    count, dims, colours = _look(sets["train"])
    pixels = colours.get_class_counts()
    shares = np.array(list(pixels.values())) / sum(pixels.values())
    weights = np.minimum(shares**-0.5, 20)
    title = f"Gives each pixel of an image like those in {request.data_name} a class."
    decided = {
        "data": f"{count} images with masks, as {dims} (channels, height, width)",
        "task": f"segment into {len(pixels)} classes, of the colours {few(list(pixels))}",
    }
    decided |= colours.describe()
    keys = colours.get_keys() | {"shift": create_shift_value(dims)}
    listing = DirectoryListing(ImageFeature.import_decoder(InputError))
    prefix = find_shared_prefix(listing, (find_directory_pair(sets["train"]) or ())[:1])
    for divisor, batch_divisor in SIZES:
        template = create_template(request, title, decided, "masks", sets, **keys)
        add_prefix_split(template, sets, prefix)
        add_training(
            template, count, max(1, 8 // batch_divisor), "cross_pixel", 0.01, updates=800, epochs=(8, 100)
        )
        if shares.min() < 0.05:
            evened = listed(f"{weight:.2g}" for weight in weights / (weights @ shares))
            template.add("Model", class_weights=Noted(evened, "rare classes count more"))
        add_input(template, dims, "channels:height:width")
        _add_u_net(template, len(pixels), divisor)
        yield template
