import struct
import zlib
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageOps

from nntrainer_cli.errors import InputError, NNTrainerWarning
from tests.data.support import load, load_all, read, sections, signature, stream
from tests.support import nntrainer, nntrainer_process, write_ini

MODEL = signature("3:6:8", "2")
IMAGES = {"type": "images", "path": "photos"}


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def save(directory, name, image, **options):
    path = directory / "photos" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def pixels(directory, path, model=MODEL, **keys):
    """[height, width, channels], from 0 to 255."""
    data = sections(directory, model, train=IMAGES | {"scale": 1, "classes": "a, b"} | keys)
    return stream(data, path)[0][0].transpose(1, 2, 0)


@pytest.fixture
def photos(tmp_path):
    for name, grey in (("dog/2.png", 40), ("dog/1.BMP", 30), ("cat/more/a.png", 20), ("cat/a.jpg", 10)):
        save(tmp_path, name, Image.new("RGB", (20, 9), (grey,) * 3))
    return tmp_path


def test_classes_and_files_are_sorted_and_stray_files_passed_over(photos):
    for stray in (
        ".DS_Store",
        "cat/._a.jpg",
        "cat/Thumbs.db",
        "__MACOSX/cat/a.jpg",
        ".cache/a.png",
    ):
        (photos / "photos" / stray).parent.mkdir(parents=True, exist_ok=True)
        (photos / "photos" / stray).write_text("stray")
    (photos / "photos/cat/.loop").symlink_to(".loop")
    sets, stored = load_all(photos, MODEL, train=IMAGES)
    assert stored.keys["classes"] == ("cat", "dog")
    assert_allclose(sets["train"][0].mean(axis=(1, 2, 3)) * 255, [10, 20, 30, 40], atol=1e-3)
    assert sets["train"][1].argmax(axis=3).ravel().tolist() == [0, 0, 1, 1]


def test_an_image_of_another_format_is_not_dropped_silently(photos):
    (photos / "photos/dog/3.HEIC").write_text("")
    with pytest.warns(NNTrainerWarning, match=r"3\.HEIC"):
        load(photos, MODEL, **IMAGES)


def test_a_test_directory_keeps_the_numbers_of_the_training_classes(photos):
    save(photos / "other", "dog/x.png", noise(6, 8))
    test = IMAGES | {"path": "other/photos"}
    assert load_all(photos, MODEL, train=IMAGES, test=test)[0]["test"][1].ravel().tolist() == [0, 1]
    stored = load_all(photos, MODEL, train=IMAGES)[1]
    with closing(sections(photos, MODEL, train=IMAGES, test=test).open(0, stored, ["test"])) as data:
        assert read(data.sets["test"])[1].ravel().tolist() == [0, 1]
    save(photos / "other", "dgo/x.png", noise(6, 8))
    with pytest.raises(InputError, match="dgo: not one of the classes"):
        load_all(photos, MODEL, train=IMAGES, test=test)


def test_ten_outputs_for_two_classes(photos):
    with pytest.raises(InputError, match=r"2 classes \(cat, dog\), but the model has 10 outputs"):
        load(photos, signature("3:6:8", "10"), **IMAGES)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_empty_or_cut_jpeg_is_named(photos, kept):
    path = save(photos, "dog/bad.jpg", noise(60, 80))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=r"model\.ini:3: .*dog/bad\.jpg: "):
        load(photos, MODEL, **IMAGES)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_and_resizing_agree_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save(tmp_path, "a.png", noise(250, 400), exif=exif, compress_level=0)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).resize((8, 6), Image.Resampling.BILINEAR)
    assert_array_equal(pixels(tmp_path, path), expected)


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (8, 6), 77), "a.jpg", (77, 77, 77)),
        (Image.new("1", (8, 6), 1), "a.bmp", (255, 255, 255)),
        (Image.new("I;16", (8, 6), 77 * 257), "a.png", (77, 77, 77)),
        (Image.new("RGB", (8, 6), (9, 8, 7)).quantize(), "a.png", (9, 8, 7)),
        (Image.new("RGBA", (8, 6), (9, 8, 7, 255)), "a.png", (9, 8, 7)),
        (Image.new("LA", (8, 6), (9, 0)), "a.png", (255, 255, 255)),
        (Image.new("CMYK", (8, 6), (255, 0, 0, 0)), "a.jpg", (0, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_every_kind_of_pixel(tmp_path, image, name, expected):
    assert_array_equal(pixels(tmp_path, save(tmp_path, name, image)), np.broadcast_to(expected, (6, 8, 3)))


def test_a_model_of_one_channel_sees_grey(tmp_path):
    path = save(tmp_path, "a.png", noise(6, 8))
    assert_array_equal(pixels(tmp_path, path, signature("1:6:8", "2"))[..., 0], noise(6, 8).convert("L"))


def test_cover_and_resize_take_the_middle(tmp_path):
    wide = noise(6, 20)
    assert_array_equal(pixels(tmp_path, save(tmp_path, "a.png", wide), fit="cover"), wide.crop((6, 0, 14, 6)))
    large = noise(10, 10)
    assert_array_equal(pixels(tmp_path, save(tmp_path, "a.png", large), resize=10), large.crop((1, 2, 9, 8)))


def test_a_random_crop_is_for_training_and_inference_sees_what_validation_does(tmp_path):
    path = save(tmp_path, "a/a.png", noise(7, 10))
    save(tmp_path, "b/a.png", noise(7, 10))
    keys = IMAGES | {"crop": "true", "scale": 1, "mean": "1, 2, 3"}
    whole = np.asarray(noise(7, 10), np.float32).transpose(2, 0, 1) - np.float32([1, 2, 3]).reshape(3, 1, 1)
    with closing(sections(tmp_path, MODEL, train=keys).open(0)) as data:
        crops = {read(data.sets["train"], [0], epoch)[0].tobytes() for epoch in range(60)}
        assert crops == {
            whole[:, top : top + 6, left : left + 8].tobytes() for top in (0, 1) for left in (0, 1, 2)
        }
        assert_array_equal(
            stream(sections(tmp_path, MODEL), path, data.preprocessing)[0], read(data.sets["train"], [0])[0]
        )


def test_a_model_trained_on_unscaled_pixels_gets_photos_unscaled(tmp_path):
    data = sections(tmp_path, MODEL, train={"type": "file", "path": "d.dat"})
    assert stream(data, save(tmp_path, "a.png", Image.new("L", (8, 6), 200)))[0].max() == 200


def test_a_large_jpeg_is_decoded_small_and_what_cannot_be_is_rejected(tmp_path):
    large = Image.new("RGB", (1600, 1200), (90, 90, 90))
    assert (pixels(tmp_path, save(tmp_path, "a.jpg", large), decode_memory="3MiB") == 90).all()
    for path in (save(tmp_path, "a.png", large), save(tmp_path, "b.jpg", large, progressive=True)):
        with pytest.raises(InputError, match=r"set 'decode_memory = \d+MiB'"):
            pixels(tmp_path, path, decode_memory="3MiB")


@pytest.mark.parametrize("side", [12_000, 100_000])
def test_the_pixel_limit_is_applied_before_decoding(tmp_path, side):
    path = save(tmp_path, "a.png", noise(1, 1))
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="more than 120000000 pixels"):
        pixels(tmp_path, path)


def test_decoding_borrows_the_room_of_the_arena_before_it_is_allocated(tmp_path):
    for name in ("a/large.png", "b/large.png"):
        save(tmp_path, name, Image.new("RGB", (3000, 2400), (90, 90, 90)))
    text = "[Model]\nloss = cross\n[Optimizer]\ntype = sgd\n[train_set]\ntype = images\npath = photos\n"
    text += "[wide]\ntype = fully_connected\nunit = 2000\ninput_shape = 3:8:8\nflatten = true\n"
    path = write_ini(tmp_path, text + "[out]\ntype = fully_connected\nunit = 2\nactivation = softmax\n")
    assert "decode_memory" in nntrainer("train", path, "--memory-budget", "1GiB", status=2).err

    def beyond_the_arena(*options):
        result = nntrainer_process("train", path, "--memory-budget", "1GiB", *options, "--json").json
        assert result["peak_rss_bytes"] <= result["predicted_peak_rss_bytes"]
        return result["predicted_peak_rss_bytes"] - result["arena_bytes"]

    with_room_of_its_own = beyond_the_arena("--batch-size", 2, "--set", "train_set.decode_memory=30MiB")
    assert beyond_the_arena("--batch-size", 200) < with_room_of_its_own - (16 << 20)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.jfif", "JPEG"),
        ("a.webp", "WEBP"),
        ("a.TIF", "TIFF"),
        ("a.gif", "GIF"),
        ("a.ppm", "PPM"),
        ("a", "PNG"),
    ],
)
def test_whatever_pillow_reads_is_read(photos, name, kind):
    save(photos, f"dog/{name}", Image.new("RGB", (20, 9), (50,) * 3), format=kind, lossless=True)
    assert_allclose(
        load(photos, MODEL, **IMAGES)[0].mean(axis=(1, 2, 3)) * 255, [10, 20, 30, 40, 50], atol=1e-3
    )


def test_what_is_left_out_is_counted(photos):
    for name in ("cat/notes.txt", "dog/b.eps", "eel/a.heic"):
        (photos / "photos" / name).parent.mkdir(exist_ok=True)
        (photos / "photos" / name).write_text("%!PS-Adobe")
    (photos / "photos/cat/loop").symlink_to("loop")
    save(photos, "loose.png", noise(6, 8))
    save(photos, "cat/stack.tif", noise(6, 8), save_all=True, append_images=[noise(6, 8)])
    with pytest.warns(NNTrainerWarning) as caught:
        load(photos, MODEL, **IMAGES)
    text = "\n".join(str(warning.message) for warning in caught)
    assert len(caught) == 3 and "4 file(s)" in text and "loose.png" in text and "stack.tif" in text


def deep_png(values, extra=b""):
    """Of uint16 [height, width, channels]. Pillow writes only grey ones."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, channels = values.shape
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, filter(None, (header, extra, b"IDAT" + rows, b"IEND"))))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_all_sixteen_bits_count_and_transparent_is_white(photos, channels):
    values = np.arange(48 * channels).reshape(6, 8, channels) + 7960
    expected = np.broadcast_to(values[..., : 3 if channels > 2 else 1], (6, 8, 3)) / 257
    expected[0, 0] = 255
    extra = b"tRNS" + values[0, 0].astype(">u2").tobytes() if channels % 2 else b""
    if not extra:
        values[..., -1], values[0, 0, -1] = 65535, 0
    path = photos / "photos/dog/11.png"
    path.write_bytes(deep_png(values, extra))
    assert_allclose(pixels(photos, path), expected, atol=1e-4)
    found = load(photos, MODEL, **IMAGES, scale=1)[0]
    assert_allclose(found[3].transpose(1, 2, 0), expected, atol=1e-4)
    assert found.mean(axis=(1, 2, 3))[[0, 1, 2, 4]].tolist() == [10, 20, 30, 40]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_small_is_not_shifted(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    ramps = np.dstack(np.broadcast_arrays(np.linspace(0, 255, 137), np.linspace(0, 255, 129)[:, None], 0))
    path = save(
        tmp_path, "a.jpg", Image.fromarray(ramps.astype(np.uint8)), exif=exif, quality=100, subsampling=0
    )
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image).resize((8, 6), Image.Resampling.BILINEAR)
    # At the edge, the filter also reaches what the encoder put beyond the image.
    assert_allclose(pixels(tmp_path, path)[1:-1, 1:-1], np.asarray(expected)[1:-1, 1:-1], atol=2)


def test_deep_images_of_little_contrast_are_told_how_to_scale(tmp_path):
    for name, count in (("a/a.png", 7960), ("b/b.png", 8079)):
        save(tmp_path, name, Image.new("I;16", (8, 6), count))
    with pytest.warns(NNTrainerWarning, match=r"'mean = 0\.12237' and 'std = 0\.000908'"):
        load(tmp_path, MODEL, **IMAGES)
    assert_allclose(
        load(tmp_path, MODEL, **IMAGES, mean=0.12237, std=0.000908)[0][:, 0, 0, 0], [-1, 1], atol=1e-3
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("order", ["<", ">"])
def test_all_sixteen_bits_of_a_colour_tiff_count(tmp_path, order, packed):
    values = np.arange(144).reshape(6, 8, 3) + 7960
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if packed else strip
    # Width, height, bits, compression, RGB, and the strip's offset, channels and size.
    tags = {256: 8, 257: 6, 258: 16, 259: 8 if packed else 1, 262: 2, 273: 110, 277: 3, 279: len(strip)}
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(header + entries + bytes(4) + strip)
    assert_allclose(pixels(tmp_path, tmp_path / "a.tif"), values / 257, atol=1e-4)


def test_a_crop_without_room_is_pointed_out(tmp_path):
    with pytest.warns(NNTrainerWarning, match="crop = true: no effect"):
        sections(tmp_path, MODEL, train=IMAGES | {"crop": "true", "resize": "6, 8"})
