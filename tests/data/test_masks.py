"""Images with masks: reading them, the loss, IoU, and the masks that `infer` writes."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from nntrainer_cli.errors import InputError
from tests.data.support import load_all, signature
from tests.layers.cases import Case
from tests.support import at_minimum, nntrainer, write_ini

MODEL = replace(signature("1:4:6", "4:6:3"), pixel_labels=frozenset({"out0"}))
CLASSES = np.random.default_rng(0).integers(3, size=(4, 6)).astype(np.uint8)
LARGE = CLASSES.repeat(5, 0).repeat(5, 1)
COLOURS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)
INI = """
[model]
epochs = 60
batch_size = 2
loss = cross_pixel
save_path = w.safetensors
[optimizer]
type = adam
learning_rate = 0.3
[train_set]
type = masks
path = data
classes = ground, tree, roof
flip = true
[scores]
type = conv2d
input_shape = 3:4:6
filters = 3
kernel_size = 1,1
"""


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def classes_of(directory, mask, name="a.png", keys=None, **options):
    save(directory / "data/images/a.jpg", 100 * LARGE)
    save(directory / "data/masks" / name, mask, **options)
    sets, preprocessing = load_all(directory, MODEL, train={"type": "masks", "path": "data"} | (keys or {}))
    return sets["train"][1][0].argmax(axis=2), preprocessing.get_head()["mask_colours"]


def with_palette(order):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[LARGE])
    image.putpalette(COLOURS[order].tobytes())
    return image


@pytest.mark.parametrize(
    ("mask", "colours"),
    [
        (LARGE, "0 1 2"),
        (CLASSES * 127, "0 127 254"),
        (LARGE.astype(np.uint16) * 1000, "0 1000 2000"),
        (np.dstack([LARGE] * 3), "0 1 2"),
        (COLOURS[LARGE], "0 0/128/0 128/0/0"),
        (with_palette([2, 0, 1]), "0 0/128/0 128/0/0"),
        (np.dstack([COLOURS[LARGE], 255 * (LARGE > 0).astype(np.uint8)]), "transparent 0/128/0 128/0/0"),
    ],
)
def test_masks_as_programs_save_them(tmp_path, mask, colours):
    classes, found = classes_of(tmp_path, mask, "a_mask.png")
    np.testing.assert_array_equal(classes, CLASSES)
    assert found == tuple(colours.split())


def test_a_turned_mask_and_given_colours(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    classes, _ = classes_of(tmp_path, np.rot90(LARGE), keys={"mask_colours": "2, 1/1/1, 0"}, exif=exif)
    np.testing.assert_array_equal(classes, 2 - CLASSES)


@pytest.mark.parametrize(
    ("mask", "name", "keys", "message"),
    [
        (LARGE, "a.jpg", {}, "JPEG blurs"),
        (LARGE.T, "a.png", {}, "is 20 x 30, which does not fit .*a.jpg, of 30 x 20"),
        (np.arange(24, dtype=np.uint8).reshape(4, 6), "a.png", {}, "one colour for each, or see the keys"),
        (LARGE, "a.png", {"mask_colours": "0, 1, 255"}, r"has the colour\(s\) 2, beside 0, 1, 255"),
        (255 * (LARGE > 0).astype(np.uint8), "a.png", {}, "2 colour.*3 channels"),
        (LARGE, "a.png", {"mask_colours": "0, 1, 300/0/0"}, "expected a grey level"),
        (LARGE, "a.png", {"crop": "true"}, "would cut off"),
        (LARGE, "a.png", {"masks": "nowhere"}, "nowhere: expected a directory"),
    ],
)
def test_mistakes(tmp_path, mask, name, keys, message):
    with pytest.raises(InputError, match=message):
        classes_of(tmp_path, mask, name, keys)


def test_files_without_one_partner(tmp_path):
    save(tmp_path / "data/images/b.png", LARGE)
    with pytest.warns(UserWarning, match=r"1 image\(s\) without a mask of their name, such as .*b.png"):
        classes_of(tmp_path, LARGE)
    (tmp_path / "data/images/b.png").rename(tmp_path / "data/images/a.png")
    with pytest.raises(InputError, match=r"a\.jpg: goes by the same name as .*a\.png"):
        classes_of(tmp_path, LARGE)


def test_the_loss_is_the_weighted_mean_over_pixels(engine):
    probe = Case("cross_pixel", "loss_weight=0.5", "3:4:6").probe(2, engine=engine)
    probe.labels[0][...], probe.output_gradients[0][...] = np.eye(3)[CLASSES], 0
    powers = np.exp(probe.inputs[0].transpose(0, 2, 3, 1))
    right = (powers * np.eye(3)[CLASSES]).sum(axis=3) / powers.sum(axis=3)
    assert probe.run() == pytest.approx(-0.5 * np.log(right).mean(), rel=1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("masks")
    for name, classes in (("a", LARGE), ("deep/b", LARGE[::-1])):
        save(directory / f"data/images/{name}.png", COLOURS[classes])
        save(directory / f"data/masks/{name}.png", COLOURS[classes])
    nntrainer("train", ini := write_ini(directory, INI), "--set", "model.class_weights=balanced")
    return ini


def test_iou(trained, tmp_path):
    ground_truth = np.where(np.arange(6) < 2, 1, CLASSES)
    save(tmp_path / "images/a.png", COLOURS[CLASSES])
    save(tmp_path / "masks/a.png", COLOURS[ground_truth])
    result = nntrainer("eval", trained, "--data", tmp_path, "--json").json
    iou = [
        ((ground_truth == n) & (n == CLASSES)).sum() / ((ground_truth == n) | (n == CLASSES)).sum()
        for n in range(3)
    ]
    assert result["iou"] == pytest.approx(dict(zip(("ground", "tree", "roof"), iou, strict=True)))
    assert result["mean_iou"] == pytest.approx(np.mean(iou)) and result["mean_iou"] < 1


def test_written_masks_are_like_the_training_masks_and_replace_nothing(trained, tmp_path):
    data = trained.parent / "data"
    nntrainer("infer", trained, data / "images", "--masks", tmp_path / "out")
    for name in ("a.png", "deep/b.png"):
        written = Image.open(tmp_path / "out" / name).convert("RGB")
        np.testing.assert_array_equal(written, Image.open(data / "masks" / name))
    for directory, message in ((tmp_path / "out", "new or empty"), (data / "masks/new", "is an input of")):
        assert message in nntrainer("infer", trained, data / "images", "--masks", directory, status=2).err
    twice = nntrainer(
        "infer", trained, data / "images/a.png", data / "masks/a.png", "--masks", tmp_path / "b", status=2
    )
    assert "would replace" in twice.err
    assert f"roof {(CLASSES == 2).mean():.1%}" in nntrainer("infer", trained, data / "images/a.png").out


def test_the_mask_of_a_rotated_tiff_has_the_displayed_size(trained, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "a.tif", np.rot90(COLOURS[LARGE]), exif=exif)
    nntrainer("infer", trained, tmp_path / "a.tif", "--masks", tmp_path / "out")
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png").convert("RGB"), COLOURS[LARGE])


def test_within_the_stated_minimum(trained, tmp_path):
    photo = COLOURS[CLASSES.repeat(300, 0).repeat(300, 1)]
    save(tmp_path / "images/a.jpg", photo)
    save(tmp_path / "masks/a.png", photo)
    at_minimum("eval", trained, "--data", tmp_path)
    at_minimum("infer", trained, tmp_path / "images", "--masks", tmp_path / "out")


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_an_ignored_pixel_has_no_loss_and_no_gradient(engine, smoothing):
    probe = Case("cross_pixel", f"label_smoothing={smoothing}", "3:4:6").probe(2, engine=engine)
    is_labelled = np.arange(6) > 1
    probe.labels[0][...], probe.output_gradients[0][...] = np.eye(3)[CLASSES] * is_labelled[:, None], 0
    loss = probe.run()
    probe.inputs[0][..., :2] += np.arange(3)[:, None, None]
    assert probe.run() == loss > 0
    assert (probe.input_gradient(0) != 0).any(axis=(0, 1, 2)).tolist() == is_labelled.tolist()


def test_the_metrics_leave_out_ignored_pixels(trained, tmp_path, engine):
    ground_truth = np.where(np.arange(6) == 5, 1, CLASSES)
    mask = COLOURS[ground_truth]
    mask[:, :2] = 255
    save(tmp_path / "images/a.png", COLOURS[CLASSES])
    save(tmp_path / "masks/a.png", mask)
    options = ("--data", tmp_path, "--set", "train_set.mask_ignore=255", "--engine", engine, "--json")
    result = nntrainer("eval", trained, *options).json
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (ground_truth[:, 2:], CLASSES[:, 2:]), 1)
    assert result["confusion_matrix"] == expected.tolist()
    assert result["accuracy"] == pytest.approx(expected.trace() / 16)
    assert [each["samples"] for each in result["classes"]] == expected.sum(axis=1).tolist()
