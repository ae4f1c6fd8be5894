"""The loss of DPO."""

import numpy as np
import pytest

from nntrainer_cli.ops.preference import PreferenceLoss, PreferenceLossGradient
from tests.engines.native.harness import check, normal


@pytest.mark.parametrize("members", [[0, 0, 1, 2, 2, 5, 7, 7, 6, -1, -1], [0], [-1, -1]])
@pytest.mark.parametrize("offset_scale", [1, 1e5])
def test_whole_pairs_halves_and_padding(members, offset_scale):
    rows = len(members)
    inputs = normal(rows, 2), np.int32(members), offset_scale * normal(rows).astype(np.float64)
    check(PreferenceLoss(0.3), *inputs)
    check(PreferenceLossGradient(0.3), *inputs, np.array([0.25]))
