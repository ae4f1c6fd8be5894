"""An index that the model computes must be an integer, in exported C as in `infer`."""

import numpy as np
import pytest

from tests.interchange.c.support import export
from tests.layers.cases import section
from tests.support import needs_native, nntrainer, write_ini


@needs_native
@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_a_computed_fraction_is_not_truncated(engine, tmp_path):
    ini = write_ini(
        tmp_path,
        section("model", "batch_size=1")
        + section("negated", "type=negative input_shape=1:1:2")
        + section("table", "type=embedding in_dim=4 out_dim=1"),
    )
    np.float32([10, 11, 12, 13]).tofile(weights := tmp_path / "weights.bin")
    np.save(tmp_path / "x.npy", np.float32([[-1, -2.9999]]))
    error = nntrainer(
        "infer", ini, tmp_path / "x.npy", "--weights", weights, "--engine", engine, status=2
    ).err
    assert "holds the index 2.9999; expected a whole number from 0 to 3" in error
    if engine == "native":
        project = export(ini, "--weights", weights).build()
        assert project.infer([[-1, -3]]).tolist() == [[11, 13]]
        np.float32([-1, -2.9999]).tofile(tmp_path / "x.dat")
        assert (
            "index" in project.model("infer", tmp_path / "x.dat", "-o", tmp_path / "y.dat", status=2).stderr
        )


@pytest.mark.parametrize("keys", ["type=negative", "type=slice axis=3 start_index=1 end_index=2"])
def test_synthetic_samples_give_valid_indices(keys, tmp_path):
    text = section("model", "batch_size=2 loss=mse") + section("optimizer", "type=sgd learning_rate=0.1")
    text += section("first", f"{keys} input_shape=1:1:2") + section(
        "table", "type=embedding in_dim=4 out_dim=1"
    )
    nntrainer("train", write_ini(tmp_path, text), "--smoke", "--steps", 1)
