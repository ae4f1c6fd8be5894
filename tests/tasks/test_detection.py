"""The metrics of a detector, and its predictions through the commands and `Model`."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli import Model
from nntrainer_cli.tasks.metrics.boxes import BoxScores, CentreScores, Detector
from nntrainer_cli.tasks.metrics.metric import Totals
from tests.data import box_formats as formats
from tests.oracles import call_peer
from tests.support import ROOT, at_minimum, nntrainer, write_ini
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

TOTALS = Totals(0, 1, {})
#: It memorizes three images.
MODEL = """
    [Model]
    epochs = 20
    batch_size = 1
    monitor = {monitor}
    save_path = last.safetensors
    save_best_path = best.safetensors
    [Optimizer]
    type = adam
    [LearningRateScheduler]
    type = exponential
    learning_rate = 0.02
    decay_rate = 0.1
    decay_steps = 120
    [train_set]
    type = boxes
    path = data
    [valid_set]
    type = boxes
    path = data
    [input]
    type = input
    input_shape = 3:32:32
    [pooled]
    type = pooling2d
    pooling = average
    pool_size = 4, 4
    stride = 4, 4
    [features]
    type = flatten
    [score_logits]
    type = fully_connected
    unit = 32
    weight_initializer = zeros
    bias_initializer = -3
    [scores]
    type = reshape
    target_shape = 2:4:4
"""
BOX_HEAD = """
    [box_logits]
    type = fully_connected
    unit = 64
    weight_initializer = zeros
    input_layers = features
    [boxes]
    type = reshape
    target_shape = 4:4:4
    [output]
    type = detection
    input_layers = scores, boxes
"""


def write_model(directory, finds_boxes=True):
    head = BOX_HEAD if finds_boxes else "    [output]\n    type = detection\n"
    return write_ini(directory, MODEL.format(monitor="map" if finds_boxes else "f1") + head)


def score_image(metric, detections, boxes):
    metric.add_image(
        np.array(detections, np.float32).reshape(-1, 6), np.array(boxes, np.float32).reshape(-1, 6)
    )
    return metric


def test_average_precision_of_a_known_curve():
    """A hit, a miss, and a hit at an IoU of 0.625, of two objects. A crowd and a difficult box are ignored."""
    boxes = [
        (0, 0, 0, 0.25, 0.25, 1),
        (0, 0.5, 0, 1, 0.25, 1),
        (0, 0, 0.5, 0.5, 1, 2),
        (0, 0.75, 0.75, 1, 1, 3),
    ]
    detections = [
        *[(0, 0, 0.5, 0.125, 0.625, 0.95)] * 2,
        (0, 0.75, 0.75, 1, 1, 0.95),
        (0, 0, 0, 0.25, 0.25, 0.9),
        (0, 0, 0, 0.25, 0.25, 0.8),
        (0, 0.5, 0, 0.8125, 0.25, 0.7),
        (1, 0, 0, 0.25, 0.25, 0.1),
    ]
    result = score_image(BoxScores(Detector("ab", True, 100), 0.75), detections, boxes).compute(TOTALS)
    map50 = (51 + 50 * 2 / 3) / 101
    assert (result["map50"], result["map"]) == pytest.approx((map50, 0.3 * map50 + 0.7 * 51 / 101))
    assert (result["precision"], result["recall"], result["f1"]) == (0.5, 0.5, 0.5)
    assert [(each.samples, each.map50) for each in result["classes"]] == [(2, result["map50"]), (0, None)]


def test_centres_match_the_nearest_free_box_and_calibrate_the_threshold():
    boxes = [(0, 0, 0, 0.6, 0.2, 1), (0, 0.3, 0, 0.7, 0.2, 1), (1, 0.91, 0.91, 0.92, 0.92, 1)]
    cells = [
        (0, 0.4, 0, 0.6, 0.2, 0.9),
        (0, 0, 0, 0.2, 0.2, 0.8),
        (1, 0.8, 0.8, 1, 1, 0.6),
        (0, 0.2, 0, 0.4, 0.2, 0.4),
    ]
    result = score_image(CentreScores(Detector("ab", False, 100), None), cells, boxes).compute(TOTALS)
    assert (result["f1"], result["threshold"]) == (1, 0.51)


def create_random_images(random):
    """Yield detections and boxes in pixels of 256 x 128. Coarse corners and scores make ties common."""
    for image_id in range(150):
        starts = 4 * random.integers(0, 20, (random.integers(0, 12), 2))
        corners = np.hstack([starts, starts + 4 * random.integers(1, 12, starts.shape)])
        flags = random.choice([1, 2], len(corners), p=[0.85, 0.15])
        boxes = np.column_stack([random.integers(0, 3, len(corners)), corners, flags])
        count = 500 if image_id % 3 == 0 else random.integers(0, 30)
        detections = np.vstack([boxes, [(3, 0, 0, 20, 20, 1)]])[random.integers(0, len(boxes) + 1, count)]
        detections[:, 1:5] += random.integers(0, 2, (count, 4)) * random.integers(0, 4, (count, 1))
        scores = -np.sort(-random.integers(1, 64, count)) / 64
        yield np.column_stack([detections[:, :5], scores]), boxes.astype(float)


def to_coco_box(left, top, right, bottom):
    return {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}


def assert_equal_to_pycocotools(actual, dataset, results, tolerance=1e-9):
    *expected, by_class = call_peer("coco:evaluate_boxes", dataset, results)
    assert 0 < actual["map"] < actual["map50"]
    assert [actual["map"], actual["map50"]] == pytest.approx(expected, abs=tolerance)
    classes = [each if isinstance(each, dict) else vars(each) for each in actual["classes"]]
    values = [[-1 if each[name] is None else each[name] for name in ("map", "map50")] for each in classes]
    np.testing.assert_allclose(values, by_class, atol=tolerance)


@pytest.mark.peers
def test_merged_metrics_equal_pycocotools():
    shards, annotations, results = [BoxScores(Detector("abcd", True, 500), 0.5) for _ in range(2)], [], []
    for image_id, (detections, boxes) in enumerate(create_random_images(np.random.default_rng(0))):
        scale = 1, 256, 128, 256, 128, 1
        score_image(shards[image_id >= 100], detections / scale, boxes / scale)
        for rows, records in ((boxes, annotations), (detections, results)):
            for class_index, *corners, last in rows.tolist():
                own = (
                    {"id": len(records) + 1, "iscrowd": int(last == 2)} if rows is boxes else {"score": last}
                )
                records.append(
                    {"image_id": image_id, "category_id": int(class_index), **to_coco_box(*corners), **own}
                )
    shards[0].merge(shards[1])
    images, categories = ([{"id": index} for index in range(count)] for count in (150, 4))
    dataset = {"images": images, "categories": categories, "annotations": annotations}
    assert_equal_to_pycocotools(shards[0].compute(TOTALS), dataset, results)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector")
    formats.write_roboflow_yolo(directory / "data")
    formats.write_file(
        directory / "data/data.yaml", "train: train/images\nval: valid/images\nnames: [cat, '=dog']\n"
    )
    model = write_model(directory)
    return model, nntrainer("train", model, "--epochs", 50, "--json", "--threads", 1).json


def test_eval_repeats_the_best_epoch(trained):
    model, training = trained
    result = nntrainer("eval", model, "--json").json
    assert result["map50"] == result["f1"] == 1
    assert result["map"] == training["best_valid"]["map"]
    assert [(each["name"], each["samples"]) for each in result["classes"]] == [("cat", 1), ("=dog", 2)]
    assert "mAP50" in nntrainer("eval", model, "--data", model.parent / "data/train").out


def test_a_key_overrides_the_calibrated_threshold(trained):
    result = nntrainer("eval", trained[0], "--set", "output.decision_threshold=0.9999", "--json").json
    assert (result["threshold"], result["recall"], result["map50"]) == (0.9999, 0, 1)


def test_boxes_are_in_the_pixels_of_the_original_in_every_format(trained, tmp_path):
    model, images = trained[0], trained[0].parent / "data/valid/images"
    records = nntrainer("infer", model, images, "--json").json["predictions"]
    for record, (_, boxes) in zip(records, formats.IMAGES.values(), strict=True):
        found = sorted(record["boxes"], key=lambda box: box["left"])
        assert [box["class"] for box in found] == [("cat", "=dog")[box[0]] for box in boxes]
        np.testing.assert_allclose(
            [list(box.values())[2:] for box in found], [box[1:] for box in boxes], atol=3
        )
    opened = Model.load(model).compile(False).initialize().load_weights(model.parent / "best.safetensors")
    assert opened.predict(images) == records
    header, *rows = csv.reader(nntrainer("infer", model, images, "--format", "csv").out.splitlines())
    assert header == ["file", "row", "class", "score", "left", "top", "right", "bottom"]
    assert rows[2][2:] == ["'=dog", *map(str, list(records[1]["boxes"][0].values())[1:])]
    assert rows[3:] == [[str(images / "empty.png"), *[""] * 7]]
    lines = nntrainer("infer", model, images).out.splitlines()
    assert "b.png: =dog " in lines[1] and lines[2].endswith(": no objects")

    exif = Image.Exif()
    exif[0x0112] = 6
    formats.draw_image("b", "valid").transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    assert (
        json.loads(nntrainer("infer", model, tmp_path / "b.png", "--format", "jsonl").out)["boxes"]
        == (records[1]["boxes"])
    )


def test_drawing_writes_copies_and_replaces_nothing(trained, tmp_path):
    model, images = trained[0], trained[0].parent / "data/valid/images"
    nntrainer("infer", model, images, "--draw", tmp_path / "drawn")
    for name, (size, boxes) in formats.IMAGES.items():
        with (
            Image.open(tmp_path / f"drawn/{name}.png") as copy,
            Image.open(images / f"{name}.png") as original,
        ):
            assert copy.size == size and (copy.tobytes() != original.tobytes()) == bool(boxes)
    assert "new or empty" in nntrainer("infer", model, images, "--draw", tmp_path / "drawn", status=2).err
    assert "lies in the input" in nntrainer("infer", model, images, "--draw", images, status=2).err
    nntrainer("infer", model, images / "a.png", "--draw", images, status=2)


@pytest.mark.parametrize("option", ["--embeddings", "--top=2"])
def test_options_of_classifiers_are_rejected(trained, option):
    assert "a detector" in nntrainer("infer", trained[0], trained[0].parent / "data", option, status=2).err


def test_a_centre_only_detector(tmp_path):
    formats.write_roboflow_voc(tmp_path / "data")
    model = write_model(tmp_path, finds_boxes=False)
    nntrainer("train", model, "--threads", 1)
    result = nntrainer("eval", model, "--json").json
    assert result["f1"] == 1 and "map" not in result
    (record,) = nntrainer("infer", model, tmp_path / "data/valid/b.png", "--json").json["predictions"]
    (centre,) = record["centres"]
    assert centre["class"] == "dog" and abs(centre["x"] - 4) <= 2 and abs(centre["y"] - 24) <= 6


AUGMENTATION = [f"--set=train_set.{key}" for key in ("flip=true", "zoom=1.2", "brightness=0.1")]


def test_resuming_repeats_an_unbroken_run(tmp_path):
    results = []
    for name, last_epochs in (("whole", [4]), ("resumed", [2, 4])):
        formats.write_roboflow_coco(tmp_path / name / "data")
        train = "train", write_model(tmp_path / name), *AUGMENTATION, "--resume", "--json", "--threads", 1
        results.append([nntrainer(*train, "--epochs", each).json["valid"] for each in last_epochs][-1])
    assert results[0] == results[1]


@pytest.fixture
def generated(tmp_path):
    subprocess.run([sys.executable, ROOT / "datasets/objects/make.py", tmp_path / "data"], check=True)
    return write_model(tmp_path)


@pytest.mark.peers
def test_eval_equals_pycocotools_on_the_pixels_that_infer_gives(generated):
    nntrainer("train", generated, "--set=model.batch_size=4", "--epochs", 3, "--threads", 1)
    data, annotations, results = generated.parent / "data", [], []
    options = "--set=output.decision_threshold=0.01", "--json"
    for image_id, record in enumerate(
        nntrainer("infer", generated, data / "images/val", *options).json["predictions"]
    ):
        for line in (data / f"labels/val/{image_id:03}.txt").read_text().splitlines():
            index, x, y, width, height = np.multiply(
                list(map(float, line.split())), (1, 128, 96, 128, 96)
            ).tolist()
            box = to_coco_box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(index)}
            annotations.append(ids | box | {"iscrowd": 0})
        for name, score, *corners in map(dict.values, record["boxes"]):
            ids = {"image_id": image_id, "category_id": ("disc", "square").index(name)}
            results.append(ids | to_coco_box(*corners) | {"score": score})
    images, categories = ([{"id": index} for index in range(count)] for count in (30, 2))
    dataset = {"images": images, "categories": categories, "annotations": annotations}
    # `infer` rounds to a hundredth of a pixel, which can move one box across one IoU threshold.
    assert_equal_to_pycocotools(nntrainer("eval", generated, "--json").json, dataset, results, 0.005)


@pytest.mark.slow
def test_every_command_keeps_its_minimum_budget(generated):
    at_minimum("train", generated, *AUGMENTATION, "--epochs", 1, "--threads", 1)
    at_minimum("eval", generated, "--threads", 1)
    at_minimum(
        "infer", generated, generated.parent / "data/images/test", "--draw", generated.parent / "drawn"
    )


@needs_mpi
def test_ranks_merge_their_records(generated):
    result = mpiexec(
        (2, "train", generated, *AUGMENTATION, "--set=model.batch_size=4", "--epochs", 2, "--json")
    ).json
    expected = nntrainer("eval", generated, "--json").json["map"]
    assert result["best_valid"]["map"] == pytest.approx(expected) and expected > 0
