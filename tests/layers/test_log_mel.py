"""The log_mel layer against librosa's numbers, which make_log_mel.py stored."""

from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from tests.layers.cases import Case
from tests.support import compiled

STORED = dict(np.load(Path(__file__).with_name("log_mel.npz")))


@pytest.mark.parametrize("keys", [name[2:] for name in STORED if name.startswith("x ")])
def test_agrees_with_librosa(keys, engine):
    x = STORED[f"x {keys}"]
    probe = Case("log_mel", keys, f"2:1:{len(x)}").probe(3, engine=engine, differentiate=None)
    probe.inputs[0][1, 1, 0], probe.inputs[0][2] = x, 0
    probe.run()
    np.testing.assert_allclose(probe.outputs[0][1, 1], STORED[f"y {keys}"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(probe.outputs[0][2], np.log(1e-6), rtol=1e-6)


@pytest.mark.parametrize(
    ("keys", "shape", "message"),
    [
        ("n_fft=400", "1:1:800", "set 'n_fft = 512' and 'win_length = 400'"),
        ("win_length=513", "1:1:800", "at most n_fft"),
        ("", "1:1:511", "at least 512 samples"),
        ("", "1:2:800", "expected C:1:N"),
        ("f_max=8001", "1:1:800", "half the sample rate"),
        ("f_min=8000", "1:1:800", "less than f_max"),
        ("n_mels=200", "1:1:800", "too narrow"),
    ],
)
def test_mistakes(keys, shape, message):
    with pytest.raises(InputError, match=message):
        compiled(Case("log_mel", keys, shape).model())
