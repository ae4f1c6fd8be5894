"""The C for recurrent cells, attention and layer normalisation, against NumPy."""

import numpy as np
import pytest

from nntrainer_cli.ops.activation import FUNCTIONS
from nntrainer_cli.ops.attention import Attention, AttentionGradient, HeadMix, HeadScores, MaskedSoftmax
from nntrainer_cli.ops.attention_position import AddSinusoids, LogisticMixture, LogisticMixtureGradient
from nntrainer_cli.ops.dropout import Dropout
from nntrainer_cli.ops.layer_norm import LayerNorm, LayerNormGradient
from nntrainer_cli.ops.random import Noise
from nntrainer_cli.ops.recurrent import Delay, Recurrence, RecurrenceGradient, Zoneout
from nntrainer_cli.ops.recurrent_cells import EarlyResetGruCell, GruCell, LstmCell, RnnCell
from tests.engines.native.harness import NUMPY, assert_close, check, engines, normal, run, step

CELLS = [RnnCell, LstmCell, GruCell, EarlyResetGruCell]
NUMPY = NUMPY


def dropout_and_step(samples, rate):
    """A later part of a split batch, so that the first sample's number matters."""
    return (
        (Dropout(rate, Noise(0xFEDCBA77, samples)), step(iteration=3, first_sample=5))
        if rate
        else (None, None)
    )


def check_recurrence(cell, samples, steps, units, reverse=False, starts=False, rate=0.0):
    width, lstm = cell.gates * units, isinstance(cell, LstmCell)
    dropout, now = dropout_and_step(samples, rate)
    w = normal(units, width) * np.float32(0.7 / units**0.5)
    bias = normal(width) if isinstance(cell, GruCell) and steps > 1 else None
    h0 = normal(samples, units, seed=1) if starts else None
    c0 = normal(samples, units, seed=2) if starts and lstm else None
    forward, inputs = (
        Recurrence(cell, reverse, dropout),
        (normal(samples, steps, width), w, bias, h0, c0, now),
    )
    h, inner, sums = expected = run(NUMPY, forward, *inputs)
    check(forward, *inputs, expected=expected)
    check(Delay(reverse), h, h0)
    before = run(NUMPY, Delay(reverse), h, h0)[0] if cell.extra_gates else None
    dc = normal(*h.shape, seed=4) if c0 is not None else None
    backward = RecurrenceGradient(cell, reverse, dropout, starts)
    check(backward, normal(*h.shape, seed=3), dc, sums, inner, w, before, c0, now)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(
    ("samples", "steps", "units", "options"),
    [
        (1, 1, 1, {"starts": True}),
        (7, 5, 19, {"reverse": True, "starts": True, "rate": 0.3}),
        (29, 3, 32, {}),
        (2, 2, 331, {"starts": True}),  # few samples and a large weight: the threads share each step
    ],
)
def test_recurrence(kind, samples, steps, units, options):
    check_recurrence(kind(), samples, steps, units, **options)


@pytest.mark.parametrize(("number", "function"), list(enumerate(FUNCTIONS)))
def test_recurrence_with_any_activation(number, function):
    check_recurrence(CELLS[number % 4](function, "hard_sigmoid"), 3, 3, 5)
    check_recurrence(CELLS[1 + number % 3]("tanh", function), 3, 2, 5)


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("functions", [("softmax", "sigmoid"), ("gelu", "softmax"), ("softmax", "softmax")])
@pytest.mark.on_host("it has no OpenCL version")
def test_recurrence_with_a_softmax(kind, functions):
    check_recurrence(kind(*functions), 3, 3, 19, reverse=True, starts=True, rate=0.3)
    check_recurrence(kind(*functions), 2, 2, 3)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (5, 1, 1, 19), (130, 1, 1, 131)])
def test_zoneout(shape):
    new, old, now = normal(*shape), normal(*shape, seed=1), step(iteration=3, first_sample=5)
    kernel = Zoneout(0.3, Noise(0xFEDCBA77, shape[0]), row=2)
    for pair in ((new, old), (new, None), (None, old)):
        check(kernel, *pair, None, now, tolerance=0)
        check(kernel, *pair, normal(3, shape[3], seed=2), now)


def masks(shape, hidden):
    """Random, with nothing in sight for the second query or in the first 64 keys of the last sample."""
    mask = np.where(normal(*shape, seed=5) > 0.5, np.float32(hidden), normal(*shape, seed=6))
    mask[:, :, 1:2] = mask[-1, :, :, :64] = hidden
    return mask


@pytest.mark.parametrize(
    ("samples", "heads", "queries", "keys", "depths", "options"),
    [
        (1, 1, 1, 1, (1, 1), {}),
        (2, 3, 5, 17, (7, 19), {"rate": 0.4, "mask": ((2, 3, 5, 17), -np.inf)}),
        (3, 1, 50, 70, (16, 3), {"causal": True, "mask": ((3, 1, 1, 70), -np.inf)}),
        (1, 2, 131, 67, (5, 70), {"causal": True, "rate": 0.1}),  # the queries of a head are dealt out
        (1, 1, 101, 300, (66, 4), {"mask": ((1, 1, 101, 300), -1e10)}),
        (3, 2, 100, 100, (8, 8), {"causal": True, "mask": ((3, 1, 100, 100), -np.inf)}),
    ],
)
def test_attention(samples, heads, queries, keys, depths, options):
    dropout, now = dropout_and_step(samples, options.get("rate"))
    settings = heads, depths[0] ** -0.5, options.get("causal", False), dropout
    q, k = normal(samples, queries, heads * depths[0]), normal(samples, keys, heads * depths[0], seed=1)
    mask = masks(*options["mask"]) if "mask" in options else None
    inputs = q, k, normal(samples, keys, heads * depths[1], seed=2), mask, now
    [y] = expected = run(NUMPY, Attention(*settings), *inputs)
    assert np.isfinite(y).all()
    check(Attention(*settings), *inputs, expected=expected)
    check(AttentionGradient(*settings), normal(*y.shape, seed=3), *inputs)


@pytest.mark.parametrize(
    ("samples", "heads", "queries", "keys", "depth"),
    [(1, 1, 1, 1, 1), (2, 3, 1, 17, 1), (2, 3, 5, 1, 40), (3, 2, 53, 70, 19), (1, 2, 300, 2, 3)],
)
def test_attention_with_its_weights_in_sight(samples, heads, queries, keys, depth):
    q, k = normal(samples, queries, heads * depth), normal(samples, keys, heads * depth, seed=1)
    scores = normal(samples, heads, queries, keys)
    check(HeadScores(heads, 0.3), q, k)
    check(HeadMix(0.3), scores, k)
    check(HeadMix(transposed=True), scores, q)
    check(MaskedSoftmax(causal=True), scores, None)
    for shape in ((samples, heads, queries), (samples, 1, queries), (1, heads, 1)):
        check(MaskedSoftmax(causal=shape[0] == 1), scores, masks((*shape, keys), -np.inf))


@pytest.mark.parametrize(("samples", "components", "steps"), [(1, 1, 1), (5, 3, 19), (40, 17, 33)])
@pytest.mark.on_host("it has no OpenCL version")
def test_logistic_mixture(samples, components, steps):
    """A mass is the difference of two numbers near 1, so the reference is in float64 and small ones count less."""
    projection, state = normal(samples, 3 * components) / 2, np.abs(normal(samples, components)) * steps / 2
    lengths = np.resize(np.float32([steps - 0.5, np.nan, -3, np.inf, 2]), (samples, 1))
    dscores, dmean = normal(samples, steps, seed=1), normal(samples, components, seed=2)
    for kernel, *inputs in (
        (LogisticMixture(steps), projection, state, None),
        (LogisticMixture(steps), projection, state, lengths),
        (LogisticMixtureGradient(), projection, state, lengths, dscores, dmean),
        (LogisticMixtureGradient(), projection, state, None, dscores, None),
        (LogisticMixtureGradient(), projection, state, None, None, dmean),
    ):
        exact = run(NUMPY, kernel, *(x if x is None else x.astype(np.float64) for x in inputs))
        check(kernel, *inputs, expected=exact, medians=10)


def test_attention_passes_on_nan():
    q, k = normal(1, 3, 4), normal(1, 20, 4)
    q[0, 1, 2] = np.nan
    for engine in engines():
        [y] = run(engine, Attention(1, 1.0), q, k, k, None, None)
        assert np.isnan(y).any(axis=2).tolist() == [[False, True, False]]


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 2, 9, 7), (9, 1, 130, 67), (1, 1, 5000, 4)])
def test_sinusoids(shape):
    check(AddSinusoids(), normal(*shape), tolerance=1e-6)


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 16), (300, 67), (7, 5003)])
@pytest.mark.parametrize(("centred", "weights"), [(True, 2), (False, 1), (True, 0)])
def test_layer_norm(rows, width, centred, weights):
    x = normal(rows, width) + 3
    gamma, beta = (normal(width, seed=index) if index < weights else None for index in range(2))
    check(LayerNorm(1e-3, centred), x, gamma, beta)
    _, moments = run(NUMPY, LayerNorm(1e-3, centred), x, gamma, beta)
    check(LayerNormGradient(centred, beta is not None), normal(rows, width, seed=3), x, moments, gamma)


def test_layer_norm_of_a_small_spread_about_a_large_mean():
    x = normal(4, 100) + 1000
    exact = (x - x.mean(1, np.float64, keepdims=True)) / x.std(1, np.float64, keepdims=True)
    for engine in engines():
        assert_close(run(engine, LayerNorm(1e-9), x, None, None)[:1], [exact], 1e-4)
