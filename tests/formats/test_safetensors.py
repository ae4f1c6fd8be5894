"""Safetensors files, against the `safetensors` library, and what both formats promise."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.formats.sources import array_source
from tests.formats.support import HEAD, assert_same, model_of, randomised
from tests.support import write_ini

CONVOLUTION = HEAD.replace("1:1:3", "3:6:6") + "[conv]\ntype = conv2d\nfilters = 10\nkernel_size = 3,2\n"


def test_the_library_reads_ours_and_we_read_the_librarys(tmp_path, engine):
    path, ini = tmp_path / "w.safetensors", write_ini(tmp_path, CONVOLUTION)
    model = randomised(Model.load(ini, engine=engine))
    model.save(path)
    weights = load_file(path)
    assert_same(weights, model.get_weights())
    assert weights["conv:filter"].shape == (10, 3, 3, 2)
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["nntrainer"])["version"] == 2
    for dtype in (np.float32, np.float16, np.float64):
        theirs = {name: values.astype(dtype) for name, values in weights.items()}
        save_file(theirs, path, {"format": "pt"})
        assert_same(Model.load(ini, engine=engine).load_weights(path).get_weights(), theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out:bias": None}, "has no tensor 'out:bias'"),
        ({"extra:bias": np.ones(2, np.float32)}, "no place for extra:bias"),
        ({"out:weight": np.ones((2, 5), np.float32)}, r"\(2, 5\), and the model needs \(5, 2\)"),
        ({"out:bias": np.float32([1, np.nan])}, "'out:bias' holds a NaN"),
        ({"out:bias": np.float16([1, np.inf])}, "'out:bias' holds a NaN"),
        ({"out:bias": np.float64([1, 1e300])}, "'out:bias' holds a NaN"),
        ({"out:weight": np.ones((5, 2), np.int8)}, "'out:weight' holds I8 codes"),
        ({"out:bias": np.ones(2, bool)}, "'out:bias' has type BOOL"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    tensors = model_of(tmp_path).get_weights() | change
    save_file(
        {name: values for name, values in tensors.items() if values is not None}, tmp_path / "w.safetensors"
    )
    with pytest.raises(InputError, match=message):
        model_of(tmp_path).load_weights(tmp_path / "w.safetensors").allocate()


def test_a_file_of_record_version_1_still_loads(tmp_path):
    """It has one weight of each type. All values are exact in each."""
    text = HEAD + "".join(
        f"[{name}]\ntype = fully_connected\nunit = 3\n" for name in ("fp32", "fp16", "qint8", "q4_0")
    )
    model = model_of(tmp_path, text, continue_train=True, optimizer__type="sgd")
    weights = model.load_weights(Path(__file__).with_name("version1.safetensors")).get_weights()
    small = [[-8, 1, 2], [3, 4, 5], [6, 7, 0]]
    for name, expected in {"fp32": small, "fp16": small, "q4_0": small, "qint8": 127 * np.eye(3)}.items():
        np.testing.assert_array_equal(weights[f"{name}:weight"], expected)
        np.testing.assert_array_equal(weights[f"{name}:bias"], [0.5, 1.5, 2.5])
    assert model._run.preprocessing.get_head()["classes"] == ("a", "b", "c")
    assert (model._run.progress.epoch, model._run.progress.iteration) == (2, 14)


def test_a_later_record_version_is_rejected(tmp_path):
    save_file(model_of(tmp_path).get_weights(), tmp_path / "w.safetensors", {"nntrainer": '{"version": 3}'})
    with pytest.raises(InputError, match="later release"):
        model_of(tmp_path).load_weights(tmp_path / "w.safetensors")


@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
@pytest.mark.parametrize(
    ("storage", "value", "message"), [("FP32", np.nan, "NaN"), ("FP16", 1e5, "FP16 ends at 65504")]
)
def test_a_failed_save_leaves_the_old_file(tmp_path, name, storage, value, message):
    model = model_of(tmp_path, model_tensor_type=f"{storage}-FP32")
    model.save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    # As a run that diverged would: `set_weights` itself rejects a NaN.
    model._run.write({"out:weight": array_source(np.full((5, 2), value))})
    with pytest.raises(RunError, match=f"'out:weight' holds .*{message}.*left as it was"):
        model.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
@pytest.mark.parametrize("storage", ["FP32", "FP16", "QINT8", "Q4_0"])
def test_no_second_copy_of_a_large_weight_is_made(tmp_path, name, storage):
    """A filter and a matrix of 8 MiB each. The arena is mapped, so it is not traced."""
    text = (
        HEAD.replace("1:1:3", "256:2:2")
        + "[conv]\ntype = conv2d\nfilters = 2048\nkernel_size = 2\nflatten = true\n"
    )
    text += "[dense]\ntype = fully_connected\nunit = 1024\n"
    plain = model_of(tmp_path, text, False)
    typed = model_of(tmp_path, text, False, model_tensor_type=f"{storage}-FP32")
    tracemalloc.start()
    try:
        plain.save(tmp_path / name)
        typed.load_weights(tmp_path / name).save(tmp_path / name)
        plain.load_weights(tmp_path / name)
        typed.load_weights(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 2**20
    finally:
        tracemalloc.stop()
