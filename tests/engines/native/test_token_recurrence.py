"""The short convolution and the gated delta rule, in C against NumPy."""

import numpy as np
import pytest

from nntrainer_cli.ops.causal_convolution import (
    CausalConvolution,
    CausalConvolutionGradient,
    CausalConvolutionWeightGradient,
    StatefulCausalConvolution,
)
from nntrainer_cli.ops.delta_rule import DeltaRule, DeltaRuleGradient, StatefulDeltaRule
from tests.engines.native.harness import NUMPY, assert_close, check, engines, normal, run


def create_positions(*lengths):
    """A negative length stands for so many rows of padding."""
    parts = [np.arange(length) if length > 0 else np.full(-length, -1) for length in lengths]
    return np.concatenate(parts).astype(np.int32)


def create_delta_inputs(kernel, row_count, decay_rate=0.1):
    width = 2 * kernel.key_heads * kernel.key_depth + kernel.value_heads * kernel.value_depth
    log_decay = -decay_rate * (0.5 + np.abs(normal(row_count, kernel.value_heads, seed=1)))
    return (
        normal(row_count, width),
        log_decay,
        1 / (1 + np.exp(normal(row_count, kernel.value_heads, seed=2))),
    )


def run_in_float64(kernel, *inputs):
    return run(
        NUMPY, kernel, *(x.astype(float) if x is not None and x.dtype.kind == "f" else x for x in inputs)
    )


STREAMS = pytest.mark.parametrize(
    "positions", [None, create_positions(70, 1, -2, 2, 20, -3)], ids=["even", "packed"]
)


@STREAMS
@pytest.mark.parametrize(("width", "taps", "has_bias"), [(5, 2, True), (531, 4, False)])
def test_convolution(positions, width, taps, has_bias):
    x, dy, weight = normal(98, width), normal(98, width, seed=1), normal(width, taps)
    check(CausalConvolution(14), x, weight, normal(width) if has_bias else None, positions)
    check(CausalConvolutionGradient(14), dy, weight, positions)
    check(CausalConvolutionWeightGradient(14, taps, has_bias), dy, x, positions)


@STREAMS
@pytest.mark.parametrize("sizes", [(1, 1, 5, 3), (2, 4, 37, 64), (1, 3, 64, 35)], ids=str)
def test_delta_rule(positions, sizes):
    kernel = DeltaRule(*sizes, 14)
    inputs = (*create_delta_inputs(kernel, 98), positions)
    check(kernel, *inputs)
    check(DeltaRuleGradient(*sizes, 14), normal(98, sizes[1] * sizes[3], seed=3), *inputs)


@pytest.mark.parametrize("decay_rate", [0.001, 12])
def test_the_decay_gradient_is_accurate_on_a_long_sequence(decay_rate):
    """At a rate of 12 it is a thousand times smaller than the terms that cancel in it."""
    kernel = DeltaRuleGradient(1, 1, 16, 16, 600)
    inputs = normal(600, 16, seed=3), *create_delta_inputs(kernel, 600, decay_rate), None
    expected = run_in_float64(kernel, *inputs)[1]
    for engine in engines():
        assert np.abs(run(engine, kernel, *inputs)[1] - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_sample_has_the_same_bits_wherever_it_is_packed():
    forward, backward = DeltaRule(2, 2, 8, 8), DeltaRuleGradient(2, 2, 8, 8)
    arrays = normal(100, 16, seed=3), *create_delta_inputs(forward, 100), create_positions(23, 70, -7)
    for engine in engines():
        for kernel, inputs in ((forward, arrays[1:]), (backward, arrays)):
            packed = [y[23:93] for y in run(engine, kernel, *inputs)]
            assert_close(run(engine, kernel, *(x[23:93] for x in inputs)), packed, 0)


#: The (slot, first position, token count) of the sequences in each of several runs. The last one reuses a slot.
RUNS = [[(2, 0, 1), (0, 0, 9)], [(0, 9, 1), (-1, -1, 1), (2, 1, 5)], [(2, 6, 4), (0, 0, 3)]]


@pytest.mark.parametrize("is_convolution", [True, False])
def test_generation_in_chunks_and_slots_gives_what_whole_samples_do(is_convolution):
    if is_convolution:
        whole, stateful, state_shape = CausalConvolution(10), StatefulCausalConvolution(), (3, 300)
        inputs, weights = [normal(30, 300)], [normal(300, 4), normal(300)]
    else:
        whole, stateful = DeltaRule(2, 4, 9, 40, 10), StatefulDeltaRule(2, 4, 9, 40)
        inputs, weights, state_shape = create_delta_inputs(whole, 30), [], whole.state_shape
    for engine in (NUMPY, *engines()):
        [expected] = run(engine, whole, *inputs, *weights, None)
        states = np.full((3, *state_shape), np.nan, np.float32)
        for sequences in RUNS:
            tokens = [(slot, first + n) for slot, first, count in sequences for n in range(count)]
            slots, positions = np.array(tokens, np.int32).T
            rows = 10 * slots + positions
            y, states = run(engine, stateful, *(x[rows] for x in inputs), *weights, positions, slots, states)
            assert_close([y], [expected[rows] * (slots >= 0)[:, None]], 1e-5)
        assert np.isnan(states[1]).all()
