"""The kernels of a language model under `compute_type = INT8`."""

import numpy as np
import pytest

from nntrainer_cli.ops.causal_attention import CachedAttention, KvCacheUpdate
from nntrainer_cli.ops.dynamic_int8 import DynamicInt8MatMul, round_to_int8
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.experts import ExpertMatMul
from nntrainer_cli.ops.vocabulary import Score
from nntrainer_cli.quantization.types import ENCODED_TYPES
from tests.engines.native.harness import NUMPY, check, engines, native_engine, normal, run
from tests.engines.native.test_experts import EXPERT_COUNT, create_indices
from tests.engines.native.test_text import matrix

pytestmark = pytest.mark.on_host("the GPU engine has no int8")
BLOCK_TYPES = [name for name, each in ENCODED_TYPES.items() if each.block_size > 1]


def assert_rows_are_independent(kernel, row_positions, *inputs):
    """Slices of the inputs at `row_positions`, on any thread count, give the bits that the whole gives."""
    for engine in engines():
        [whole] = run(native_engine(2, engine.target.instruction_set), kernel, *inputs)
        for rows in (slice(0, 1), slice(1, 3), slice(3, 8), slice(-1, None)):
            sliced = (x[rows] if position in row_positions else x for position, x in enumerate(inputs))
            np.testing.assert_array_equal(run(engine, kernel, *sliced)[0], whole[rows])


def test_each_group_has_its_own_scale():
    x = np.zeros((3, 32), np.float32)
    x[0, :4], x[1, :2] = (-254, 3, 5, 0.9), (127 / 64, 0.02)
    rounded = round_to_int8(x, np.empty_like(x))
    assert rounded[:, :4].tolist() == [[-254, 4, 4, 0], [127 / 64, 1 / 64, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("storage", BLOCK_TYPES)
@pytest.mark.parametrize("allows_dot_product", [True, False])
def test_matmul_in_every_block_type(storage, allows_dot_product):
    width = 512 if ENCODED_TYPES[storage].block_size == 256 else 352
    encoding, packed = matrix(storage, 37, width)
    kernel, x = DynamicInt8MatMul(encoding, True, allows_dot_product), normal(6, width)
    x[1, :64] = 0
    check(kernel, x, packed, normal(37))


@pytest.mark.parametrize("storage", BLOCK_TYPES)
def test_the_largest_codes_do_not_saturate(storage):
    encoding = Encoding(storage, (2, 256))
    blocks = np.full(
        (encoding.size_bytes // encoding.type.block_bytes, encoding.type.block_bytes), 255, np.uint8
    )
    if storage == "Q8_0":
        blocks[...] = np.repeat([127, 128], len(blocks) // 2)[:, None]
    blocks.view("<f2")[:, encoding.type.float16_fields] = 2**-6
    x = np.float32([[1], [-1]]).repeat(256, axis=1)
    check(DynamicInt8MatMul(encoding, True, allows_dot_product=False), x, blocks.reshape(-1), None)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 32), (5, 3, 64), (1, 300, 288), (133, 48, 64)])
def test_matmul_shapes(m, n, k):
    encoding, packed = matrix("Q5_0", n, k)
    check(DynamicInt8MatMul(encoding, True), normal(m, k), packed, None)


@pytest.mark.parametrize("storage", ["FP32", "BF16", "QINT8", "Q8_0"])
@pytest.mark.parametrize("transposed", [True, False])
def test_other_matrices_are_multiplied_in_float32(storage, transposed):
    encoding, values = matrix(storage, 45, 270)
    kernel, (n, k) = DynamicInt8MatMul(encoding, transposed), (45, 270) if transposed else (270, 45)
    assert not kernel.rounds_inputs
    check(kernel, normal(35, k), values, normal(n))
    assert_rows_are_independent(kernel, {0}, normal(35, k), values, normal(n))


@pytest.mark.parametrize("storage", ["Q8_0", "Q4_K", "Q6_K"])
def test_a_row_does_not_depend_on_the_others(storage):
    encoding, packed = matrix(storage, 70, 512)
    assert_rows_are_independent(DynamicInt8MatMul(encoding, True), {0}, normal(11, 512), packed, normal(70))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("storage", ["Q8_0", "Q4_1"])
def test_a_value_that_is_not_finite_reaches_its_row(storage, value):
    (encoding, packed), x = matrix(storage, 20, 64), normal(2, 64)
    x[0, 37] = value
    for engine in (NUMPY, *engines()):
        [y] = run(engine, DynamicInt8MatMul(encoding, True), x, packed, None)
        assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_scores_and_experts_round_their_inputs():
    encoding, table = matrix("Q8_0", 36, 64)
    labels, x = np.int32([3, -1, 35, 50, 0]), normal(5, 64)
    rounded = round_to_int8(x, np.empty_like(x))
    experts, indices = ExpertMatMul(1, 4, True, False, EXPERT_COUNT, encoding), create_indices(5)
    for kernel, inputs in ((Score(0, encoding), (labels, None)), (experts, (indices, None))):
        shape = (5, 1, 64) if kernel is experts else (5, 64)
        expected = run(NUMPY, kernel, rounded.reshape(shape), table, *inputs)
        check(kernel.in_dynamic_int8(), x.reshape(shape), table, *inputs, expected=expected)
        check(kernel.in_dynamic_int8(), x.reshape(shape), table, *inputs)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("heads", "key_heads", "depth", "window", "softcap"),
    [(6, 2, 64, 0, 0), (2, 2, 10, 140, 2), (5, 1, 80, 3, 0)],
)
def test_attention_over_several_segments(dtype, heads, key_heads, depth, window, softcap):
    positions = np.int32([*range(240, 275), 0, 298, -1])
    slots = np.int32([1] * 35 + [2, 0, -1])
    keys, values = (normal(3, 299, key_heads * depth, seed=seed).astype(dtype) for seed in (1, 2))
    for cache in (keys, values):
        cache[1, 275:] = cache[2, 1:] = np.nan
    kernel, q = CachedAttention(heads, key_heads, 0.2, window, softcap=softcap), normal(38, heads * depth)
    check(kernel, q, keys, values, positions, slots)
    check(kernel, q[-3:], keys, values, positions[-3:], slots[-3:])
    assert_rows_are_independent(kernel, {0, 3, 4}, q, keys, values, positions, slots)


def test_a_float16_cache_is_rounded_as_numpy_does():
    caches = np.zeros((2, 2, 5, 19), np.float16)
    positions, slots = np.int32([4, 0, -1]), np.int32([0, 1, -1])
    check(KvCacheUpdate(), positions, slots, normal(3, 19), normal(3, 19, seed=1), *caches, tolerance=0)
