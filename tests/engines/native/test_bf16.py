"""Matmuls of bfloat16 operands in C. `.ci/kernels` also runs these on the path for processors with the instructions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.ops.bf16 import round_to_bf16
from nntrainer_cli.ops.channels_last import FILTER_AXES, Convolve, ConvolveFilterGradient, Geometry
from nntrainer_cli.ops.convolution import Conv2d, Conv2dFilterGradient, Conv2dInputGradient
from nntrainer_cli.ops.fused import FusedMatMul, UpdateFromMatMul
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.update import SgdUpdate
from nntrainer_cli.ops.vocabulary import Score, ScoreGradient, ScoreWithDerivatives
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import NUMPY, check, engines, normal, run, step
from tests.engines.native.test_convolution import ODD, SAME, laid_out, operands, reference
from tests.engines.native.test_precision import encoded


def rounded(x):
    return round_to_bf16(x, np.empty(x.shape))


def test_rounding_is_to_the_nearest_with_ties_to_even():
    """Each of the two operands in turn is every kind of value, and the other is 1."""
    exact = (np.arange(0x0100, 0x7F7F, 0x7B, dtype=np.uint32) << 16).view(np.float32)
    above = (exact.view(np.uint32) + 0x10000).view(np.float32)
    tie, even = exact + (above - exact) / 2, np.where(exact.view(np.uint32) & 0x10000, above, exact)
    odd_nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    x = np.concatenate([exact, -tie, np.nextafter(tie, 0), np.nextafter(tie, np.inf), odd_nans])
    x = np.append(x, np.float32([3.4e38, -np.inf]))
    y = np.concatenate([exact, -even, exact, above, np.float32([np.nan] * 3 + [np.inf, -np.inf])])
    kernel, ones = MatMul(bf16=True), np.ones((2, 1), np.float32)
    np.testing.assert_array_equal(run(NUMPY, kernel, x[:, None], ones[:1], None)[0][:, 0], y)
    for engine in engines():
        np.testing.assert_array_equal(run(engine, kernel, x[:, None], ones[:1], None)[0][:, 0], y)
        np.testing.assert_array_equal(run(engine, kernel, ones, x[None], None)[0], [y, y])


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        *((1, 1, 1), (2, 1, 3), (5, 7, 1), (7, 33, 21), (13, 32, 47), (53, 257, 70), (3, 18, 270)),
        (101, 1101, 300),  # several blocks and strips
        *((1, 2101, 5), (1, 3, 2101), (1, 300, 290)),  # a single row
        (9, 4001, 10),  # the threads share the sum
    ],
)
def test_matmul(m, k, n):
    a, b, bias = normal(m, k), normal(k, n, seed=1), normal(n, seed=2)
    y = rounded(a) @ rounded(b)
    for transposes in itertools.product((False, True), repeat=2):
        operands = [x.T.copy() if transposed else x for x, transposed in zip((a, b), transposes, strict=True)]
        check(MatMul(*transposes, bf16=True), *operands, None, expected=[y])
    check(MatMul(bf16=True), a, b, bias)
    residual, gate = normal(m, n, seed=3), normal(m, n, seed=4)
    ended = np.maximum(y + bias + residual, 0) * (gate > 0)
    check(FusedMatMul(MatMul(bf16=True), "relu"), a, b, bias, residual, gate, expected=[ended])


@pytest.mark.parametrize("storage", ["BF16", "FP16", "Q4_0"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 96, 67), (7, 259, 75), (7, 35, 602)])
def test_matmul_with_an_encoded_matrix(storage, m, k, n):
    encoding, packed, b = encoded(storage, k, n)
    x, dy = normal(m, k, seed=1), normal(m, n, seed=2)
    check(PackedMatMul(encoding, bf16=True), x, packed, normal(n, seed=3))
    check(PackedMatMul(encoding, True, True, True), dy, packed, None, expected=[rounded(dy) @ rounded(b).T])


def test_an_update_that_is_joined_to_its_matmul():
    x, dy, weight = normal(5, 19), normal(5, 23), normal(19, 23)
    kernel = UpdateFromMatMul(MatMul(transpose_a=True, bf16=True), SgdUpdate(0.0, 0.0))
    expected = weight - rounded(x).T @ rounded(dy)
    check(kernel, x, dy, step(learning_rate=1), weight, None, None, expected=[expected, None, None])


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(Window((1, 1)), 3, (5, 7), 67, 19),
        Geometry(Window((1, 1)), 1, (1, 1), 1, 1),
        Geometry(Window((1, 1), (2, 2), (1, 0, 0, 1)), 2, (8, 7), 5, 9),
        Geometry(Window((1, 5), (1, 1), (0, 0, 4, 0), (1, 2)), 2, (1, 40), 17, 70),
        Geometry(Window((3, 2), (1, 1), (4, 0, 0, 1), (2, 1)), 2, (3, 4), 50, 47),
        Geometry(Window((2, 2)), 1, (2, 2), 16, 17),
        Geometry(ODD, 2, (7, 9), 47, 18),
        Geometry(SAME, 9, (2, 2), 70, 83),
    ],
)
def test_convolution_in_all_three_directions(geometry):
    x, w, dy = operands(geometry)
    xs, ws, dys = map(rounded, (x, w, dy))
    y = laid_out(geometry, reference(Conv2d, geometry, xs, ws, None))
    dx = laid_out(geometry, reference(Conv2dInputGradient, geometry, dys, ws, None, size=geometry.image))
    dw = reference(Conv2dFilterGradient, geometry, xs, dys, size=geometry.window.size).transpose(FILTER_AXES)
    x, w, dy = laid_out(geometry, x), w.transpose(FILTER_AXES), laid_out(geometry, dy)
    scale, shift = normal(2, geometry.filters) / np.float32([[y.std() + 1], [1]])
    gate = 3 + 3 * x
    forward = Convolve(geometry, relu=True, capped=True, bf16=True)
    ended = np.clip(y * scale + shift + 3 * dy, 0, 6)
    backward = replace(forward, transposed=True, relu=False)
    check(forward, x, w, scale, shift, 3 * dy, None, expected=[ended])
    check(ConvolveFilterGradient(geometry, bf16=True), x, dy, expected=[dw])
    if geometry.window.stride == (1, 1):
        check(backward, dy, w, None, None, x, gate, expected=[(dx + x) * (gate > 0) * (gate < 6)])


@pytest.mark.parametrize("storage", [None, "BF16"])
@pytest.mark.parametrize("rows", [1, 300])
def test_scores_of_tokens(storage, rows):
    """The gradient of a logit that lies beside a tie may be rounded either way, so gradients count as a whole."""
    encoding, packed, values = encoded("BF16" if storage else "FP16", 70, 33)
    encoding, table = (encoding, packed) if storage else (None, values)
    labels = (np.arange(rows, dtype=np.int32) + 5) % 90 - 1
    inputs = normal(rows, 33) / 4, table, labels, normal(rows, 2) + 3
    check(Score(2, encoding, bf16=True), *inputs)
    inputs += (*run(NUMPY, Score(2, encoding, bf16=True), *inputs), normal(rows, 2, seed=1))
    for of_slice in (False,) if encoding else (False, True):
        plain = ScoreGradient(2, encoding, of_slice)
        expected, unrounded = (run(NUMPY, kernel, *inputs)[0] for kernel in (plain.in_bf16(), plain))
        for engine in engines():
            error = np.linalg.norm(run(engine, plain.in_bf16(), *inputs)[0] - expected)
            assert error < np.linalg.norm(unrounded - expected) / 20


def test_derivatives_of_scores_come_from_rounded_exponentials_and_rounded_rows():
    encoding, packed, values = encoded("FP16", 70, 33)
    x, labels, rows = normal(9, 33) / 4, np.arange(9, dtype=np.int32) * 7, rounded(values)
    logits = rounded(x) @ rows.T
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    total = exponentials.sum(axis=1, keepdims=True)
    scores = np.stack([np.log(np.exp(logits).sum(axis=1)), logits[np.arange(9), labels]], axis=1)
    derivatives = np.stack([rounded(exponentials) @ rows / total, rows[labels]], axis=1)
    check(
        ScoreWithDerivatives(0, encoding).in_bf16(),
        x,
        packed,
        labels,
        None,
        None,
        expected=[scores, derivatives],
    )
