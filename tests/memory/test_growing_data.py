"""Whatever grows with the data is bounded or counted."""

import io
import json
import pickle
import struct

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.runtime.history import EpochRecord, History
from nntrainer_cli.runtime.metrics import Metrics
from tests.support import at_minimum, needs_native, nntrainer, write_ini

pytestmark = needs_native


def classifier(directory, classes, data, batch_size=64):
    text = f"[Model]\nloss = cross\nbatch_size = {batch_size}\nsave_path = w.safetensors\n[Optimizer]\ntype = sgd\n"
    text += f"[train_set]\n{data}\n[out]\ntype = fully_connected\ninput_shape = 4\nunit = {classes}\n"
    return write_ini(directory, text + "activation = softmax\n")


def write_arrays(path, samples, classes):
    random = np.random.default_rng(0)
    np.savez(
        path, x=random.normal(size=(samples, 4)).astype(np.float32), y=random.integers(classes, size=samples)
    )


@pytest.mark.slow
@pytest.mark.parametrize("classes", [256, 1000, 20_000])
def test_scores_of_a_barely_trained_model(tmp_path, classes):
    write_arrays(tmp_path / "data.npz", 100_000_000 // max(classes, 1000), classes)
    path = classifier(tmp_path, classes, "type = numpy\npath = data.npz")
    nntrainer("train", path, "--steps", 1)
    for style in ([], ["--json"]):
        at_minimum("eval", path, "--data", tmp_path / "data.npz", *style)


def test_class_ids_take_four_bytes_and_shares_take_a_row(tmp_path):
    def label_bytes():
        return nntrainer("inspect-memory", path, "--json").json["bytes_by_kind"]["label"]

    path = classifier(tmp_path, 20_000, "type = numpy\npath = data.npz")
    assert label_bytes() == 64 * 4  # also without the data
    write_arrays(tmp_path / "data.npz", 70, 20_000)
    by_number = nntrainer("train", path, "--json").json, (tmp_path / "w.safetensors").read_bytes()
    with np.load(tmp_path / "data.npz") as data:
        x, y = data["x"], data["y"]
    np.savez(tmp_path / "data.npz", x=x, y=(y[:, None] == np.arange(20_000)).astype(np.float32))
    assert label_bytes() == 64 * 4 * 20_000
    by_row = nntrainer("train", path, "--json").json, (tmp_path / "w.safetensors").read_bytes()
    assert (by_row[0]["train"], by_row[1]) == (by_number[0]["train"], by_number[1])


def test_a_caller_may_pass_shares_after_class_ids(tmp_path):
    model = Model.load(classifier(tmp_path, 3, "type = numpy\npath = absent.npz"))
    model.initialize()
    x, y = np.eye(4)[:3], np.arange(3)
    arena_bytes = model.memory_report().arena_bytes
    assert model.evaluate(x, np.eye(3)) == model.evaluate(x, y)
    assert model.memory_report().arena_bytes == arena_bytes
    logs = np.log(model.infer(x).reshape(3, 3))
    assert model.evaluate(x, np.full((3, 3), 1 / 3)).loss == pytest.approx(-logs.mean(), rel=1e-5)
    assert model.evaluate(x, y).loss == pytest.approx(-logs.trace() / 3, rel=1e-5)


@pytest.mark.slow
def test_many_long_class_names(tmp_path):
    rows = [f"{n},1,2,3,{n:05}{'木' * 245}" for n in range(3000)]
    (tmp_path / "data.csv").write_text("\n".join(["a,b,c,d,label", *rows]), encoding="utf-8")
    path = classifier(tmp_path, 3000, "type = csv\npath = data.csv")
    at_minimum("train", path, "--steps", 1)
    at_minimum("eval", path, "--data", tmp_path / "data.csv", "--json")
    at_minimum("infer", path, tmp_path / "data.csv", "--top", 1, "--output", tmp_path / "out.csv")


@pytest.mark.slow
def test_a_long_history(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(4, dtype=np.float32)[:2], y=[0, 1])
    path = classifier(tmp_path, 2, "type = numpy\npath = data.npz")
    path.write_text(path.read_text().replace("save_path = w.safetensors", ""))
    history = at_minimum("train", path, "--epochs", 25_000, "--no-shuffle", "--json").json["history"]
    assert [record["epoch"] for record in history] == list(range(1, 25_001))
    budgets = [
        nntrainer("inspect-memory", path, "--epochs", epochs, "--json").json["overhead_bytes"]["history"]
        for epochs in (25_000, 10**9)
    ]
    assert budgets[0] == budgets[1]


def test_a_history_beyond_its_block_reads_and_pickles_as_a_list():
    records = [
        EpochRecord(n, 2 * n, Metrics(1 / n, 5, {"accuracy": 0.5}), None, 0.25) for n in range(1, 2500)
    ]
    history = History(records)
    assert list(history) == records == list(pickle.loads(pickle.dumps(history)))
    assert (history[-1], history[1020:1030]) == (records[-1], records[1020:1030])
    assert np.concatenate(list(history.untimed())).reshape(-1, 8)[:, 0].tolist() == list(range(1, 2500))


def jpeg_with_a_scan_for_each_colour(size):
    """A grey image's only scan, written three times under a frame of three components."""
    from PIL import Image

    Image.new("L", size, 128).save(grey := io.BytesIO(), "JPEG")
    data = grey.getvalue()
    frame, scan = data.index(b"\xff\xc0"), data.index(b"\xff\xda")
    head = (
        b"\xff\xc0"
        + struct.pack(">HBHHB", 17, 8, size[1], size[0], 3)
        + bytes([1, 17, 0, 2, 17, 0, 3, 17, 0])
    )
    scans = [data[scan : scan + 5] + bytes([component]) + data[scan + 6 : -2] for component in (1, 2, 3)]
    return data[:frame] + head + data[frame + 13 : scan] + b"".join(scans) + data[-2:]


def test_a_baseline_jpeg_of_several_scans_counts_as_held_whole(tmp_path):
    (tmp_path / "three.jpg").write_bytes(jpeg_with_a_scan_for_each_colour((4000, 3000)))
    text = (
        "[Model]\n[i]\ntype = input\ninput_shape = 3:32:32\n[o]\ntype = pooling2d\npooling = global_average\n"
    )
    arguments = ["infer", write_ini(tmp_path, text), tmp_path / "three.jpg", "--json"]
    assert "decode_memory = 7" in at_minimum(*arguments, status=2).err
    capacity = [
        "--set=train_set.type=images",
        "--set=train_set.path=.",
        "--set=train_set.decode_memory=80MiB",
    ]
    assert json.loads(at_minimum(*arguments, *capacity).out)["samples"] == 1
