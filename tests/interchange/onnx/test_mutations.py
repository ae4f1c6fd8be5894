"""A corrupt file gives a result or an InputError."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from tests.interchange.onnx.mutation import attempt
from tests.support import nntrainer, write_ini


def test_corrupt_onnx_models(tmp_path):
    random = np.random.default_rng(0)
    imported = sum(attempt(random.bytes(random.choice([4, 7, 10])), tmp_path) for _ in range(400))
    assert 40 < imported < 360


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 167), st.integers(0, 255)), min_size=1, max_size=3))
def test_corrupt_state_dicts(tmp_path_factory, changes):
    directory = tmp_path_factory.mktemp("state")
    content = bytearray(save({"fc.weight": np.ones((2, 3), np.float32), "fc.bias": np.ones(2, np.float32)}))
    for position, byte in changes:
        content[position % len(content)] = byte
    (directory / "state.safetensors").write_bytes(content)
    ini = write_ini(directory, "[model]\n[fc]\ntype=fully_connected\nunit=2\ninput_shape=3")
    status = nntrainer(
        "import", directory / "state.safetensors", ini, "-o", directory / "w.bin", status=None
    ).status
    assert (status, (directory / "w.bin").exists()) in ((0, True), (2, False))
