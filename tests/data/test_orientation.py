"""Images and masks in every format that stores an orientation, compared with Pillow's `exif_transpose`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps

from nntrainer_cli.data.decoders.image import Decoder
from nntrainer_cli.data.decoders.mask import read_mask, upright_size
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.scaffold.images import input_for

ORIGIN, MEMORY_BYTES = Origin("image"), 64 << 20
#: The format, the mode and the options for saving.
ENCODINGS = [
    *(("PNG", mode, {}) for mode in ("RGB", "P", "L")),
    *(("TIFF", mode, {}) for mode in ("RGB", "P", "L")),
    ("TIFF", "RGB", {"compression": "tiff_lzw"}),
    ("TIFF", "L", {"compression": "packbits"}),
    ("WEBP", "RGB", {"lossless": True}),
    ("JPEG", "RGB", {}),
    ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (4, 4))]}),
    ("AVIF", "RGB", {"speed": 10, "max_threads": 1}),
]


@pytest.mark.parametrize(("image_format", "mode", "options"), ENCODINGS)
def test_every_orientation_agrees_with_pillow(image_format, mode, options, tmp_path):
    path, exif = tmp_path / "image", Image.Exif()
    source = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)).convert(mode)
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        source.save(path, image_format, exif=exif, **options)
        with path.open("rb") as file:
            upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        assert upright_size(path, ORIGIN) == upright.size == ((12, 20) if orientation >= 5 else (20, 12))
        assert input_for([path])[1:] == upright.size[::-1]
        pixels, _ = Decoder(3, *upright.size[::-1], False, MEMORY_BYTES, False).decode(path, ORIGIN)
        assert_array_equal(pixels, upright)
        if image_format in ("PNG", "TIFF", "WEBP"):
            codes, size, *_ = read_mask(path, ORIGIN, (6, 2), MEMORY_BYTES)
            assert size == upright.size
            assert_array_equal(codes, upright.resize((6, 2), Image.Resampling.NEAREST).getchannel("R"))
