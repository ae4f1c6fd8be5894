"""The shipped configs for tables and for IDX files, from training to prediction."""

import csv
import io

import numpy as np
import pytest

from tests.data.support import idx_bytes
from tests.support import ROOT, needs_native, nntrainer

PUMPS = ROOT / "datasets/pumps"


def test_sensor_logs(tmp_path):
    model, weights = ROOT / "configs/pumps.ini", tmp_path / "pumps.safetensors"
    result = nntrainer("train", model, "--set", f"model.save_best_path={weights}", "--json").json
    windows_per_pump = (400 - 32) // 8 + 1
    assert [
        result[split_name]["samples"] / windows_per_pump for split_name in ("train", "valid", "test")
    ] == [27, 9, 12]
    accuracy = nntrainer("eval", model, "--weights", weights, "--json").json["accuracy"]
    assert accuracy > 0.9
    with (PUMPS / "test.csv").open() as file:
        ground_truth = {row["pump"]: row["condition"] for row in csv.DictReader(file)}
    predictions = csv.DictReader(
        io.StringIO(nntrainer("infer", model, PUMPS / "test.csv", "--weights", weights).out)
    )
    assert (
        np.mean([prediction["class"] == ground_truth[prediction["group"]] for prediction in predictions])
        == accuracy
    )


def test_logs_saved_by_a_spreadsheet_give_the_same_weights(tmp_path):
    for path in (PUMPS / "logs").iterdir():
        header, rows = path.read_text().replace(",", ";").replace(".", ",").split("\n", 1)
        text = f"Pump station;;\n\n{header.upper().replace('_', ' ')}\n{rows};;;;;\n"
        (tmp_path / path.name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    train = [
        "train",
        ROOT / "configs/pumps.ini",
        "--steps",
        5,
        "--set",
        f"model.save_best_path={tmp_path}/best.bin",
    ]
    nntrainer(*train, "--save", tmp_path / "clean.bin")
    messy = [*train, "--set", f"train_set.path={tmp_path}/*.csv", "--save", tmp_path / "messy.bin"]
    assert "set 'decimal = comma'" in nntrainer(*messy, status=2).err
    nntrainer(*messy, "--set", "train_set.decimal=comma", "--set", "test_set.decimal=point")
    assert (tmp_path / "messy.bin").read_bytes() == (tmp_path / "clean.bin").read_bytes()


@pytest.mark.slow
@needs_native
def test_idx_files(tmp_path):
    """The config for the full data set, on the shipped slice written as IDX files."""
    model, weights, overrides = ROOT / "configs/fashion_full.ini", tmp_path / "full.safetensors", []
    for split_name, source in (("train", "test"), ("test", "valid")):
        with np.load(ROOT / f"datasets/fashion/{source}.npz") as arrays:
            (tmp_path / f"{split_name}-images-idx3-ubyte.gz").write_bytes(idx_bytes(arrays["x"], packed=True))
            (tmp_path / f"{split_name}-labels-idx1-ubyte.gz").write_bytes(idx_bytes(arrays["y"], packed=True))
        overrides += ["--set", f"{split_name}_set.path={tmp_path}/{split_name}-images-idx3-ubyte.gz"]
    result = nntrainer(
        "train", model, *overrides, "--epochs", 1, "--batch-size", 20, "--save", weights, "--json"
    ).json
    assert result["test"]["accuracy"] > 0.75
    data = tmp_path / "test-images-idx3-ubyte.gz"
    scores = nntrainer("eval", model, "--weights", weights, "--data", data, "--json").json
    assert scores["accuracy"] == result["test"]["accuracy"]
    assert "ankle boot" in nntrainer("infer", model, data, "--weights", weights).out
