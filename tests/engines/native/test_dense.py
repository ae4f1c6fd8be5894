import itertools

import numpy as np
import pytest

from nntrainer_cli.ops.activation import FUNCTIONS
from nntrainer_cli.ops.fused import FusedMatMul, UpdateFromMatMul
from nntrainer_cli.ops.linear import ColumnSum, MatMul
from nntrainer_cli.ops.update import Accumulate, AdamUpdate, SgdUpdate
from tests.engines.native.harness import NUMPY, check, engines, normal, run, step

# Single rows and columns, edges of tiles and panels, several blocks of k and n, and a k that threads share.
SIZES = [
    (1, 1, 1),
    (2, 9, 77),
    (205, 1, 41),
    (1, 203, 70),
    (1, 9001, 19),
    (9001, 1, 3),
    (5, 64, 33),
    (7, 17, 1),
    (14, 1, 300),
    (53, 130, 19),
    (131, 301, 270),
    (9, 21, 5003),
    (16, 1100, 70),
    (50, 208, 400),
]
UPDATES = [
    (SgdUpdate(0.0), [None]),
    (SgdUpdate(0.1), [None]),
    (SgdUpdate(0.1, momentum=0.9), [1]),
    (AdamUpdate(0.0, 0.9, 0.999, 1e-7), [1, 2]),
    (AdamUpdate(0.1, 0.8, 0.99, 0.1, torch_ref=True, decoupled_decay=0.5), [1, 2]),
]


def operands(kernel, m, n, k):
    a, b = normal(m, k, seed=1), normal(k, n, seed=2)
    return a.T.copy() if kernel.transpose_a else a, b.T.copy() if kernel.transpose_b else b


def state_of(seeds, *shape):
    return [seed and np.abs(normal(*shape, seed=seed)) for seed in seeds]


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_matmul_with_every_transpose(m, n, k):
    for transposes in itertools.product((False, True), repeat=2):
        kernel = MatMul(*transposes)
        check(kernel, *operands(kernel, m, n, k), None if transposes[0] else normal(n))


def test_matmul_of_every_tile_shape():
    for m, n in itertools.product(range(1, 7), (3, 8, 12, 16, 29, 41, 64)):
        check(MatMul(), normal(m, 5), normal(5, n), normal(n))


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 70, 40), (37, 1, 70), (61, 75, 290), (9, 21, 5003)])
def test_fused_matmul(activation, m, n, k):
    a, b, bias, residual, gate = (
        normal(m, k),
        normal(k, n),
        normal(n),
        normal(m, n, seed=1),
        normal(m, n, seed=2),
    )
    y = FUNCTIONS[activation].value(a.astype(float) @ b + bias + residual)
    medians = 16 if activation == "gelu" else 2  # it makes half of the sums tiny, but not zero
    check(FusedMatMul(MatMul(), activation), a, b, bias, residual, None, expected=[y], medians=medians)
    check(
        FusedMatMul(MatMul(), activation),
        a,
        b,
        bias,
        residual,
        gate,
        expected=[y * (gate > 0)],
        medians=medians,
    )


def test_nan_passes_through_a_fused_relu_and_stays_in_its_row():
    a, b = normal(8, 20), normal(20, 19)
    a[3, 7] = np.nan
    check(FusedMatMul(MatMul(), "relu"), a, b, None, None, None, expected=[np.maximum(a @ b, 0)])


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (1001, 77), (70, 2100)])
def test_column_sum(shape):
    check(ColumnSum(), normal(*shape))


@pytest.mark.parametrize(("kernel", "seeds"), UPDATES)
@pytest.mark.parametrize(("count", "factor"), [(1, None), (37, np.array([0.25])), (20011, None)])
def test_update(kernel, seeds, count, factor):
    check(
        kernel, normal(count, seed=5), factor, step(0.3, iteration=2), normal(count), *state_of(seeds, count)
    )


@pytest.mark.parametrize(("kernel", "seeds"), UPDATES)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (101, 37, 9), (50, 531, 7), (9, 21, 1500)])
def test_update_from_matmul_is_the_matmul_and_then_the_update(kernel, seeds, m, n, k):
    product, rest = MatMul(transpose_a=True), [step(0.3, iteration=2), normal(m, n), *state_of(seeds, m, n)]
    a, b = operands(product, m, n, k)
    expected = run(NUMPY, kernel, a.T @ b, None, *rest)
    padding = [None] * (4 - len(rest))
    check(UpdateFromMatMul(product, kernel), a, b, *rest, *padding, expected=expected + padding)


def test_a_decay_below_the_precision_of_the_weights_counts_on_average():
    kernel, weight = UpdateFromMatMul(MatMul(), SgdUpdate(2e-5)), 1 + np.abs(normal(100, 100))
    a, b = normal(100, 3), normal(3, 100)
    undecayed = weight - 1e-3 * (a.astype(float) @ b)
    for engine in engines():
        updated = run(engine, kernel, a, b, step(1e-3), weight, None, None)[0]
        assert np.mean((undecayed - updated) / weight) == pytest.approx(2e-8, rel=0.1)


@pytest.mark.parametrize("first_part", [0, 1])
def test_accumulate_starts_afresh_with_the_first_part(first_part):
    total = np.full(20011, np.nan, np.float32) if first_part else normal(20011, seed=1)
    check(Accumulate(), normal(20011), step(first_part=first_part), total)
