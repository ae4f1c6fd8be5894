"""The routines for int8 convolution give the NumPy body's codes: with dot products, without, and without vectors."""

from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.engines.native.int8_panels import PanelPacking
from nntrainer_cli.engines.native.int8_scalar import ScalarPacking, can_add_residual
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import Filters, Quantization
from nntrainer_cli.ops.int8_arithmetic import Int8Add
from nntrainer_cli.ops.int8_convolution import Int8Convolve, create_dense_geometry
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import NUMPY, assert_equal, engines, run

pytestmark = pytest.mark.on_host("the GPU engine has no int8")

INPUT, OUTPUT, UNIT = Quantization(0.25, -7), Quantization(0.5, 11), Quantization(1.0, 0)
POINT, SAME = Window((1, 1)), Window((3, 3), padding=(1, 1, 1, 1))
HALVING = Window((3, 3), (2, 2), (0, 1, 0, 1))
GEOMETRIES = {
    "one value": create_dense_geometry(1, 1, 1),
    "dense row": create_dense_geometry(1, 1105, 470),
    "dense rows": create_dense_geometry(23, 130, 117),
    "pointwise": Geometry(POINT, 2, (9, 11), 24, 96),
    "strided pointwise": Geometry(Window((1, 1), (2, 3)), 3, (7, 8), 17, 32),
    "first layer": Geometry(HALVING, 2, (18, 20), 3, 8),
    "few filters": Geometry(Window((2, 5), (1, 2), (1, 0, 2, 1)), 2, (5, 24), 2, 2),
    "few pointwise filters": Geometry(POINT, 2, (5, 12), 7, 3),
    "few filters on a sequence": Geometry(Window((1, 3)), 3, (1, 50), 5, 1),
    "one channel": Geometry(Window((10, 4), (2, 2), (4, 5, 1, 1)), 1, (49, 10), 1, 64),
    "several bands": Geometry(SAME, 3, (13, 12), 70, 16),
    "few pixels": Geometry(SAME, 2, (3, 3), 64, 200),
    "dilated": Geometry(Window((3, 2), (1, 2), (4, 0, 3, 5), (2, 3)), 2, (8, 7), 5, 19),
    "whole image": Geometry(Window((5, 3)), 4, (5, 3), 3, 40),
    "sequence": Geometry(Window((1, 5), (1, 2), (0, 0, 2, 1)), 3, (1, 301), 3, 24),
    "dilated sequence": Geometry(Window((1, 3), (1, 1), (0, 0, 8, 0), (1, 4)), 2, (1, 50), 6, 7),
    "groups": Geometry(SAME, 2, (6, 5), 18, 60, 3),
    "narrow groups": Geometry(HALVING, 2, (6, 7), 24, 24, 12),
    "channel multiplier": Geometry(SAME, 1, (6, 7), 10, 20, 10),
    "depthwise": Geometry(SAME, 2, (14, 13), 120, 120, 120),
    "thin depthwise": Geometry(SAME, 2, (30, 22), 8, 8, 8),
    "strided depthwise": Geometry(HALVING, 3, (12, 12), 32, 32, 32),
    "large depthwise": Geometry(Window((7, 5), (1, 2), (3, 3, 2, 2), (1, 2)), 1, (9, 15), 19, 19, 19),
    "long depthwise": Geometry(Window((1, 4), padding=(0, 0, 3, 0)), 2, (1, 500), 64, 64, 64),
}


def draw_codes(generator, shape):
    return generator.integers(-128, 128, shape, np.int8)


def draw_filters(generator, kernel):
    """The scales spread the results over all codes."""
    count, depth = kernel.geometry.filters, np.prod(kernel.codes_shape[1:])
    scales = generator.uniform(0.3, 1, count) / (30 * depth**0.5)
    bias = generator.integers(-5000, 5000, count, np.int32)
    return Filters(draw_codes(generator, kernel.codes_shape), bias, scales.astype(np.float32))


def pack_filters(kernel, filters):
    constants = [np.full(shape, 0x55, dtype) for shape, dtype in kernel.get_constant_specs()]
    kernel.fill_constants(lambda start, stop: Filters(*(part[start:stop] for part in filters)), *constants)
    return constants


def check_codes(kernel, filters, x, residual=None):
    """Return the codes, which every engine must give."""
    [expected] = run(NUMPY, kernel, x, residual, *pack_filters(kernel, filters))
    for engine in engines():
        packings = [PanelPacking(engine.library.get_lane_count(), allows) for allows in (True, False)]
        if not kernel.residual or can_add_residual(kernel.residual):
            packings.append(ScalarPacking())
        for packing in packings:
            packed = replace(kernel, packing=packing)
            in_place = [(0, 1)] if kernel.residual and engine.threads > 1 else []
            [actual] = run(engine, packed, x, residual, *pack_filters(packed, filters), in_place=in_place)
            assert_equal(actual, expected, f"{packed} on {engine.describe()}, {engine.threads} threads")
    return expected


def check_random_codes(kernel, generator):
    x = draw_codes(generator, kernel.geometry.shape(of_x=True))
    residual = draw_codes(generator, kernel.geometry.shape(of_x=False)) if kernel.residual else None
    return check_codes(kernel, draw_filters(generator, kernel), x, residual)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_geometry_with_and_without_relu(name):
    generator = np.random.default_rng(0)
    for bounds in ((-128, 127), (OUTPUT.zero_point, 100)):
        codes = check_random_codes(Int8Convolve(GEOMETRIES[name], INPUT, OUTPUT, bounds), generator)
        assert len(np.unique(codes)) > min(codes.size // 20, 50)


@pytest.mark.parametrize("name", ["dense rows", "several bands", "first layer", "depthwise"])
@pytest.mark.parametrize("subtract", [False, True])
def test_a_fused_residual(name, subtract):
    other = Quantization(0.875 if subtract else 0.3125, -100)
    addition = Int8Add(OUTPUT, other, Quantization(0.75, -20), (-120, 126), subtract)
    kernel = Int8Convolve(GEOMETRIES[name], INPUT, OUTPUT, (-90, 127), addition)
    check_random_codes(kernel, np.random.default_rng(1))


@pytest.mark.parametrize("seed", range(24))
def test_a_fused_residual_for_every_pair_of_codes(seed):
    """The routine estimates sums in float32. Scales in simple ratios put many on a halfway point, or next to one."""
    generator = np.random.default_rng(seed)
    scales = generator.integers(1, 9, 3) * (1 + generator.choice([0, 1e-7, 1e-5, 0.3]) * generator.random(3))
    scales[seed % 3] *= generator.choice([1, 1, 1, 2.0**-5, 1e-4])
    own, other, output = map(
        Quantization, scales.astype(np.float32).tolist(), draw_codes(generator, 3).tolist(), strict=True
    )
    addition = Int8Add(own, other, output, subtract=seed % 2 == 1)
    kernel = Int8Convolve(create_dense_geometry(256, 1, 256), own, own, residual=addition)
    filters = Filters(np.ones(kernel.codes_shape, np.int8), np.zeros(256, np.int32), np.ones(256, np.float32))
    codes = np.arange(-128, 128, dtype=np.int8)
    check_codes(kernel, filters, codes.reshape(256, 1, 1, 1), np.tile(codes, (256, 1, 1, 1)))


def draw_geometry(generator):
    def draw_integers(low, high, count):
        return tuple(generator.integers(low, high + 1, count).tolist())

    window = Window(
        draw_integers(1, 5, 2), draw_integers(1, 3, 2), draw_integers(0, 3, 4), draw_integers(1, 2, 2)
    )
    image = tuple(max(1, size) + int(generator.integers(7)) for size in window.image_size(1, 1))
    batch, groups = draw_integers(1, 3, 2)
    channels, filters = draw_integers(1, generator.choice([8, 40]), 2)
    if generator.random() < 0.4:
        return Geometry(window, batch, image, *[channels + filters] * 3)
    return Geometry(window, batch, image, groups * (channels // 4 + 1), groups * filters, groups)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_geometry(seed):
    generator = np.random.default_rng(seed)
    check_random_codes(Int8Convolve(draw_geometry(generator), INPUT, OUTPUT), generator)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(Window((4, 2)), 1, (4, 2), 16, 16),
        Geometry(Window((4, 2)), 1, (4, 2), 16, 16, 16),
        create_dense_geometry(1, 5000, 16),
    ],
)
@pytest.mark.parametrize("sign", [-1, 1])
def test_no_sum_saturates(geometry, sign):
    """Two neighbouring products of extreme codes exceed 16 bits."""
    kernel = Int8Convolve(geometry, UNIT, UNIT)
    x, codes = np.empty(kernel.geometry.shape(of_x=True), np.int8), np.empty(kernel.codes_shape, np.int8)
    x.T[...], codes.T[...] = 127 if sign > 0 else -128, (-128, 127, -127, 126) * 4
    scales = np.full(16, 1 / (160 * codes[0].size), np.float32)
    result = check_codes(kernel, Filters(codes, np.zeros(16, np.int32), scales), x)
    assert result[0, 0, 0, :2].tolist() == ([-102, 101] if sign > 0 else [102, -102])


def create_rounding_case(fraction, bounds):
    """The sum is the bias plus x, so it passes each halfway point one step at a time, or an end of int32."""
    exponents = np.repeat(np.arange(-33, 31), 16)
    scales = np.ldexp(fraction, exponents).astype(np.float32)
    halves = np.tile([0, 0.5, 1.5, 2.5, 31.5, 100.5, 126.5, np.inf], 128) * np.tile(np.repeat([1, -1], 8), 64)
    bias = np.clip(halves / scales, -(2**31) + 128, 2**31 - 128).astype(np.int32)
    kernel = Int8Convolve(create_dense_geometry(256, 1, len(scales)), UNIT, UNIT, bounds)
    x = np.arange(-128, 128, dtype=np.int8).reshape(256, 1, 1, 1)
    return kernel, Filters(np.ones(kernel.codes_shape, np.int8), bias, scales), x


@pytest.mark.parametrize("bounds", [(-128, 127), (0, 127)])
@pytest.mark.parametrize("fraction", [0.5, 0.75, 0.6180339, 1 - 2**-24])
def test_every_shift_around_its_rounding_boundaries(fraction, bounds):
    check_codes(*create_rounding_case(fraction, bounds))


def test_the_packed_filters_of_whole_vectors_take_no_more_memory():
    kernel = Int8Convolve(Geometry(SAME, 1, (8, 8), 32, 48), INPUT, OUTPUT)
    for lanes in (4, 8, 16):
        weights, _ = PanelPacking(lanes).get_specs(kernel)
        assert np.prod(weights.shape) == np.prod(kernel.codes_shape)
