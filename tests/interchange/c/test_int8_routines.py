"""The scalar int8 convolutions give the NumPy body's codes where y overlaps x, here and on emulated Arm cores."""

from dataclasses import replace
from itertools import starmap

import numpy as np
import pytest

from benchmarks.cortex_m4 import CORTEX_M4, Emulator, link_firmware
from benchmarks.processes import run_command
from nntrainer_cli.engines.native.int8_scalar import ScalarPacking, compute_overlap_distance
from nntrainer_cli.engines.target import PORTABLE
from nntrainer_cli.interchange.c.kernels import SOURCES
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import FULL_RANGE, Quantization
from nntrainer_cli.ops.int8_arithmetic import Int8Add
from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing, create_dense_geometry
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import NUMPY, assert_equal, native_engine, run, trace_call
from tests.engines.native.test_int8_panels import (
    GEOMETRIES,
    INPUT,
    OUTPUT,
    create_rounding_case,
    draw_codes,
    draw_filters,
    pack_filters,
)
from tests.oracles import find_oracle_program
from tests.support import ROOT

pytestmark = pytest.mark.on_host("they are routines of the native engine")

GUARD = 0x5A
GUARD_BYTES = 64


def draw_kernel(generator):
    """Sizes are small and often multiples of 4, so that every path and every remainder occurs."""

    def draw_integers(low, high, count=2):
        return tuple(generator.integers(low, high + 1, count).tolist())

    def draw_quantization():
        return Quantization(
            float(generator.choice([0.5, 0.3125, 0.875, 2**-40])), draw_integers(-128, 127)[0]
        )

    def draw_bounds():
        return (
            FULL_RANGE
            if generator.random() < 0.6
            else (draw_integers(-128, -9)[0], draw_integers(20, 127)[0])
        )

    window = Window(draw_integers(1, 4), draw_integers(1, 2), draw_integers(0, 2, 4), draw_integers(1, 2))
    window = [window, replace(window, dilation=(1, 1)), Window((1, 1))][generator.integers(3)]
    extra = draw_integers(0, generator.choice([0, 2, 6]))
    image = tuple(max(1, size) + more for size, more in zip(window.image_size(1, 1), extra, strict=True))
    channels, filters = (size * int(generator.choice([1, 4])) for size in draw_integers(1, 11))
    if generator.random() < 0.15:  # deep enough for bands, and often a sequence
        channels *= 8
        if generator.random() < 0.5:
            window = replace(window, size=(1, 3 * window.size[1]), padding=(0, 0, *window.padding[2:]))
            image = 1, max(1, window.image_size(1, 1)[1]) + extra[1]
    batch, groups = draw_integers(1, generator.choice([1, 5]))
    sizes = [
        (channels, filters, 1),
        (channels * groups, filters * groups, groups),
        (channels, channels, channels),
        (channels, channels * groups, channels),
    ][generator.choice(4, p=[0.5, 0.15, 0.25, 0.1])]
    addition = Int8Add(OUTPUT, draw_quantization(), Quantization(0.75, -20), draw_bounds())
    residual = addition if generator.random() < 0.3 else None
    return Int8Convolve(Geometry(window, batch, image, *sizes), INPUT, OUTPUT, draw_bounds(), residual)


def run_on_host(kernel, memory, offsets, constants):
    engine = native_engine(1)
    shapes = (kernel.geometry.shape(of_x=of_x) for of_x in (True, False, False))
    x, residual, y = (
        offset and memory[offset:][: np.prod(shape)].reshape(shape)
        for offset, shape in zip(offsets, shapes, strict=True)
    )
    call = trace_call(kernel, (x, residual, *constants), engine)
    scratch = [np.full(tensor.shape, GUARD, tensor.dtype) for tensor in call.scratch]
    engine.bind(call, [x, residual, *constants, y, *scratch])()
    return memory


def check_overlapping(run_routine, kernel, filters, x, generator, planned_batch=None):
    """Run with y as far over x as the launch allows, or over the residual. All other bytes must stay as they are."""
    residual = draw_codes(generator, kernel.geometry.shape(of_x=False)) if kernel.residual else None
    [expected] = run(NUMPY, kernel, x, residual, *pack_filters(kernel, filters))
    planned = replace(kernel, geometry=replace(kernel.geometry, batch=planned_batch or kernel.geometry.batch))
    distance = compute_overlap_distance(planned)
    if distance < 0:
        distance = int(generator.integers(distance, expected.size))
    y_offset = GUARD_BYTES + max(0, -distance)
    x_offset = y_offset + distance
    residual_offset = max(x_offset + x.size, y_offset + expected.size) if kernel.residual else None
    if kernel.residual and generator.random() < 0.5:
        residual_offset = y_offset + int(generator.integers(9))
        x_offset = residual_offset + expected.size
    memory = np.full(max(x_offset + x.size, y_offset) + 2 * expected.size + GUARD_BYTES, GUARD, np.int8)
    memory[x_offset:][: x.size] = x.ravel()
    if kernel.residual:
        memory[residual_offset:][: expected.size] = residual.ravel()
    expected_memory = memory.copy()
    expected_memory[y_offset:][: expected.size] = expected.ravel()
    packed = replace(kernel, packing=ScalarPacking(shares_factor=len(set(filters.scales)) == 1))
    actual = run_routine(packed, memory, (x_offset, residual_offset, y_offset), pack_filters(packed, filters))
    assert_equal(actual, expected_memory, f"{kernel} at a distance of {x_offset - y_offset}")


def check_random_codes(run_routine, kernel, generator):
    filters = draw_filters(generator, kernel)
    if generator.random() < 0.2:
        filters.scales[:] = filters.scales[0]
    x = draw_codes(generator, kernel.geometry.shape(of_x=True))
    planned_batch = kernel.geometry.batch + int(generator.choice([0, 0, 3]))
    check_overlapping(run_routine, kernel, filters, x, generator, planned_batch)


@pytest.mark.parametrize("seed", range(4))
def test_random_kernels_whose_output_overlaps_an_input(seed):
    generator = np.random.default_rng(seed)
    for _ in range(50):
        check_random_codes(run_on_host, draw_kernel(generator), generator)


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        (Geometry(Window((1, 1)), 1, (6, 6), 16, 8), 0),
        (Geometry(Window((1, 1)), 1, (6, 6), 8, 16), -6 * 6 * 8),
        (Geometry(Window((3, 3), padding=(1, 1, 1, 1)), 1, (6, 6), 8, 8), 7 * 8),
        (Geometry(Window((3, 3), (2, 2), (0, 1, 0, 1)), 1, (6, 6), 8, 8, 8), 4 * 8),
        (create_dense_geometry(1, 640, 128), 128),
    ],
)
def test_the_overlap_distance_is_a_row_and_a_tile_at_most(geometry, expected):
    assert compute_overlap_distance(Int8Convolve(geometry, INPUT, OUTPUT)) == expected


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(Window((5, 10)), 1, (9, 25), 32, 64),
        Geometry(Window((1, 8), padding=(0, 0, 3, 4)), 1, (1, 50), 128, 64),
    ],
)
def test_the_scratch_of_a_large_window_is_bounded(geometry):
    kernel = Int8Convolve(geometry, INPUT, OUTPUT, packing=ScalarPacking())
    x, constants = (
        np.empty(geometry.shape(of_x=True), np.int8),
        starmap(np.empty, kernel.get_constant_specs()),
    )
    [scratch] = trace_call(kernel, (x, None, *constants), native_engine(1, PORTABLE)).scratch
    assert scratch.size < 4096
    check_random_codes(run_on_host, replace(kernel, packing=Packing()), np.random.default_rng(0))


def test_a_difference_or_a_sum_of_a_tiny_scale_is_not_fused():
    engine, addition = native_engine(1, PORTABLE), Int8Add(INPUT, OUTPUT, OUTPUT)
    kernel = Int8Convolve(GEOMETRIES["pointwise"], INPUT, OUTPUT, residual=addition)
    assert engine.fuses_int8_residual(kernel)
    for other in (replace(addition, subtract=True), replace(addition, output=Quantization(2**-19, 0))):
        assert not engine.fuses_int8_residual(replace(kernel, residual=other))


CLANG = "clang --target=thumbv7em-none-eabihf -isystem /usr/include/newlib -fshort-enums"
#: The compiler with its options, and the processor's flags.
BUILDS = {
    "m4": ("arm-none-eabi-gcc -Os -ffunction-sections", CORTEX_M4),
    "m4 unoptimized": ("arm-none-eabi-gcc -O0", CORTEX_M4),
    "m4 by clang": (f"{CLANG} -Os", CORTEX_M4),
    "m4 without unaligned access": ("arm-none-eabi-gcc -O2", f"{CORTEX_M4} -mno-unaligned-access"),
    "m0": ("arm-none-eabi-gcc -Os", "-mcpu=cortex-m0 -mthumb"),
}


@pytest.fixture(scope="module", params=BUILDS)
def run_on_emulator(request, tmp_path_factory):
    compiler, flags = BUILDS[request.param]
    find_oracle_program(compiler.split()[0])
    directory = tmp_path_factory.mktemp("driver")
    options = "-std=gnu11", "-Wall", "-Wextra", "-Werror", "-DEXPORTED", "-DPORTABLE", "-DPREFIXED(name)=name"
    sources = (
        *SOURCES.glob("int8_scalar*.c"),
        SOURCES / "runtime/scratch.c",
        ROOT / "tests/interchange/c/int8_driver.c",
    )
    objects = [directory / f"{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        run_command(*f"{compiler} {flags}".split(), *options, "-I", SOURCES, "-c", source, "-o", target)
    entry_points = "run_routine", "int8_scalar_convolution_kernel", "int8_scalar_depthwise_kernel"
    emulator = Emulator(link_firmware(directory / "driver.elf", objects, entry_points, flags))
    engine = native_engine(1, PORTABLE)

    def run_routine(kernel, memory, offsets, constants):
        x, y = (np.empty(kernel.geometry.shape(of_x=of_x), np.int8) for of_x in (True, False))
        call = trace_call(kernel, (x, y if kernel.residual else None, *constants), engine)
        [launch], scratch_bytes = call.launches, sum(tensor.size for tensor in call.scratch)
        address = emulator.allocate(memory)
        x, residual, y = (offset and address + offset for offset in offsets)
        values = launch.arguments_over([x, residual, *map(emulator.allocate, constants), y])
        order = engine.library.list_arguments(launch.routine, 1, launch.arguments_over(call.operands))
        arguments = emulator.allocate(
            np.array([values[name] or 0 for name, _ in order], np.int64).astype("<u4")
        )
        scratch = emulator.allocate(np.full(scratch_bytes + GUARD_BYTES, GUARD, np.int8))
        routine = emulator.symbols[f"{launch.routine}_kernel"]
        assert emulator.call_function("run_routine", routine, arguments, scratch, scratch_bytes) == 0
        assert (emulator.read_array(scratch + scratch_bytes, np.int8, GUARD_BYTES) == GUARD).all()
        assert emulator.measure_stack_bytes() < 2048
        return emulator.read_array(address, np.int8, memory.size)

    return run_routine


@pytest.mark.firmware
def test_random_kernels_on_a_microcontroller(run_on_emulator):
    generator = np.random.default_rng(10)
    for _ in range(300):
        check_random_codes(run_on_emulator, draw_kernel(generator), generator)
    for geometry in GEOMETRIES.values():
        check_random_codes(run_on_emulator, Int8Convolve(geometry, INPUT, OUTPUT), generator)


@pytest.mark.parametrize("fraction", [0.5, 0.6180339, 1 - 2**-24])
@pytest.mark.firmware
def test_every_shift_on_a_microcontroller(run_on_emulator, fraction):
    check_overlapping(run_on_emulator, *create_rounding_case(fraction, FULL_RANGE), np.random.default_rng(0))
