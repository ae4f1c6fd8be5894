"""`init` finds the same classes in masks, however they were saved."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from nntrainer_cli import Model
from nntrainer_cli.data import Preprocessing
from tests.support import nntrainer

SIDE, COUNT = 64, 12
PALETTE = np.zeros((256, 3), np.uint8)
PALETTE[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)


def draw_classes(index, class_count, scale=1):
    image, random = Image.new("L", (SIDE * scale, SIDE * scale)), np.random.default_rng(index)
    for class_id in range(1, class_count):
        corner = random.uniform(2, 30, 2) * scale
        ImageDraw.Draw(image).ellipse([*corner, *(corner + 28 * scale)], class_id)
    return np.array(image)


def with_palette(classes):
    image = Image.fromarray(classes)
    image.putpalette(PALETTE.tobytes())
    return image


def with_void(classes):
    return np.where(np.arange(SIDE) < 20, 255, classes).astype(np.uint8)


def smooth(index, colours):
    large = Image.fromarray(np.array(colours, np.uint8)[draw_classes(index, len(colours), 4)])
    return large.resize((SIDE, SIDE), Image.Resampling.LANCZOS)


def in_any_binary_mode(index):
    classes = draw_classes(index, 2)
    spellings = [
        classes,
        classes * 255,
        classes > 0,
        classes.astype(np.uint16) * 65535,
        np.dstack([classes * 255] * 4),
    ]
    return spellings[index % len(spellings)]


def read_labels(directory, create_mask, suffix="png"):
    """Return the label of each mask, with -1 for an ignored pixel."""
    for index in range(COUNT):
        image = np.random.default_rng(index).integers(0, 256, (SIDE, SIDE), np.uint8)
        for name, content in (
            (f"images/{index:02}.png", image),
            (f"masks/{index:02}.{suffix}", create_mask(index)),
        ):
            (path := directory / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    nntrainer("init", directory / "data", "-o", directory)
    model = Model.load(directory / "model.ini", {"train_set.valid_split": None})._model
    dataset = model.data.open(0, Preprocessing()).sets["train"]
    labels = np.empty((COUNT, *dataset.labels[0].dims), np.float32)
    dataset.labels[0].read(np.arange(COUNT), labels)
    dataset.close()
    return np.where(labels.any(axis=3), labels.argmax(axis=3), -1)


def draw_all(class_count):
    return np.array([draw_classes(index, class_count) for index in range(COUNT)], int)


@pytest.mark.parametrize(
    ("class_count", "create_mask", "order"),
    [
        (2, lambda index: draw_classes(index, 2) * 255, [0, 1]),
        (2, in_any_binary_mode, [0, 1]),
        (3, lambda index: np.array([0, 128, 255], np.uint8)[draw_classes(index, 3)], [0, 1, 2]),
        (3, lambda index: (with_palette if index % 2 else np.asarray)(draw_classes(index, 3)), [0, 2, 1]),
        (
            3,
            lambda index: (draw_classes(index, 3) * 100).astype(np.uint16) * (257 if index % 2 else 1),
            [0, 1, 2],
        ),
    ],
)
def test_image_modes_give_the_same_classes(tmp_path, class_count, create_mask, order):
    np.testing.assert_array_equal(read_labels(tmp_path, create_mask), np.array(order)[draw_all(class_count)])


@pytest.mark.parametrize(("class_count", "convert"), [(2, np.asarray), (3, np.asarray), (2, with_palette)])
def test_255_beside_class_indices_is_ignored(tmp_path, class_count, convert):
    labels = read_labels(tmp_path, lambda index: convert(with_void(draw_classes(index, class_count))))
    np.testing.assert_array_equal(labels, np.where(np.arange(SIDE) < 20, -1, draw_all(class_count)))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("colours", [(0, 255), (0, 128, 255), ((0, 0, 0), (0, 0, 255), (255, 0, 0))])
def test_smoothed_edges_give_the_same_classes(tmp_path, colours, suffix):
    labels = read_labels(tmp_path, lambda index: smooth(index, colours), suffix)
    expected = np.array([draw_classes(index, len(colours), 4)[2::4, 2::4] for index in range(COUNT)])
    assert labels.max() + 1 == len(colours)
    assert (labels == expected).mean() > 0.99


def test_thin_classes_are_not_taken_for_edges(tmp_path):
    classes = draw_classes(0, 2)
    classes[5], classes[9], classes[60] = 2, 3, 4
    np.testing.assert_array_equal(read_labels(tmp_path, lambda index: classes)[0], classes)
