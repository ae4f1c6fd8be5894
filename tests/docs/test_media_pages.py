"""The commands in the manual's pages on audio, int8, masks, several inputs and seeing a run, as written."""

import csv
import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.pages import run_page

pytestmark = pytest.mark.slow


def test_audio(tmp_path):
    trained, clips, recording, pipe = run_page("guides/audio.md", tmp_path)
    assert float(re.search(r"test .* accuracy ([\d.]+)%", trained)[1]) > 85
    assert clips.count(": stop ") >= 10
    for heard in (recording, pipe):
        assert all(f"time {when}" in heard for when in ("0.0: quiet", "1.0: yes", "3.0: stop", "5.0: no"))


def test_int8(tmp_path):
    _, compared, _, _, scores = run_page("guides/int8.md", tmp_path)
    assert re.search(r"stays float32 .*\nspectrogram ", compared)
    assert float(re.search(r"accuracy +([\d.]+)%", scores)[1]) > 85
    assert "model_predict_pcm16" in (tmp_path / "runs/firmware/include/model.h").read_text()
    assert (tmp_path / "runs/kws.tflite").read_bytes()[4:8] == b"TFL3"


def test_segmentation(tmp_path):
    _, _, scores, _ = run_page("guides/segmentation.md", tmp_path)
    assert float(re.search(r"mean IoU +([\d.]+)", scores)[1]) > 0.7
    ground_truth, found = (
        np.array(
            [Image.open(path).convert("RGB") for path in sorted((tmp_path / "runs/shapes" / name).iterdir())]
        )
        for name in ("test/masks", "predicted")
    )
    assert (ground_truth == found).all(axis=3).mean() > 0.95


def test_detection(tmp_path):
    _, _, _, scores, *_, exported = run_page("guides/detection.md", tmp_path)
    assert float(re.search(r"mAP50 +([\d.]+)", scores)[1]) > 0.8
    rows = csv.DictReader((tmp_path / "runs/boxes.csv").read_text().splitlines())
    assert {row["class"] for row in rows} == {"", "disc", "square"}
    assert len(list((tmp_path / "runs/drawn").glob("*.jpg"))) == 30
    assert "model_decode_detections_int8" in (tmp_path / "runs/camera/include/model.h").read_text()
    assert int(re.search(r"RAM +(\d+) bytes", exported)[1]) < 128 << 10


def test_seeing_a_run(tmp_path):
    summary, plan, *_ = run_page("guides/logging.md", tmp_path)
    first, *_, last = map(json.loads, (tmp_path / "runs/mlp.jsonl").read_text().splitlines())
    assert first["settings"]["early_stopping_patience"] == 2
    assert re.search(rf"epoch {last['best_epoch']}\b.*best.bin, which infer and eval use", summary)
    minimum = re.search(r"minimum budget +(\S+ \S+)", plan)[1]
    assert f"minimum budget<dd>{minimum}" in (tmp_path / "runs/plan.html").read_text()
    assert "lower rate" in (tmp_path / "runs/both.svg").read_text()


def test_several_inputs(tmp_path):
    *_, predicted = run_page("guides/multi-input.md", tmp_path)
    rows, ground_truth = (
        list(csv.DictReader(text.splitlines()))
        for text in (predicted, (tmp_path / "runs/shapes/test.csv").read_text())
    )
    assert [row["photo"] for row in rows] == [row["photo"] for row in ground_truth]
    right = [
        (float(a[f"output_{name}"]) > 0.5) == int(b[name])
        for a, b in zip(rows, ground_truth, strict=True)
        for name in ("top", "left")
    ]
    assert np.mean(right) > 0.8
