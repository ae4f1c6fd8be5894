"""The mel spectrogram against the NumPy kernel."""

import numpy as np
import pytest

from nntrainer_cli.ops.audio import LogMel
from tests.engines.native.harness import NUMPY, check, engines, normal, run


@pytest.mark.parametrize(
    ("shape", "size", "window", "hop", "bands"),
    [
        ((3, 4000), 512, 400, 160, 40),
        ((1, 4), 4, 4, 1, 1),
        ((2, 45), 8, 5, 3, 2),
        ((5, 3001), 2048, 2048, 300, 33),
    ],
)
def test_log_mel(shape, size, window, hop, bands):
    kernel, x = LogMel(size, window, hop, bands, 0.1, np.log1p(80 / 7), size * 7 / 160, 1e-3), normal(*shape)
    (exact,) = run(NUMPY, kernel, x.astype(np.float64))
    check(kernel, x, expected=[exact.astype(np.float32)])


def test_a_frame_does_not_depend_on_its_neighbours():
    kernel, x = LogMel(64, 64, 16, 5, 0, 2, 3, 1e-6), normal(7, 200)
    x[3] = np.nan
    for engine in engines():
        np.testing.assert_array_equal(run(engine, kernel, x)[0][4], run(engine, kernel, x[4:5])[0][0])
