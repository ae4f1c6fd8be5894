"""One small data set with boxes, written in the layouts of each format and labelling tool."""

import json
from dataclasses import replace

from PIL import Image, ImageDraw

from tests.data.support import signature

CLASSES = ("cat", "dog")
#: Each image's size, and its boxes as (class index, left, top, right, bottom) in pixels.
IMAGES = {
    "a": ((40, 20), [(0, 4, 2, 20, 10), (1, 24, 8, 38, 20)]),
    "b": ((16, 48), [(1, 0, 12, 8, 36)]),
    "empty": ((24, 24), []),
}
SPLITS = ("train", "val")
SIGNATURE = replace(signature("3:32:48", "1:4:6", False), box_labels={"out0": 2})


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def draw_image(name, split=""):
    """Class 0 is red and class 1 green. The blue channel tells the splits apart."""
    size, boxes = IMAGES[name]
    blue = 10 * (split == "train")
    image = Image.new("RGB", size, (0, 0, blue))
    for index, left, top, right, bottom in boxes:
        ImageDraw.Draw(image).rectangle(
            (left, top, right - 1, bottom - 1), (255 - 255 * index, 255 * index, blue)
        )
    return image


def write_images(directory, split="", prefix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for name in IMAGES:
        draw_image(name, split).save(directory / f"{prefix}{name}.png")


def format_yolo(name, as_polygon=False):
    (width, height), lines = IMAGES[name][0], []
    for index, *corners in IMAGES[name][1]:
        left, top, right, bottom = (x / side for x, side in zip(corners, (width, height) * 2, strict=True))
        values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        values = (left, top, right, top, left, bottom) if as_polygon else values
        lines.append(" ".join(map(str, (index, *values))))
    return "\n".join(lines)


def format_object(class_name, *corners, extra=""):
    tags = "".join(
        f"<{tag}>{x}</{tag}>" for tag, x in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object><name>{class_name}</name><bndbox>{tags}</bndbox>{extra}</object>"


def format_voc(name, size=None, filename="wrong.jpg", objects=None, as_decimals=False):
    width, height = size or IMAGES[name][0]
    objects = objects or "".join(
        format_object(CLASSES[index], *(map(float, (x, y, *ends)) if as_decimals else (x + 1, y + 1, *ends)))
        for index, x, y, *ends in IMAGES[name][1]
    )
    size_tags = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size_tags}{objects}</annotation>"


def create_coco(prefix="", has_supercategory=False):
    """The ids are sparse and unordered, and the annotations precede the images."""
    categories = [
        {"id": 18, "name": "dog", "supercategory": "pets"},
        {"id": 3, "name": "cat", "supercategory": "pets"},
    ]
    images, annotations = [], []
    for image_id, (name, ((width, height), boxes)) in zip((9, 10, 200), IMAGES.items(), strict=True):
        images.insert(
            0, {"id": image_id, "file_name": f"{prefix}{name}.png", "width": width, "height": height}
        )
        annotations += (
            {"image_id": image_id, "category_id": (3, 18)[index], "bbox": [x, y, right - x, bottom - y]}
            for index, x, y, right, bottom in boxes
        )
    categories += [{"id": 0, "name": "pets", "supercategory": "none"}] * has_supercategory
    return {"info": {"year": 2026}, "annotations": annotations, "images": images, "categories": categories}


def write_sidecars(image_directory, label_directory, suffix, split="", prefix="", **options):
    write_images(image_directory, split, prefix)
    for name in IMAGES:
        text = (format_yolo if suffix == ".txt" else format_voc)(name, **options)
        write_file(label_directory / f"{prefix}{name}{suffix}", text)


def write_ultralytics(root):
    for split in SPLITS:
        write_sidecars(root / "images" / split, root / "labels" / split, ".txt", split)
    text = "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest: # optional\n"
    write_file(root / "pets.yaml", text + "names:\n  0: cat\n  1: dog\n")


def write_roboflow_yolo(root):
    for split in ("train", "valid"):
        write_sidecars(root / split / "images", root / split / "labels", ".txt", split, as_polygon=True)
    write_file(
        root / "data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['cat', 'dog']\n"
    )


def write_cvat_yolo(root):
    for split in ("train", "valid"):
        write_sidecars(root / f"obj_{split}_data", root / f"obj_{split}_data", ".txt", split)
        write_file(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{name}.png\n" for name in IMAGES))
    write_file(root / "obj.names", "cat\ndog\n")


def write_label_studio_yolo(root):
    write_sidecars(root / "images", root / "labels", ".txt")
    write_file(root / "classes.txt", "cat\ndog\n")
    write_file(root / "notes.json", '{"categories": [{"id": 0, "name": "cat"}]}')


def write_labelimg_yolo(root):
    write_sidecars(root, root, ".txt")
    write_file(root / "classes.txt", "\ufeffcat\r\ndog\r\n")


def write_prefixed_yolo(root):
    for split in SPLITS:
        write_sidecars(root / f"{split}_images", root / f"{split}_labels", ".txt", split)
    write_file(root / "classes.txt", "cat\ndog\n")


def write_published_voc(root):
    root /= "VOCdevkit/VOC2007"
    for split in SPLITS:
        write_sidecars(root / "JPEGImages", root / "Annotations", ".xml", split, f"{split}_")
        write_file(root / f"ImageSets/Main/{split}.txt", "".join(f"{split}_{name}\n" for name in IMAGES))
    write_file(root / "ImageSets/Main/cat_train.txt", "train_a  1\n")


def write_cvat_voc(root):
    write_sidecars(root / "JPEGImages", root / "Annotations", ".xml", as_decimals=True)
    write_file(root / "ImageSets/Main/default.txt", "\n".join(IMAGES))


def write_roboflow_voc(root):
    for split in ("train", "valid"):
        write_sidecars(root / split, root / split, ".xml", split)


def write_labelimg_voc(root):
    write_sidecars(root, root, ".xml", size=(0, 0))


def write_published_coco(root):
    for split in SPLITS:
        write_images(root / f"{split}2017", split)
        write_file(root / f"annotations/instances_{split}2017.json", json.dumps(create_coco()))
        write_file(root / f"annotations/captions_{split}2017.json", '{"images": [{"file_name": "a.png"}]}')


def write_roboflow_coco(root):
    for split in ("train", "valid"):
        write_images(root / split, split)
        write_file(root / split / "_annotations.coco.json", json.dumps(create_coco(has_supercategory=True)))


def write_cvat_coco(root):
    write_images(root / "images/default")
    write_file(root / "annotations/instances_default.json", json.dumps(create_coco()))


def write_label_studio_coco(root):
    write_images(root / "images")
    write_file(root / "result.json", json.dumps(create_coco("..\\..\\media\\upload\\4\\"), indent=2))


SPLIT_LAYOUTS = (
    *(write_ultralytics, write_roboflow_yolo, write_cvat_yolo, write_prefixed_yolo),
    *(write_published_voc, write_roboflow_voc, write_published_coco, write_roboflow_coco),
)
UNDIVIDED_LAYOUTS = (
    *(write_label_studio_yolo, write_labelimg_yolo, write_cvat_voc, write_labelimg_voc),
    *(write_cvat_coco, write_label_studio_coco),
)
