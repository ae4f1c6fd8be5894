"""`init` for a directory of photos for each class."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.sources.directory import DirectoryListing
from nntrainer_cli.data.suffixes import IMAGE_SUFFIXES
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.scaffold.file_names import add_prefix_split, find_shared_prefix
from nntrainer_cli.scaffold.imbalance import ClassCounts, add_class_keys
from nntrainer_cli.scaffold.networks import SIZES, Output, add_convolutions, add_input
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.request import Request, list_classes
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, describe_classes
from nntrainer_cli.scaffold.training import add_training, create_template

#: Images keep their size up to this many pixels a side. Larger ones are too slow to learn from scratch.
_SIDE = 64
_LOOKED_AT = 10


def recognises(request: Request) -> bool:
    return request.data.is_dir() and any(p.suffix.lower() in IMAGE_SUFFIXES for p in request.data.rglob("*"))


def input_for(paths: Iterable[Path], side: int = _SIDE) -> Dims:
    """An input that suits these images, of at most so many pixels a side."""
    ImageFeature.import_decoder(InputError)
    from PIL import Image

    from nntrainer_cli.data.decoders.image import DECODER_ERRORS, get_upright_size, open_image

    sizes, grey = set(), True
    for path in paths:
        try:
            with path.open("rb") as file, quietly(), open_image(file) as image:
                sizes.add(get_upright_size(image))
                grey &= Image.getmodebase(image.mode) == "L"
        except (*DECODER_ERRORS, Image.DecompressionBombError) as error:
            raise InputError(f"{path}: cannot read the image: {error}") from None
    width, height = sizes.pop() if len(sizes) == 1 else (min(side, max(map(max, sizes))),) * 2
    shrink = max(1, max(width, height) / side)
    return Dims(1 if grey else 3, max(2, round(height / shrink)), max(2, round(width / shrink)))


def create_shift_value(dims: Dims) -> Noted:
    return Noted(min(dims[1:]) // 16 or None, "pixels; add 'flip = true' if left and right do not matter")


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("a directory of photos", "pretrained")
    sets, listing = request.sets(), DirectoryListing(ImageFeature.import_decoder(InputError))
    directories, classes = list_classes(listing, sets["train"])
    counts = [sum(1 for _ in listing.files(directory)) for directory in directories]
    count = sum(counts)
    dims = input_for(path for each in directories for path in islice(listing.files(each), _LOOKED_AT))
    backbone = Backbone.of(request)
    dims, output = backbone.input_dims if backbone else dims, Output(len(classes))
    title = f"Tells the class of a photo like those in {request.data_name}."
    data = f"{count} images, as {dims} (channels, height, width)"
    decided = {"data": data, "task": f"classify {describe_classes(classes)}"}
    prefix = find_shared_prefix(listing, directories)
    for divisor, batch_divisor in SIZES:
        template = create_template(request, title, decided, "images", sets, classes=class_list(classes))
        add_prefix_split(template, sets, prefix)
        if backbone:
            template.add("train_set", **backbone.get_pixel_keys(), **backbone.get_framing_keys())
            backbone.add_training(template, count, 8, batch_divisor, "cross")
            backbone.add_to(template, output)
        else:
            template.add("train_set", shift=create_shift_value(dims))
            add_training(template, count, (32 if count > 500 else 16) // batch_divisor, "cross")
            add_input(template, dims, "channels:height:width")
            add_convolutions(template, dims, output, divisor)
        add_class_keys(template, ClassCounts.of_directories(classes, directories, counts))
        yield template
