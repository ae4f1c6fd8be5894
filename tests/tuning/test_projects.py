"""`tune` and `train --folds` on each kind of project that `init` writes."""

import json
import random
import runpy

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli.training.features import CachedSamples
from tests.interchange.huggingface.decoders import support as decoders
from tests.interchange.huggingface.encoders import support as encoders
from tests.interchange.huggingface.encoders import tiny
from tests.pages import run_page
from tests.support import ROOT, nntrainer, nntrainer_process
from tests.tuning.support import read_trials, run_tune

pytestmark = pytest.mark.slow
DATASETS = ROOT / "datasets"


def write_images(directory, with_masks=False):
    generator = np.random.default_rng(0)
    for index in range(24):
        pixels = generator.integers(0, 128, (16, 16, 3), np.uint8) + np.uint8(100 * (index % 2))
        files = {f"images/{index}.png": pixels, f"masks/{index}.png": (pixels[..., 0] > 110).astype(np.uint8)}
        for name, array in (files if with_masks else {f"{'ab'[index % 2]}/{index}.png": pixels}).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(directory / name)
    return directory


def write_records(path, create_record):
    generator = random.Random(0)
    path.write_text("".join(json.dumps(create_record(generator)) + "\n" for _ in range(60)))
    return path


def create_sentence(generator, word_count=7):
    return " ".join(generator.choices(tiny.WORDS[5:], k=word_count))


def write_texts(directory):
    def create_record(generator):
        return {"text": create_sentence(generator), "label": generator.choice("ab")}

    return write_records(directory / "texts.jsonl", create_record)


def write_text_pairs(directory):
    def create_record(generator):
        return {"a": create_sentence(generator), "b": create_sentence(generator), "score": generator.random()}

    return write_records(directory / "pairs.jsonl", create_record)


def write_objects(directory):
    """In YOLO's layout: each image has one bright square."""
    generator = np.random.default_rng(0)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(24):
        pixels, (left, top) = generator.integers(0, 64, (64, 64, 3), np.uint8), generator.integers(0, 40, 2)
        pixels[top : top + 24, left : left + 24] = 255
        Image.fromarray(pixels).save(directory / f"images/{index}.png")
        (directory / f"labels/{index}.txt").write_text(
            f"0 {(left + 12) / 64} {(top + 12) / 64} 0.375 0.375\n"
        )
    return directory


def write_chats(directory):
    def create_record(generator):
        return {"prompt": create_sentence(generator, 2), "completion": create_sentence(generator, 2)}

    return write_records(directory / "data.jsonl", create_record)


def write_tagged_texts(directory):
    create_record = runpy.run_path(str(DATASETS / "trips/make.py"))["create_record"]
    return write_records(directory / "tagged.jsonl", lambda generator: create_record(generator, 2))


#: For each kind, a function from a directory to the arguments of `init`.
PROJECTS = {
    "windows": lambda _: (DATASETS / "pumps/logs", "--label=condition", "--group=pump", "--window=32"),
    "forecast": lambda _: (DATASETS / "weather/seattle.csv", "--label=temp_max", "--horizon=1..3"),
    "anomalies": lambda _: (
        DATASETS / "pumps/logs",
        "--task=anomaly",
        "--label=condition",
        "--group=pump",
        "--window=32",
    ),
    "images": lambda directory: (write_images(directory / "data"),),
    "masks": lambda directory: (write_images(directory / "data", with_masks=True),),
    "audio": lambda _: (DATASETS / "keywords/test",),
    "texts": lambda directory: (write_texts(directory),),
    "tagging": lambda directory: (write_tagged_texts(directory),),
    "detection": lambda directory: (write_objects(directory / "data"),),
    "similarity": lambda directory: (
        write_text_pairs(directory),
        "--task=similarity",
        "--from",
        encoders.checkpoint(directory, "bert, mean"),
    ),
    "encoder": lambda directory: (
        write_texts(directory),
        "--label=label",
        "--from",
        encoders.checkpoint(directory, "bert"),
    ),
    "chats": lambda directory: (write_chats(directory), "--from", decoders.imported(directory)),
}


def create_project(directory, *arguments):
    nntrainer("init", *arguments, "-o", directory / "project", "--set=model.epochs=1")
    return directory / "project/model.ini"


@pytest.mark.parametrize("kind", PROJECTS)
def test_the_result_scores_what_the_search_reports(kind, tmp_path):
    model = create_project(tmp_path, *PROJECTS[kind](tmp_path))
    result = run_tune(model, "--trials", 4).json
    assert {row["status"] for row in read_trials(model.parent / "tuned")} <= {"complete", "stopped"}
    assert len(result["trials"]) == 4
    actual = nntrainer("eval", result["model"], "--threads", 1, "--json").json
    if (
        kind != "windows"
    ):  # Its trials were compared on the part of the validation set that the longest window has.
        assert actual[result["metric"]] == pytest.approx(result["value"], rel=1e-4)
    assert len(nntrainer("train", model, "--folds", 2, "--threads", 1, "--json").json["folds"]) == 2


def test_a_frozen_backbone_runs_once_for_all_trials(tmp_path, monkeypatch):
    backbone, passes = encoders.checkpoint(tmp_path, "resnet, basic"), []
    model = create_project(tmp_path, write_images(tmp_path / "data"), "--from", backbone)
    initialize = CachedSamples.__init__

    def record_pass(samples, batcher, split_name, *arguments):
        passes.append(split_name)
        initialize(samples, batcher, split_name, *arguments)

    monkeypatch.setattr(CachedSamples, "__init__", record_pass)
    result = run_tune(model, "--trials", 8).json
    assert passes == ["train", "valid"] and any("depth" in each["settings"] for each in result["trials"])
    actual = nntrainer("eval", result["model"], "--json").json
    assert actual[result["metric"]] == pytest.approx(result["value"], rel=1e-4)


def test_workers_fork_after_all_threads_have_cached_the_features(tmp_path):
    backbone = encoders.checkpoint(tmp_path, "resnet, basic")
    model = create_project(tmp_path, write_images(tmp_path / "data"), "--from", backbone)
    options = ["--time-limit=3600", "--threads=2", "--range=model.epochs=2,3", "--only-ranges", "--json"]
    result = nntrainer_process("tune", model, "-o", tmp_path / "tuned", *options).json
    assert len(result["trials"]) == 3 and {each["status"] for each in result["trials"]} <= {
        "complete",
        "stopped",
    }


def test_the_guide(tmp_path):
    _, tuned, predicted, folds, _, small, exported = run_page("guides/tuning.md", tmp_path)
    assert "networks of trial(s)" in tuned and "Adelie" in predicted and "5 folds, 344 samples" in folds
    assert "rejected" in small and int(exported.split("RAM")[1].split()[0]) <= 8 << 10
