import numpy as np
import pytest

from nntrainer_cli.ops.detection import BoxClassError, BoxLoss, BoxLossGradient, ScoreLoss, ScoreLossGradient
from tests.engines.native.harness import NUMPY, check, engines, normal, run

pytestmark = pytest.mark.on_host

DTOTAL = np.array([0.125])


def create_label(sample_count, class_count):
    """Random boxes of every flag, some empty or partly outside the input. The last sample has none."""
    random = np.random.default_rng(0)
    centres, sides = random.random((2, sample_count, 1, 15, 2))
    classes, flags = (random.integers(limit, size=(sample_count, 1, 15, 1)) for limit in (class_count, 3))
    sides = sides**3 - 0.01
    label = np.concatenate([classes, centres - sides / 2, centres + sides / 2, flags], 3, dtype=np.float32)
    label[0, 0, 0] = 0, 0, 0, 1, 1, 1
    label[-1] = 0
    return label


@pytest.mark.parametrize("grid", [(1, 1), (5, 3), (21, 37)])
def test_losses_and_their_gradients(grid):
    label, scores, boxes = create_label(4, 3), 3 * normal(4, 3, *grid), 2 * normal(4, 4, *grid, seed=1)
    check(ScoreLoss(), scores, label)
    check(BoxLoss(), boxes, label)
    # A target near the end of a peak is a difference of rounded squares.
    check(ScoreLossGradient(), scores, label, DTOTAL, tolerance=1e-4)
    expected = run(NUMPY, BoxLossGradient(), boxes, label, DTOTAL)[0]
    for engine in engines():
        np.testing.assert_allclose(
            run(engine, BoxLossGradient(), boxes, label, DTOTAL)[0], expected, atol=1e-6
        )


@pytest.mark.parametrize("class_index", [-1, 3, np.nan])
def test_a_class_without_a_channel_is_rejected(class_index):
    label = create_label(2, 3)
    label[0, 0, 0, 0] = class_index
    for engine in (NUMPY, *engines()):
        with pytest.raises(BoxClassError):
            run(engine, ScoreLoss(), normal(2, 3, 4, 4), label)


def test_a_nan_score_reaches_the_loss():
    scores = normal(2, 3, 4, 5)
    scores[1, 2, 3, 4] = np.nan
    for engine in (NUMPY, *engines()):
        assert np.isnan(run(engine, ScoreLoss(), scores, create_label(2, 3))[0])
