"""The int8 routines other than convolution give the codes of their NumPy bodies, bit for bit."""

from itertools import permutations

import numpy as np
import pytest

from nntrainer_cli.ops.arithmetic import Broadcast
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.int8 import Dequantize, FakeQuantize, FakeQuantizeGradient, Quantization, Quantize
from nntrainer_cli.ops.int8_activation import Int8Lookup, Int8Softmax
from nntrainer_cli.ops.int8_arithmetic import Int8Add, Int8Multiply
from nntrainer_cli.ops.int8_image import Int8DepthToSpace, Int8Mean, Int8Pad, Int8Pool, Int8Upsample
from nntrainer_cli.ops.int8_rounding import RoundChannels
from nntrainer_cli.ops.shape import Concat, Slice, Split
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import NUMPY, check, native_engine, normal, run, trace_call

pytestmark = pytest.mark.on_host("the GPU engine has no int8")

COARSE, FINE, UNIT = (
    Quantization(float(np.float32(scale)), zero_point)
    for scale, zero_point in ((0.21, -128), (0.013, 17), (1, 0))
)
ALL_CODES = np.arange(-128, 128, dtype=np.int8)
POOL_WINDOWS = [
    Window((2, 2), (2, 2)),
    Window((3, 3), (1, 1), (1, 1, 1, 1)),
    Window((3, 2), (2, 3), (0, 1, 1, 0)),
    Window((9, 7)),
    Window((2, 2), (1, 2), (3, 2, 2, 3)),
]


def draw_codes(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-128, 128, shape, np.int8)


def check_exactly(kernel, *inputs):
    constants = [np.empty(*spec) for spec in getattr(kernel, "get_constant_specs", list)()]
    if constants:
        kernel.fill_constants(None, *constants)
    check(kernel, *inputs, *constants, tolerance=0)


@pytest.mark.parametrize("quantization", [COARSE, FINE, UNIT])
def test_conversions_at_every_half_step(quantization):
    halves = np.arange(-600, 601, dtype=np.float32) * np.float32(quantization.scale / 2)
    special = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, -0.0], np.float32)
    x = np.concatenate(
        [halves, np.nextafter(halves, 1e9), np.nextafter(halves, -1e9), special, normal(20000)]
    )
    check_exactly(Quantize(quantization), x)
    check_exactly(FakeQuantize(*quantization), x)
    check_exactly(FakeQuantizeGradient(*quantization), normal(len(x)), x)
    check_exactly(Dequantize(quantization), np.tile(ALL_CODES, 70)[3:])


@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 45), 0), ((37, 45), 1), ((3, 5, 3, 19), 1), ((300, 700), 1)]
)
def test_a_trainable_weight_is_rounded_by_channel(shape, axis):
    w = normal(*shape)
    np.moveaxis(w, axis, 0)[1] = 0
    check_exactly(RoundChannels(axis), w)


def test_each_channel_has_127_steps_up_to_its_largest_magnitude():
    w = np.array([[-127, 0.5, 1.5, 2.6], [254, 3, 5.2, -0.9]], np.float32)
    expected = np.array([[-127, 0, 2, 3], [254, 4, 6, 0]], np.float32)
    check(RoundChannels(0), w, expected=[expected], tolerance=0)


@pytest.mark.parametrize("quantization", [COARSE, FINE, Quantization(float(np.float32(1e-35)), 127)])
def test_quantizing_a_single_doubtful_value_among_exact_ones(quantization):
    """A vector of values is estimated, unless one of them is near a half step."""
    halves = (np.arange(-256, 256) + 0.5) * quantization.scale
    near = np.outer(halves, 1 + np.array([-8, -3, -1, 0, 1, 3, 8]) * 2.0**-23).ravel()
    values = np.concatenate([near, [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10, 20000 * quantization.scale]])
    x = np.zeros((len(values), 64), np.float32)
    x[np.arange(len(values)), np.arange(len(values)) % 64] = values
    check_exactly(Quantize(quantization), x)


def test_fake_quantization_rounds_and_its_gradient_stops_where_it_clamps():
    x = np.array([-200, -128.5, -128.4, -0.5, 0.49999997, 2.5, 127.4, 127.5, np.nan], np.float32)
    rounded = np.array([-128, -128, -128, -1, 0, 3, 127, 127, np.nan], np.float32)
    check(FakeQuantize(*UNIT), x, expected=[rounded], tolerance=0)
    check(Quantize(UNIT), x, expected=[np.nan_to_num(rounded).astype(np.int8)])
    passed = np.array([0, 0, 2, 2, 2, 2, 2, 0, 0], np.float32)
    check(FakeQuantizeGradient(*UNIT), np.full_like(x, 2), x, expected=[passed], tolerance=0)


@pytest.mark.parametrize(
    "kernel",
    [
        Int8Add(COARSE, FINE, COARSE),
        Int8Add(FINE, COARSE, FINE, (17, 100), subtract=True),
        Int8Add(UNIT, UNIT, Quantization(2.0, 3)),
        Int8Add(UNIT, Quantization(2.0**-3, 1), UNIT, subtract=True),
        Int8Multiply(COARSE, FINE, COARSE, (-100, 127)),
        Int8Multiply(UNIT, UNIT, Quantization(64.0, 0)),
        Int8Multiply(UNIT, COARSE, FINE),
    ],
)
def test_arithmetic_on_every_pair_of_codes(kernel):
    column, row = ALL_CODES[:, None], ALL_CODES[None]
    check_exactly(kernel, *map(np.ascontiguousarray, np.broadcast_arrays(column, row)))
    check_exactly(kernel, column, row)
    check_exactly(kernel, draw_codes(2, 3, 5, 19), draw_codes(2, 1, 1, 19))
    check_exactly(kernel, draw_codes(2, 3, 5, 3), draw_codes(1, 1, 1, 1))


def test_lookup():
    check_exactly(Int8Lookup("hard_swish", FINE, FINE), np.tile(ALL_CODES, 80)[5:])


@pytest.mark.parametrize("quantization", [COARSE, FINE, UNIT])
@pytest.mark.parametrize("shape", [(3, 1), (3000, 2), (203, 3), (37, 4), (900, 12), (5, 1001), (1, 20000)])
def test_softmax(shape, quantization):
    check_exactly(Int8Softmax(quantization), draw_codes(*shape))
    check_exactly(Int8Softmax(quantization), np.full(shape, 5, np.int8))


def create_pool(window, channel_count, average):
    return Int8Pool(Geometry(window, 3, (9, 7), channel_count, channel_count), average, FINE, (-100, 120))


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("window", POOL_WINDOWS)
def test_pooling(window, average):
    for channel_count in (1, 19, 379):
        check_exactly(create_pool(window, channel_count, average), draw_codes(3, 9, 7, channel_count))


@pytest.mark.parametrize("average", [False, True])
def test_mean_and_sum(average):
    for axis in (1, 2):
        check_exactly(Int8Mean(axis, COARSE, UNIT, average), draw_codes(5, 49, 300))
        check_exactly(Int8Mean(axis, FINE, FINE, average, (17, 127)), draw_codes(2, 4, 3))


@pytest.mark.parametrize("bilinear", [False, True])
@pytest.mark.parametrize("factors", [(2, 2), (1, 3), (6, 5)])
def test_upsampling(factors, bilinear):
    for shape in ((2, 1, 4, 3), (3, 9, 7, 35)):
        check_exactly(Int8Upsample(factors, bilinear), draw_codes(*shape))


@pytest.mark.parametrize(
    "kernel",
    [
        *(create_pool(window, 19, average) for window in POOL_WINDOWS for average in (False, True)),
        Int8Upsample((2, 3), False),
    ],
)
def test_an_output_may_overlap_its_input_at_the_declared_distance(kernel):
    engine, x = native_engine(1), draw_codes(3, 9, 7, 19)
    (expected,) = run(NUMPY, kernel, x)
    call = trace_call(kernel, [x], engine)
    (distance,) = engine.work(call).launches[0].get_overlap_distances().values()
    memory = np.concatenate([np.zeros(distance, np.int8), x.ravel()])
    y = memory[: expected.size].reshape(expected.shape)
    engine.bind(call, [memory[distance:].reshape(x.shape), y])()
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("shape", [(2, 3, 5, 37), (1, 4, 1, 9), (9, 3, 50, 60)])
def test_every_order_of_axes(shape):
    for axes in permutations(range(4)):
        check_exactly(Permute(axes), draw_codes(*shape))


@pytest.mark.parametrize("axis", range(4))
def test_joins_and_cuts(axis):
    x = draw_codes(5, 6, 7, 21)
    sizes = (1, x.shape[axis] - 3, 2)
    first, middle, last = np.split(x, np.cumsum(sizes[:2]), axis)
    check_exactly(Concat(axis, sizes), last.take([0], axis), middle, last)
    check_exactly(Concat(axis, sizes), first, None, last)
    check_exactly(Split(axis, sizes), x)
    check_exactly(Slice(axis, 1, 4), x)


def test_padding_repeating_and_depth_to_space():
    check_exactly(Broadcast((3, 2, 4, 9)), draw_codes(1, 2, 1, 9))
    x = draw_codes(2, 4, 5, 18)
    check_exactly(Int8Pad(((0, 0), (1, 2), (0, 1), (0, 0)), -7), x)
    check_exactly(Int8Pad(((0, 0), (0, 0), (2, 0), (1, 3)), 127), x)
    check_exactly(Int8DepthToSpace((2, 3), (1, 2), (7, 11)), x)
    check_exactly(Int8DepthToSpace((2, 1), (0, 0), (8, 5)), x)
