"""The inputs of `benchmarks.commands`: random data of each kind, as pandas, Pillow and soundfile save it."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import soundfile
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.numpy import save_file

CLASSES = np.array(["ant", "bee", "cat", "dog"])
TOKENIZER_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def create_table(random, count):
    """Ten numbers, two categories, a date and a label."""
    columns = {f"x{index}": (random.normal(size=count) * 10 ** (index % 4)).round(4) for index in range(10)}
    return pd.DataFrame(columns).assign(
        city=random.choice([f"City {index}" for index in range(30)], count),
        kind=random.choice(CLASSES, count),
        date=(np.datetime64("2020-01-01") + random.integers(0, 1500, count).astype("m8[D]")).astype(str),
        label=np.where(columns["x0"] + random.normal(size=count) > 0, "yes", "no"),
    )


def write_untidy_table(path, random, count):
    """Quoted text, unrounded numbers, missing values, many categories and distinct times, with CRLF."""
    numbers = random.lognormal(size=(count, 6))
    numbers[random.random(numbers.shape) < 0.1] = np.nan
    seconds = np.datetime64("2021-01-01T00:00:00") + random.integers(0, 10**8, count).astype("m8[s]")
    pd.DataFrame(numbers, columns=list("abcdef")).assign(
        shop=[f"Shop, branch {index}" for index in random.zipf(1.5, count) % 500],
        date=pd.to_datetime(seconds),
        label=random.normal(size=count),
    ).to_csv(path, index=False, quoting=2, lineterminator="\r\n")


def write_wide_table(path, random, count):
    frame = pd.DataFrame(random.integers(0, 256, (count, 400))).add_prefix("pixel")
    frame.assign(label=random.choice(CLASSES, count)).to_csv(path, index=False)


def write_series(path, random, count):
    load = np.sin(np.arange(count) / 4) + random.normal(size=count) / 10
    date = pd.date_range("2015-01-01", periods=count, freq="min")
    frame = pd.DataFrame({"date": date, "label": load.round(4), "heat": random.normal(size=count).round(2)})
    frame.to_csv(path, index=False)


def create_sentences(random, count):
    letters = np.array(list("etaoinshrdlucmfw"))
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(20_000)])
    return [" ".join(words[random.zipf(1.2, random.integers(8, 40)) % len(words)]) for _ in range(count)]


def write_texts(path, random, count):
    frame = pd.DataFrame({"text": create_sentences(random, count), "label": random.choice(CLASSES, count)})
    frame.to_csv(path, index=False)


def create_image(random, size):
    """Smooth regions with some noise, which compress about as a photograph does."""
    coarse = Image.fromarray(random.integers(0, 240, (6, 8, 3), np.uint8)).resize(
        size, Image.Resampling.BICUBIC
    )
    return Image.fromarray(np.minimum(coarse, 240) + random.integers(0, 16, (*size[::-1], 1), np.uint8))


def list_class_files(path, count, suffix):
    for name in CLASSES:
        (path / name).mkdir(parents=True)
    return [path / CLASSES[index % len(CLASSES)] / f"{index}{suffix}" for index in range(count)]


def write_photos(path, random, count):
    for file in list_class_files(path, count, ".jpg"):
        create_image(random, (500, 375)).save(file, quality=85)


def write_icons(path, random, count):
    for file in list_class_files(path, count, ".png"):
        create_image(random, (32, 32)).save(file)


def write_masks(path, random, count):
    for name in ("images", "masks"):
        (path / name).mkdir(parents=True)
    for index in range(count):
        image = create_image(random, (320, 240))
        image.save(path / f"images/{index}.jpg")
        Image.fromarray(np.asarray(image)[..., 0] // 100).save(path / f"masks/{index}.png")


def write_clips(path, random, count):
    for file in list_class_files(path, count, ".wav"):
        tone = np.sin(np.arange(44_100) * random.uniform(0.02, 0.3))
        soundfile.write(file, 0.3 * tone + 0.05 * random.normal(size=len(tone)), 44_100)


def write_arrays(path, random, count):
    np.savez(path, x=random.normal(size=(count, 64)).astype(np.float32), y=random.integers(0, 4, count))


def write_chats(path, random, count):
    """Also writes `base`: a language model of one narrow block, with a real tokenizer."""
    sentences = iter(create_sentences(random, 2 * count))
    chats = (
        [{"role": role, "content": next(sentences)} for role in ("user", "assistant")] for _ in range(count)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    base = path.with_name("base")
    shutil.copytree(snapshot_download(TOKENIZER_SOURCE, allow_patterns="*.json"), base)
    config = json.loads((base / "config.json").read_text())
    config |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 16)
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    (base / "config.json").write_text(json.dumps(config))
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    shapes = {f"layers.0.{name}": (16, 16) for name in matrices} | {
        "embed_tokens": (config["vocab_size"], 16)
    }
    shapes |= dict.fromkeys(("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (16,))
    weights = {
        f"model.{name}.weight": random.normal(size=shape).astype("f4") for name, shape in shapes.items()
    }
    save_file(weights, base / "model.safetensors")


def save_table_with(method, **options):
    return lambda path, random, count: getattr(create_table(random, count), method)(path, **options)


class Kind(NamedTuple):
    file_name: str
    write: Callable
    #: The samples of the small input and of the large one.
    counts: tuple[int, int]
    #: The function of `command_scripts.py` that reads it.
    script: str
    init_options: tuple[str, ...] = ()
    commands: tuple[str, ...] = ("init", "train", "eval", "infer", "export", "Model")


KINDS = {
    "csv": Kind("data.csv", save_table_with("to_csv", index=False), (1000, 1_000_000), "table"),
    "untidy_csv": Kind("data.csv", write_untidy_table, (1000, 500_000), "table"),
    "wide_csv": Kind("data.csv", write_wide_table, (200, 30_000), "table"),
    "csv_gz": Kind("data.csv.gz", save_table_with("to_csv", index=False), (1000, 300_000), "table"),
    "jsonl": Kind(
        "data.jsonl", save_table_with("to_json", orient="records", lines=True), (1000, 300_000), "table"
    ),
    "parquet": Kind("data.parquet", save_table_with("to_parquet"), (1000, 1_000_000), "table"),
    "xlsx": Kind("data.xlsx", save_table_with("to_excel", index=False), (1000, 30_000), "table"),
    "series": Kind("data.csv", write_series, (1000, 500_000), "table", ("--task", "forecast")),
    "texts": Kind("data.csv", write_texts, (500, 100_000), "texts"),
    "chats": Kind("data.jsonl", write_chats, (100, 10_000), "chats", ("--from", "base"), ("init", "train")),
    "photos": Kind("data", write_photos, (40, 2000), "images"),
    "icons": Kind("data", write_icons, (40, 20_000), "images"),
    "masks": Kind("data", write_masks, (40, 1000), "images", commands=("init", "train", "eval", "export")),
    "audio": Kind("data", write_clips, (40, 2000), "audio"),
    "arrays": Kind("data.npz", write_arrays, (1000, 500_000), "arrays"),
}


def write_input(kind: Kind, directory: Path, count: int, seed: int) -> None:
    """The directory appears only when it is complete, so that a later run can reuse it."""
    if not directory.exists():
        partial_directory = directory.with_suffix(".partial")
        shutil.rmtree(partial_directory, ignore_errors=True)
        partial_directory.mkdir(parents=True)
        kind.write(partial_directory / kind.file_name, np.random.default_rng(seed), count)
        partial_directory.rename(directory)
