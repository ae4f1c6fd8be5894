import numpy as np
import pytest

from nntrainer_cli.ops.arithmetic import RoundToHalf
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.half import CastFromHalf, CastToHalf
from nntrainer_cli.ops.linear import PackedMatMul
from nntrainer_cli.ops.packed import Expand
from tests.engines.native.harness import check, engines, normal, run

STORAGES = pytest.mark.parametrize("storage", ["FP16", "QINT8", "Q4_0"])
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def encoded(storage, *shape):
    """An encoding, the bytes of a random weight, and the values that they stand for."""
    encoding = Encoding(storage, shape)
    scales, codes = encoding.encode(lambda: [normal(*shape).reshape(-1)], "weight")
    packed = np.concatenate([scales.view(np.uint8), *codes])
    return encoding, packed, encoding.over(packed)(0, encoding.size).reshape(shape)


def test_every_half_is_widened_exactly():
    check(CastFromHalf(), EVERY_HALF[:-3], None, tolerance=0)
    check(CastFromHalf(), EVERY_HALF[::5].copy(), np.array([0.25]), tolerance=0)


def test_narrowing_rounds_as_numpy_at_and_beside_every_tie():
    exact = EVERY_HALF[:0x7C00].astype(np.float32)
    ties = np.append((exact[1:] + exact[:-1]) / 2, np.float32([65520, 1e30, 1e-30, np.inf, np.nan]))
    x = np.concatenate([exact, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    check(CastToHalf(), x, tolerance=0)
    check(RoundToHalf(), x[::7].copy(), tolerance=0)


@pytest.mark.parametrize("count", [1, 37, 20011])
def test_measured_narrowing_sums_the_squares_and_shows_an_overflow(count):
    x = normal(count)
    check(CastToHalf(measured=True), x, tolerance=1e-6)
    x[-1] = 7e4
    assert all(run(engine, CastToHalf(measured=True), x)[1].item() == np.inf for engine in engines())


@STORAGES
@pytest.mark.parametrize("shape", [(1, 1), (5, 3, 3, 3), (3, 64), (257, 101)])
def test_expand(storage, shape):
    encoding, packed, values = encoded(storage, *shape)
    check(Expand(encoding), packed, expected=[values], tolerance=0)


@STORAGES
@pytest.mark.parametrize("width", [1, 45, 64])
def test_embedding(storage, width):
    encoding, packed, values = encoded(storage, 11, width)
    indices = np.int32([[10, 0, 3], [3, 10, 7]])
    check(Lookup(0, encoding, strict=True), indices, packed, None, expected=[values[indices]], tolerance=0)


@STORAGES
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 300, 290), (2, 70, 1), (7, 129, 64), (101, 33, 10), (9, 5, 513)]
)
def test_product(storage, m, k, n):
    encoding, packed, b = encoded(storage, k, n)
    x, bias, dy = normal(m, k, seed=1), normal(n, seed=2), normal(m, n, seed=3)
    check(PackedMatMul(encoding), x, packed, bias, expected=[x @ b + bias])
    check(PackedMatMul(encoding, transposed=True), dy, packed, None, expected=[dy @ b.T])


@pytest.mark.parametrize("storage", ["BF16", "Q4_K"])
@pytest.mark.parametrize("shape", [(64, 256), (192, 768), (200, 512), (320, 320)])
def test_panels_hold_exactly_the_decoded_values(storage, shape):
    encoding, packed, values = encoded(storage, *shape)
    for transposed, expected in (False, values), (True, values.T):
        identity = np.eye(len(expected), dtype=np.float32)
        check(PackedMatMul(encoding, transposed), identity, packed, None, expected=[expected], tolerance=0)


@pytest.mark.on_host("a device sums in another order for each size")
@pytest.mark.parametrize("storage", ["BF16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("row_count", [2, 7, 11, 16])
def test_a_row_has_the_same_bits_in_a_small_batch(storage, row_count):
    encoding, packed, b = encoded(storage, 37, 256)
    kernel, x, bias = PackedMatMul(encoding, True, by_dots=True), normal(row_count, 256, seed=1), normal(37)
    check(kernel, x, packed, bias, expected=[x @ b.T + bias])
    for engine in engines():
        rows = [run(engine, kernel, row[None], packed, bias)[0] for row in x]
        np.testing.assert_array_equal(run(engine, kernel, x, packed, bias)[0], np.concatenate(rows))
