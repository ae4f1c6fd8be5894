import itertools
from typing import get_args

import numpy as np
import pytest

from nntrainer_cli.ops.arithmetic import BatchedMatMul, Binary, Power, Unary, UnaryGradient
from nntrainer_cli.ops.selection import Clip, Compare, Relation, Where
from tests.engines.native.harness import check, normal

each_broadcast = pytest.mark.parametrize(
    ("first", "second"),
    [
        ((1, 1, 1, 1), (1, 1, 1, 1)),
        ((3, 5, 37, 41), (3, 5, 37, 41)),
        ((3, 5, 37, 41), (3, 5, 1, 1)),
        ((1, 5, 1, 19), (3, 5, 7, 19)),
        ((3, 1, 7, 1), (1, 5, 1, 6)),
        ((17, 1, 23, 1), (1, 19, 1, 3)),  # short runs, and several tasks
    ],
)


def with_special_values(x):
    special = np.float32([np.nan, np.inf, -np.inf, 0])[: x.size // 2]
    x.flat[: special.size] = special
    return x


@each_broadcast
def test_binary(first, second):
    for operation in ("add", "subtract", "multiply", "divide"):
        check(Binary(operation), normal(*first), normal(*second, seed=1), tolerance=0)


@each_broadcast
def test_comparisons(first, second):
    a, b = with_special_values(normal(*first).round()), normal(*second, seed=1).round()
    for relation in get_args(Relation):
        check(Compare(relation), a, b, tolerance=0)


@each_broadcast
def test_where(first, second):
    condition, a = with_special_values(normal(*first).round()), with_special_values(normal(*second, seed=1))
    check(Where(), condition, a, normal(1, 1, first[2], 1), tolerance=0)
    check(Where(), condition, None, a, tolerance=0)
    check(Where(), (condition > 0).astype(np.uint8), a, None, tolerance=0)


@pytest.mark.parametrize("count", [1, 19, 9001])
def test_functions_of_one_element(count):
    x, dy = normal(count) * 5, normal(count, seed=1)
    for function in ("sqrt", "sin", "cos", "tan", "exp"):
        check(Unary(function), x, tolerance=1e-6)
        check(UnaryGradient(function), dy, x, tolerance=1e-6)
    for exponent in (-1, -0.7, 0, 0.5, 1, 2, 3):
        check(Power(exponent), x, tolerance=1e-6)
    for low, high in ((-0.7, 0.3), (0, np.inf), (-np.inf, 3.4028235e38), (x[-1].item(), x[-1].item())):
        check(Clip(low, high), with_special_values(x), tolerance=0)


@pytest.mark.parametrize(("in_a", "in_b"), [((1, 1), (1, 1)), ((3, 2), (3, 1)), ((3, 1), (1, 4))])
def test_batched_matmul(in_a, in_b):
    for transpose_a, transpose_b in itertools.product((False, True), repeat=2):
        a, b = normal(*in_a, 53, 9), normal(*in_b, 9, 21)
        kernel = BatchedMatMul(transpose_a, transpose_b)
        check(kernel, a.mT.copy() if transpose_a else a, b.mT.copy() if transpose_b else b)
