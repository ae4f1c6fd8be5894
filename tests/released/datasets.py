"""Synthetic data sets of every kind that `init` accepts.

Each generator takes the `path` to create, a `sample_count` and a NumPy generator `rng`.
"""

import csv
import json
import wave
from datetime import date, timedelta

import numpy as np
from PIL import Image

CLASSES = ("oak", "ash", "élm")
TOWNS = ("Oslo", "Zürich", "São Paulo", "Cork, IE")
WORDS = ("the", "a", "food", "was", "is", "very", "and", "service", "tea", "not", "good", "bad")
SAMPLE_RATE = 1000


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_table(path, sample_count, rng):
    """Has an ID, numbers, categories, dates, missing values, a class label and a numeric label."""
    rows = []
    for index in range(sample_count):
        height, width = rng.normal((10 + 3 * (index % 3), 0.5), (2, 0.1))
        day = date(2021, 1, 1) + timedelta(int(rng.integers(1000)))
        rows.append(
            {
                "id": f"tree-{index}",
                "height": f"{height:.2f}",
                "width": "" if index % 4 == 1 else f"{width:.3f}",
                "town": "NA" if index % 9 == 2 else TOWNS[rng.integers(len(TOWNS))],
                "planted": "" if index % 13 == 3 else day.isoformat(),
                "kind": CLASSES[index % 3],
                "price": f"{1000 + 90 * height + rng.normal(0, 50):.1f}",
            }
        )
    write_csv(path, rows)


def write_sensor_log(path, sample_count, rng):
    """Has the interleaved rows of four devices. The last third of each device's rows is `worn`."""
    rows = []
    for index in range(sample_count):
        is_worn = 3 * index >= 2 * sample_count
        vibration, pressure = rng.normal((is_worn, 200), (0.5, 5))
        rows.append(
            {
                "device": f"pump{index % 4}",
                "vibration": f"{vibration:.2f}",
                "pressure": "" if index % 11 == 10 else f"{pressure:.1f}",
                "condition": "worn" if is_worn else "healthy",
            }
        )
    write_csv(path, rows)


def write_time_series(path, sample_count, rng):
    rows = [
        {
            "day": (date(2024, 1, 1) + timedelta(index)).isoformat(),
            "temperature": f"{15 + 5 * np.sin(index / 3) + rng.normal():.1f}",
            "wind": f"{rng.uniform(0, 9):.1f}",
        }
        for index in range(sample_count)
    ]
    write_csv(path, rows)


def write_reviews(path, sample_count, rng):
    rows = []
    for index in range(sample_count):
        words = [*rng.choice(WORDS[:-2], rng.integers(12, 17)), WORDS[-1 - index % 2]]
        rows.append(
            {
                "review": " ".join(words).capitalize(),
                "price": f"{rng.uniform(1, 9):.1f}",
                "rating": ("low", "high")[index % 2],
            }
        )
    write_csv(path, rows)


def write_chats(path, sample_count, rng):
    lines = []
    for index in range(sample_count):
        prompt = " ".join(rng.choice(WORDS, rng.integers(1, 4)))
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": CLASSES[index % 3]},
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines))


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def generate_pixels(class_index, rng):
    """Return 8 x 12 RGB pixels that are brightest in the channel `class_index`."""
    pixels = 32 * rng.integers(4, size=(8, 12, 3))
    pixels[..., class_index] += 128
    return pixels


def save_tone(path, class_index, rng):
    """Write 0.4 s of a noisy tone whose frequency depends on `class_index`."""
    times = np.arange(400) / SAMPLE_RATE
    samples = 0.5 * np.sin(2 * np.pi * 110 * (1 + class_index) * times) + rng.normal(0, 0.05, len(times))
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def write_images(path, sample_count, rng):
    for index in range(sample_count):
        save_image(path / ("red", "green")[index % 2] / f"{index}.png", generate_pixels(index % 2, rng))


def write_audio(path, sample_count, rng):
    for index in range(sample_count):
        save_tone(path / ("low", "high")[index % 2] / f"{index}.wav", index % 2, rng)


def write_masks(path, sample_count, rng):
    colours = np.array([(0, 0, 0), (0, 0, 255), (255, 0, 0)])
    for index in range(sample_count):
        top, left = rng.integers(4, size=2)
        mask = np.zeros((8, 8), int)
        mask[top : top + 4, left : left + 4] = 1 + index % 2
        save_image(path / f"images/{index}.png", colours[mask] // 2 + 32 * rng.integers(4, size=(8, 8, 3)))
        save_image(path / f"masks/{index}.png", colours[mask])


def write_file_table(path, sample_count, rng):
    """Each row names an image and an audio file, which are written to a directory with the stem of `path`."""
    rows = []
    for index in range(sample_count):
        is_green, is_high = index % 2, index // 2 % 2
        photo, clip = f"{path.stem}/{index}.png", f"{path.stem}/{index}.wav"
        save_image(path.parent / photo, generate_pixels(is_green, rng))
        save_tone(path.parent / clip, is_high, rng)
        zoom = f"{rng.uniform(1, 3):.2f}"
        rows.append({"photo": photo, "clip": clip, "zoom": zoom, "green": is_green, "high": is_high})
    write_csv(path, rows)


def write_image_table(path, sample_count, rng):
    """Each row names an image, and has two class labels and a numeric label."""
    rows = []
    for index in range(sample_count):
        photo = f"{path.stem}/{index}.png"
        save_image(path.parent / photo, generate_pixels(index % 3, rng))
        labels = {"kind": CLASSES[index % 3], "size": ("small", "large")[index % 2]}
        rows.append({"photo": photo, **labels, "area": f"{rng.uniform():.2f}"})
    write_csv(path, rows)


def write_image_arrays(path, sample_count, rng):
    """Has channels-last uint8 images and class indices, under names that `init` must be told."""
    class_indices = np.arange(sample_count) % 3
    pixels = np.array([generate_pixels(index, rng) for index in class_indices], np.uint8)
    np.savez_compressed(path, pixels=pixels, species=class_indices)


def write_multi_label_arrays(path, sample_count, rng):
    inputs = rng.normal(3, 2, (sample_count, 5)).astype(np.float32)
    np.savez_compressed(path, x=inputs, y=(inputs[:, :3] > 3).astype(np.uint8))


def write_regression_arrays(path, sample_count, rng):
    inputs = rng.normal(3, 2, (sample_count, 5)).astype(np.float32)
    np.savez_compressed(path, x=inputs, y=100 + 7 * inputs[:, :2] + inputs[:, 2:4])
