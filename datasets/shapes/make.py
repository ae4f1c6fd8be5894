"""Draws discs and boxes into the directory named, with their masks and a table of them. Needs the extra `images`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, COLOURS = 96, {"ellipse": (255, 0, 0), "rectangle": (0, 0, 255)}
random = np.random.default_rng(0)


def drawn() -> tuple[Image.Image, Image.Image]:
    image = Image.new("RGB", (SIDE, SIDE), tuple(random.integers(0, 90, 3).tolist()))
    mask = Image.new("RGB", (SIDE, SIDE))
    for shape in random.choice(list(COLOURS), random.integers(1, 3)):
        size = random.integers(24, 40)
        left, top = random.integers(0, SIDE - size, 2)
        box = (left, top, left + size, top + size)
        getattr(ImageDraw.Draw(image), shape)(box, tuple(random.integers(130, 256, 3).tolist()))
        getattr(ImageDraw.Draw(mask), shape)(box, COLOURS[shape])
    noisy = np.asarray(image) + random.normal(0, 10, (SIDE, SIDE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), mask


for part, count in (("train", 160), ("test", 30)):
    directory = Path(sys.argv[1], part)
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    rows = ["photo,zoom,top,left,area"]
    for number in range(count):
        image, mask = drawn()
        covered, zoom = np.asarray(mask).any(axis=2), 1 + number % 3
        top, left = int(covered[: SIDE // 3].mean() > 0.05), int(covered[:, : SIDE // 3].mean() > 0.05)
        rows.append(f"{part}/images/{number:03}.jpg,{zoom},{top},{left},{10 * covered.mean() / zoom**2:.3f}")
        image.save(directory / "images" / f"{number:03}.jpg")
        mask.save(directory / "masks" / f"{number:03}.png")
    directory.with_suffix(".csv").write_text("\n".join(rows) + "\n")
