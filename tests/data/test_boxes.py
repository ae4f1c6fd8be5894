"""`type = boxes`: the formats, their defects, and augmentation."""

import json
import re
import tracemalloc
import warnings
from contextlib import closing

import numpy as np
import pytest
from PIL import ExifTags, Image

from nntrainer_cli.data.sources.annotations.layout import AnnotationSource
from nntrainer_cli.errors import InputError
from tests.data import box_formats as formats
from tests.data.box_formats import IMAGES, SIGNATURE, format_object, format_voc, write_file
from tests.data.support import load, load_all, read, sections

EXPECTED = np.zeros((3, 1, 4, 6), np.float32)
for sample, (size, boxes) in enumerate(IMAGES.values()):
    for row, (index, *corners) in enumerate(boxes):
        EXPECTED[sample, 0, row] = index, *np.divide(corners, size * 2), 1
KEYS = {"type": "boxes", "path": "data"}


def load_labels(directory, **keys):
    """Return the labels without their padding, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as records:
        labels = load(directory, SIGNATURE, **KEYS | {"classes": "cat, dog"} | keys)[1]
    return [label[0][label[0, :, 5] > 0] for label in labels], "\n".join(
        str(each.message) for each in records
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write_layout", formats.SPLIT_LAYOUTS + formats.UNDIVIDED_LAYOUTS)
def test_every_layout_gives_the_same_labels(tmp_path, write_layout):
    write_layout(tmp_path / "data")
    names = ("train", "valid") if write_layout in formats.SPLIT_LAYOUTS else ("train",)
    sets, preprocessing = load_all(tmp_path, SIGNATURE, **dict.fromkeys(names, KEYS))
    assert preprocessing.get_head()["classes"] == formats.CLASSES
    for _, labels in sets.values():
        np.testing.assert_allclose(labels, EXPECTED, atol=1e-6)
    assert len({images[-1, 2, 0, 0] for images, _ in sets.values()}) == len(names)


def test_defective_boxes_are_counted_and_reported_with_their_file(tmp_path):
    formats.write_labelimg_voc(tmp_path / "data")
    corners = (5, 5, 5, 5), (9, 9, 3, 12), (50, 1, 60, 9), (31, 11, 55, 20), (0, 0, 41, 21)
    write_file(
        tmp_path / "data/a.xml", format_voc("a", objects="".join(format_object("cat", *c) for c in corners))
    )
    labels, messages = load_labels(tmp_path)
    np.testing.assert_allclose(labels[0][:, 1:5], [[0.75, 0.5, 1, 1], [0, 0, 1, 1]])
    assert "2 box(es) have no area, and are left out: a.xml" in messages
    assert "1 box(es) lie outside their image, and are left out: a.xml" in messages
    assert "1 box(es) lie partly outside their image, and are clipped: a.xml" in messages


def test_voc_flags_parts_and_spellings(tmp_path):
    formats.write_labelimg_voc(tmp_path / "data")
    part = format_object("head", 1, 1, 2, 2).replace("object", "part")
    objects = format_object(" Dog", 1, 1, 20, 10, extra=f"<difficult>1</difficult>{part}")
    write_file(tmp_path / "data/a.xml", format_voc("a", objects=objects))
    assert load_labels(tmp_path)[0][0].tolist() == [[1, 0, 0, 0.5, 0.5, 3]]


@pytest.mark.parametrize(
    ("size", "corners", "message"),
    [
        ((80, 40), (1, 1, 40, 20), "are scaled"),
        ((100, 100), (1, 1, 50, 50), "are scaled"),
        ((500, 375), (1, 1, 20, 10), "wrong image size"),
        ((10, 5), (1, 1, 20, 10), "wrong image size"),
    ],
)
def test_a_declared_size_is_used_only_if_it_explains_the_boxes(tmp_path, size, corners, message):
    formats.write_labelimg_voc(tmp_path / "data")
    write_file(tmp_path / "data/a.xml", format_voc("a", size, objects=format_object("cat", *corners)))
    labels, messages = load_labels(tmp_path)
    assert labels[0][0, 1:5].tolist() == [0, 0, 0.5, 0.5] and message in messages


def assert_boxes_cover_their_objects(image, label, tolerance):
    """Each class has at most one object, whose pixels are bright in the channel of its index."""
    for index, *corners, _ in label[0][label[0, :, 5] == 1]:
        rows, columns = np.nonzero(image[int(index)] > 0.5)
        actual = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(np.multiply(corners, (48, 32) * 2), actual, atol=tolerance)


@pytest.mark.filterwarnings("ignore:.*EXIF rotation")
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_upright", [False, True])
def test_boxes_follow_exif_rotation(tmp_path, orientation, is_upright):
    """A tool annotates either the upright image or the stored pixels, and states that size."""
    image, exif = formats.draw_image("a"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if is_upright:
        inverses = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
        image = image.transpose(Image.Transpose[inverses[orientation]])
    write_file(tmp_path / "data/a.xml", format_voc("a"))
    image.save(tmp_path / "data/a.png", exif=exif)
    (pixels,), (label,) = load(tmp_path, SIGNATURE, **KEYS)
    assert label[0, :, 5].sum() == 2
    assert_boxes_cover_their_objects(pixels, label, 1)


@pytest.mark.parametrize(
    "keys",
    [{"flip": "true"}, {"flip_vertical": "true"}, {"shift": 12}, {"zoom": 1.6, "flip": "true", "shift": 4}],
)
def test_boxes_follow_augmentation_in_any_batch(tmp_path, keys):
    formats.write_labelimg_yolo(tmp_path / "data")
    with closing(sections(tmp_path, SIGNATURE, train=KEYS | keys).open(0)) as data:
        epochs = [read(data.sets["train"], epoch=epoch) for epoch in range(12)]
        single = read(data.sets["train"], [1], 3)
    for images, labels in epochs:
        assert not labels[2].any()
        for image, label in zip(images, labels, strict=True):
            assert_boxes_cover_their_objects(image, label, 1.2)
    assert len({labels.tobytes() for _, labels in epochs}) > 1
    assert all(np.array_equal(own[0], whole[1]) for own, whole in zip(single, epochs[3], strict=True))
    if keys == {"shift": 12}:  # An object that is mostly out of view is ignored.
        assert any((labels[..., 5] == 3).any() for _, labels in epochs)


def test_brightness_scales_the_pixels_before_standardization(tmp_path):
    formats.write_labelimg_yolo(tmp_path / "data")
    keys = KEYS | {"brightness": 0.5, "mean": "0.4, 0.5, 0.6", "std": 0.25}
    with closing(sections(tmp_path, SIGNATURE, train=keys).open(0)) as data:
        plain, changed = (read(data.sets["train"], [0], epoch)[0] for epoch in (None, 1))
    plain, changed = (0.25 * each + np.reshape([0.4, 0.5, 0.6], (3, 1, 1)) for each in (plain, changed))
    assert 0.01 < abs(changed.max() - 1) <= 0.5
    np.testing.assert_allclose(changed, plain * changed.max(), atol=1e-5)


def test_boxes_of_an_array_file_follow_flips(tmp_path):
    formats.write_labelimg_yolo(tmp_path / "data")
    np.savez(tmp_path / "d.npz", **dict(zip("xy", load(tmp_path, SIGNATURE, **KEYS), strict=True)))
    keys = {"type": "numpy", "path": "d.npz", "flip": "true"}
    with closing(sections(tmp_path, SIGNATURE, train=keys).open(0)) as data:
        epochs = [read(data.sets["train"], [0], epoch) for epoch in range(6)]
    assert len({labels.tobytes() for _, labels in epochs}) == 2
    for (image,), (label,) in epochs:
        assert_boxes_cover_their_objects(image, label, 1)


def test_files_without_a_partner(tmp_path):
    formats.write_label_studio_yolo(tmp_path / "data")
    (tmp_path / "data/labels/a.txt").rename(tmp_path / "data/labels/lost.txt")
    labels, messages = load_labels(tmp_path)
    assert list(map(len, labels)) == [1, 0, 0]
    assert "1 image(s) have no label file, and count as having no objects: images/a.png" in messages
    assert "1 annotation file(s) have no image, and are left out: labels/lost.txt" in messages


def test_voc_finds_a_renamed_image_and_leaves_out_an_unannotated_one(tmp_path):
    formats.write_labelimg_voc(tmp_path / "data")
    for name in ("a", "b"):
        (tmp_path / f"data/{name}.xml").unlink()
    write_file(tmp_path / "data/other.xml", format_voc("a", filename="C:\\photos\\a.png"))
    labels, messages = load_labels(tmp_path)
    assert list(map(len, labels)) == [0, 2]
    assert messages.endswith("1 image(s) have no XML file, and are left out: b.png")


def test_coco_crowds_polygons_and_missing_images(tmp_path):
    formats.write_label_studio_coco(tmp_path / "data")
    coco = formats.create_coco()
    coco["annotations"][0]["iscrowd"] = 1
    coco["annotations"][1] |= {"bbox": [], "segmentation": [[24, 8, 38, 8, 30, 20]]}
    coco["annotations"].append({"image_id": 5, "category_id": 3, "bbox": [1, 1, 2, 2]})
    write_file(tmp_path / "data/result.json", json.dumps(coco))
    (tmp_path / "data/images/b.png").unlink()
    labels, messages = load_labels(tmp_path)
    np.testing.assert_allclose(labels[0][:, :5], EXPECTED[0, 0, :2, :5])
    assert labels[0][:, 5].tolist() == [2, 1] and len(labels) == 2
    assert "not in 'images'" in messages and "do not exist, and are left out: b.png" in messages


def test_a_large_coco_file_is_read_in_bounded_memory(tmp_path):
    formats.write_images(tmp_path)
    coco = formats.create_coco()
    coco["images"] = [{"id": n, "file_name": "a.png"} for n in range(20)]
    box = {"category_id": 3, "bbox": [1, 1, 2, 2], "note": "x" * 4000}
    coco["annotations"] = [box | {"image_id": n % 20} for n in range(2000)]
    write_file(tmp_path / "d.json", json.dumps(coco))
    source = AnnotationSource(tmp_path / "d.json", "train")
    tracemalloc.start()
    counts = [len(each.boxes) for each in source.read_annotations()]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts == [100] * 20 and peak_bytes < 2 << 20


ENTITY = '<!DOCTYPE a [<!ENTITY name "cat">]>' + format_voc("a", objects=format_object("&name;", 1, 1, 5, 5))
COCO = json.dumps(formats.create_coco())


@pytest.mark.parametrize(
    ("layout", "name", "content", "message"),
    [
        ("labelimg_voc", "a.xml", ENTITY, "a.xml, line 1: declares the XML entity 'name'"),
        ("labelimg_voc", "a.xml", "<annotation><object>", "a.xml: is not XML"),
        ("labelimg_voc", "a.xml", format_voc("a", objects=format_object("cat", 1, "nan", 5, 5)), "not 'nan'"),
        (
            "labelimg_voc",
            "a.xml",
            format_voc("a", objects=format_object("cow", 1, 1, 5, 5)),
            "a.xml: 'cow' is not",
        ),
        ("labelimg_yolo", "a.txt", "0 .5 .5 .1 .1\n" * 5, "a.txt: has 5 boxes, but the detection layer"),
        ("labelimg_yolo", "a.txt", "\n2 .5 .5 .1 .1", "a.txt, line 2: the class index is 2"),
        ("labelimg_yolo", "a.txt", "0 .5 .5", "a.txt, line 1: expected a class index"),
        ("labelimg_yolo", "a.jpg", "", "a.txt: is paired with"),
        ("ultralytics", "pets.yaml", "names: [a", "pets.yaml: is not YAML"),
        ("label_studio_coco", "result.json", COCO[:-1], "is it truncated?"),
        ("label_studio_coco", "result.json", COCO.replace('"id": 18', '"id": 7'), "category_id 18 is not in"),
        ("label_studio_coco", "result.json", COCO.replace("bbox", "box"), "annotations[0]: has no 'bbox'"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_annotations_are_rejected_with_their_location(tmp_path, layout, name, content, message):
    getattr(formats, f"write_{layout}")(tmp_path / "data")
    write_file(tmp_path / "data" / name, content)
    if name == "a.jpg":
        formats.draw_image("a").save(tmp_path / "data/a.jpg")
    with pytest.raises(InputError, match=re.escape(message)):
        load_labels(tmp_path)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("labelimg_voc", "a.xml"),
        ("labelimg_yolo", "a.txt"),
        ("ultralytics", "pets.yaml"),
        ("cvat_yolo", "train.txt"),
        ("label_studio_coco", "result.json"),
    ],
)
def test_corrupt_annotations_give_a_result_or_an_input_error(tmp_path, layout, name):
    getattr(formats, f"write_{layout}")(tmp_path)
    content, random, rejected_count = (tmp_path / name).read_bytes(), np.random.default_rng(0), 0
    for start in random.integers(len(content), size=60):
        inserted = bytes(random.choice(list(b'\0\xff"[]{}<>/:,-e9 \n'), random.integers(3)).tolist())
        end = len(content) if start % 5 == 0 else start + random.integers(4)
        (tmp_path / name).write_bytes(
            content[:start] + inserted + content[end:] if start % 7 else b"x" * 300_000
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                annotations = list(AnnotationSource(tmp_path, "train").read_annotations())
        except InputError:
            rejected_count += 1
        else:
            assert np.isfinite([box[1:] for each in annotations for box in each.boxes]).all()
    assert 0 < rejected_count < 60


def test_splits_of_one_data_set_are_checked_for_copies(tmp_path):
    formats.write_ultralytics(tmp_path / "data")
    formats.write_images(tmp_path / "data/images/val", "train")
    with pytest.warns(UserWarning, match="3 of its 3 samples are copies"):
        load_all(tmp_path, SIGNATURE, train=KEYS, valid=KEYS)


@pytest.mark.parametrize("key", [{"crop": "true"}, {"fit": "cover"}, {"resize": "64, 64"}])
def test_the_whole_image_is_seen(tmp_path, key):
    with pytest.raises(InputError, match="would cut off"):
        sections(tmp_path, SIGNATURE, train=KEYS | key)
