"""The kernels of a mixture of experts, in C against NumPy."""

import numpy as np
import pytest

from nntrainer_cli.ops.experts import (
    ExpertActivation,
    ExpertActivationGradient,
    ExpertMatMul,
    ExpertMatrixGradient,
    Route,
    RouteGradient,
)
from nntrainer_cli.quantization.types import ENCODED_TYPES
from tests.engines.native.harness import NUMPY, check, normal, run
from tests.engines.native.test_text import matrix, stream

EXPERT_COUNT = 6


def create_indices(token_count, top_k=2):
    """Expert 2 gets every token, expert 3 none, and the last rows are padding."""
    logits = normal(token_count, EXPERT_COUNT) + np.float32([0, 0, 100, -100, 0, 0])
    padding_count = token_count // 10
    return run(NUMPY, Route(top_k), logits, stream(token_count - padding_count, fillers=padding_count))[0]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("expert_count", "top_k"), [(1, 1), (5, 5), (32, 8), (131, 19)])
def test_routing(expert_count, top_k, normalize):
    logits, kernel = normal(40, expert_count), Route(top_k, normalize)
    logits[1] = 0.5
    check(kernel, logits, None)
    check(kernel, logits, positions := stream(30, 7, fillers=3))
    indices, weights = run(NUMPY, kernel, logits, positions)
    assert indices[1].tolist() == list(range(top_k))
    assert (indices[-3:] == -1).all() and not weights[-3:].any()
    check(RouteGradient(normalize), logits, indices, weights, normal(40, top_k, seed=3))


def test_a_nan_logit_is_selected():
    logits = np.float32([[1, 2, 3, np.nan, 0]])
    check(Route(2), logits, None, expected=[np.int32([[3, 2]]), np.full((1, 2), np.nan, np.float32)])
    assert run(NUMPY, Route(2), logits, None)[0].tolist() == [[3, 2]]


@pytest.mark.parametrize("storage", ["FP32", *sorted(set(ENCODED_TYPES) - {"QINT8"})])
@pytest.mark.parametrize("token_count", [1, 20])
def test_matmul_in_every_storage_type(storage, token_count):
    encoding, matrices = matrix(storage, 4 * 9, 256)
    indices = create_indices(token_count)
    forward = ExpertMatMul(1, 4, True, False, EXPERT_COUNT, encoding)
    check(forward, normal(token_count, 1, 256), matrices, indices, None)
    backward = ExpertMatMul(1, 4, False, True, EXPERT_COUNT, encoding)
    check(backward, normal(token_count, 2, 9), matrices, indices, normal(token_count, 1, 256))


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("x_rows", "sums"), [(1, False), (2, True), (2, False)])
def test_matmul_of_more_tokens_than_a_chunk(x_rows, sums, transposed, bf16):
    kernel = ExpertMatMul(1, 4, transposed, sums, EXPERT_COUNT, bf16=bf16)
    x = normal(300, x_rows, 21 if transposed else 70)
    check(kernel, x, matrix("FP32", 4 * 70, 21)[1], create_indices(300), None)


@pytest.mark.parametrize("storage", ["FP32", "BF16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("transposed", [True, False])
def test_matmul_that_threads_split_by_columns(storage, transposed):
    encoding, matrices = matrix(storage, 2 * 270, 256)
    kernel = ExpertMatMul(1, 2, transposed, transposed, EXPERT_COUNT, encoding)
    check(kernel, normal(300, 2, 256 if transposed else 270), matrices, create_indices(300), None)


@pytest.mark.parametrize(("storage", "shape"), [("QINT8", (8, 32)), ("Q8_0", (8, 8))])
def test_experts_that_share_scales_are_not_read_packed(storage, shape):
    assert ExpertMatMul(0, 4, True, False, 4).reading_packed(matrix(storage, *shape)[0]) is None


@pytest.mark.parametrize(("left_rows", "right_rows"), [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize(("token_count", "height", "width"), [(1, 2, 5), (150, 70, 1), (150, 3, 90)])
def test_matrix_gradient(left_rows, right_rows, token_count, height, width):
    left, right = normal(token_count, left_rows, height), normal(token_count, right_rows, width, seed=3)
    check(ExpertMatrixGradient(1, 4, EXPERT_COUNT), left, right, create_indices(token_count))


@pytest.mark.parametrize("function", ["swish", "relu", "tanh_gelu"])
@pytest.mark.parametrize("width", [5, 300])
def test_activation(function, width):
    gate_up, weights = normal(9, 2, 2 * width), normal(9, 2, seed=3)
    check(ExpertActivation(function), gate_up, weights)
    check(ExpertActivationGradient(function), gate_up, weights, normal(9, 2, width, seed=4))
