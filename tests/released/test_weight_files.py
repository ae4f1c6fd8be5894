"""What each release stored opens here, and means the same. `write.py` made the directories beside this file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released.weight_files import PORTABLE, STOPPED, STORAGES
from tests.support import nntrainer, nntrainer_process
from tests.training.runs import weights_in

RELEASES = sorted(path.parent for path in Path(__file__).parent.rglob("outputs.json"))


@pytest.fixture(
    params=RELEASES, ids=lambda path: path.relative_to(Path(__file__).parent).parts[0], autouse=True
)
def release(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_predicts_as_then(name, *arguments, run=nntrainer):
    assert "warning" not in run("infer", *arguments, "--output", "outputs.npy").err
    expected = json.loads(Path("outputs.json").read_text())[name]
    np.testing.assert_allclose(np.load("outputs.npy")[:4], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("suffix", ["bin", "safetensors"])
@pytest.mark.parametrize("storage", STORAGES)
def test_weights_bring_their_values_columns_statistics_and_classes(storage, suffix, engine):
    Path("table.csv").rename("new.csv")  # so that nothing can be fitted again
    name = f"{storage}.{suffix}"
    options = ["new.csv", "--weights", name, "--engine", engine]
    assert_predicts_as_then(name, "table.ini", *options)
    assert_predicts_as_then(name, "compiled.ini", *options, f"--set=model.model_tensor_type={storage}-FP32")
    assert "élm" in nntrainer("infer", "table.ini", *options).out


@pytest.mark.parametrize("name", STOPPED)
def test_a_checkpoint_from_mid_epoch_resumes_to_the_unbroken_result(name):
    outcome = nntrainer("train", "table.ini", *PORTABLE, *STOPPED[name], "--save", f"{name}.bin", "--resume")
    assert "resuming in epoch 2, at update 7" in outcome.err and "warning" not in outcome.err
    resumed = weights_in(Path(f"{name}.bin.ckpt"))
    # The bias before a batch normalisation has a gradient of rounding noise, which Adam follows.
    for weight in ("hidden:weight", "norm:gamma", "norm:beta", "classes:weight", "classes:bias"):
        expected = weights_in(Path(f"{name}-unbroken.safetensors"))[weight]
        np.testing.assert_allclose(resumed[weight], expected, atol=2e-3 if name == "half" else 1e-5)


def test_an_imported_model(engine):
    assert_predicts_as_then("imported", "imported/model.ini", "pictures.npy", "--engine", engine)


def test_the_example_plug_in_with_its_weights_and_its_checkpoint():
    options = ["--plugin", "plugin.py"]
    weights = ["--weights", "plugin.safetensors"]
    assert_predicts_as_then("plugin", "plugin.ini", "table.csv", *options, *weights, run=nntrainer_process)
    options += ["--save", "plugin.safetensors", "--resume", "--epochs", 3, "--json"]
    assert nntrainer_process("train", "plugin.ini", *PORTABLE, *options).json["steps"] == 6


def test_a_memory_baseline_still_passes_and_still_catches_growth():
    gate = ["inspect-memory", "table.ini", *PORTABLE, "--baseline", "memory.json"]
    nntrainer(*gate)
    assert "hidden: +" in nntrainer(*gate, "--set", "hidden.unit=64", status=3).err
