"""Draws discs and squares into the directory named, as a data set in YOLO's format. Needs the extra `images`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, SHAPES = 128, 96, ("ellipse", "rectangle")
random, root = np.random.default_rng(0), Path(sys.argv[1])


def draw_sample() -> tuple[Image.Image, str]:
    """Return an image with up to three objects, and the text of its label file."""
    image, lines = Image.new("RGB", (WIDTH, HEIGHT), tuple(random.integers(0, 90, 3).tolist())), []
    for _ in range(random.integers(4)):
        class_index, side = random.integers(2), random.integers(18, 36)
        left, top = random.integers(0, (WIDTH - side, HEIGHT - side))
        corners, colour = (left, top, left + side - 1, top + side - 1), random.integers(130, 256, 3)
        getattr(ImageDraw.Draw(image), SHAPES[class_index])(corners, tuple(colour.tolist()))
        box = np.array([left + side / 2, top + side / 2, side, side]) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
        lines.append(f"{class_index} {' '.join(f'{value:.5f}' for value in box)}\n")
    noisy = np.asarray(image) + random.normal(0, 10, (HEIGHT, WIDTH, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), "".join(lines)


for split_name, count in (("train", 160), ("val", 30), ("test", 30)):
    for name in ("images", "labels"):
        (root / name / split_name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image, label = draw_sample()
        image.save(root / "images" / split_name / f"{number:03}.jpg")
        (root / "labels" / split_name / f"{number:03}.txt").write_text(label)
(root / "data.yaml").write_text(
    "train: images/train\nval: images/val\ntest: images/test\nnames: [disc, square]\n"
)
