"""Every convolution algorithm, in all three directions, against the NumPy kernels in float64."""

import numpy as np
import pytest

from nntrainer_cli.ops.channels_last import (
    FILTER_AXES,
    Convolve,
    ConvolveFilterGradient,
    Geometry,
)
from nntrainer_cli.ops.convolution import Conv2d, Conv2dFilterGradient, Conv2dInputGradient
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import (
    NUMPY,
    assert_close,
    check,
    engines,
    native_engine,
    normal,
    run,
    trace_call,
)

SAME = Window((3, 3), padding=(1, 1, 1, 1))
ODD = Window((3, 2), (2, 3), (1, 2, 0, 3), (2, 1))
CASES = [
    ("unfolded", Geometry(Window((1, 1)), 1, (1, 1), 1, 1)),
    ("unfolded", Geometry(Window((5, 5)), 5, (12, 12), 6, 16)),
    ("unfolded", Geometry(Window((7, 7), (2, 2), (3, 3, 3, 3)), 2, (23, 29), 3, 37)),
    ("unfolded", Geometry(Window((3, 3), (2, 2), (1, 1, 1, 1)), 2, (5, 4), 131, 270)),
    ("unfolded", Geometry(Window((1, 1)), 3, (11, 10), 290, 19)),
    ("unfolded", Geometry(Window((1, 1), (2, 2)), 3, (8, 7), 33, 49)),
    ("unfolded", Geometry(Window((1, 1)), 2, (4, 5), 12, 18, groups=3)),
    ("unfolded", Geometry(ODD, 3, (9, 14), 10, 6, groups=2)),
    ("unfolded", Geometry(Window((2, 3), (1, 1), (3, 3, 5, 4), (1, 2)), 2, (2, 1), 5, 10, groups=5)),
    ("unfolded", Geometry(Window((3, 9), (1, 1), (1, 1, 4, 4)), 2, (1, 2), 7, 9)),
    ("unfolded", Geometry(Window((1, 3), padding=(0, 0, 2, 0)), 1, (1, 700), 9, 2)),
    ("unfolded", Geometry(SAME, 7, (9, 11), 1, 17)),
    ("unfolded", Geometry(Window((5, 5), (1, 2), (6, 0, 3, 1), (2, 1)), 4, (13, 20), 4, 18, groups=2)),
    ("unfolded", Geometry(ODD, 2, (7, 9), 83, 141)),
    ("unfolded", Geometry(Window((1, 1), (2, 1), (0, 0, 1, 0)), 1, (5, 4), 260, 257)),
    ("winograd 4", Geometry(SAME, 5, (19, 23), 17, 67)),
    ("winograd 4", Geometry(SAME, 7, (4, 7), 150, 161)),
    ("winograd 4", Geometry(Window((3, 3), padding=(0, 1, 3, 4)), 2, (13, 11), 32, 16)),
    ("winograd 4", Geometry(SAME, 131, (4, 3), 200, 130)),
    ("winograd 2", Geometry(SAME, 9, (2, 2), 70, 83)),
    ("winograd 2", Geometry(Window((3, 3)), 150, (4, 4), 16, 21)),
    ("depthwise", Geometry(SAME, 3, (9, 11), 37, 37, groups=37)),
    ("depthwise", Geometry(Window((3, 3), (2, 2), (1, 1, 1, 1)), 2, (8, 7), 115, 115, groups=115)),
    ("depthwise", Geometry(ODD, 2, (10, 29), 3, 3, groups=3)),
    ("planar", Geometry(Window((5, 5)), 3, (28, 28), 1, 6, planar=True)),
    ("planar", Geometry(Window((3, 3), (2, 2), (0, 1, 0, 1)), 2, (70, 130), 3, 3, planar=True)),
    ("planar", Geometry(Window((1, 1), (2, 2)), 2, (6, 65), 8, 7, planar=True)),
    ("planar", Geometry(Window((3, 3), (2, 2), (1, 1, 1, 1)), 1, (203, 260), 3, 2, planar=True)),
    ("planar", Geometry(ODD, 3, (9, 41), 2, 5, planar=True)),
    ("planar", Geometry(Window((2, 4), (4, 1), (5, 0, 6, 9), (1, 3)), 1, (7, 3), 7, 1, planar=True)),
    ("depthwise", Geometry(Window((3, 3), (2, 1), (0, 2, 0, 3)), 2, (6, 4), 9, 9, groups=9)),
    ("depthwise", Geometry(Window((4, 3), padding=(2, 1, 2, 0)), 1, (5, 1), 18, 18, groups=18)),
]
each_case = pytest.mark.parametrize(("algorithm", "geometry"), CASES, ids=[name for name, _ in CASES])


def reference(kind, geometry, *inputs, **size):
    window = geometry.window
    kernel = kind(window.stride, window.padding, window.dilation, geometry.groups, **size)
    return run(NUMPY, kernel, *(a if a is None else a.astype(np.float64) for a in inputs))[0]


def medians(algorithm):
    """The transforms of the larger Winograd tile add terms that are several times the result."""
    return 6 if algorithm == "winograd 4" else 2


def laid_out(geometry, image):
    return image if geometry.planar else image.transpose(0, 2, 3, 1)


def operands(geometry):
    x = normal(geometry.batch, geometry.channels, *geometry.image)
    w = normal(geometry.filters, geometry.channels // geometry.groups, *geometry.window.size, seed=1)
    return x, w, normal(geometry.batch, geometry.filters, *geometry.positions, seed=2)


@each_case
@pytest.mark.on_host("it names a routine of the native engine")
def test_cases_reach_their_algorithm(algorithm, geometry):
    x, _, dy = operands(geometry)
    (launch,) = trace_call(ConvolveFilterGradient(geometry), (x, dy), engines()[0]).launches
    assert f"{launch.routine.split('_')[0]} {launch.arguments.get('side', '')}".strip() == algorithm


@pytest.mark.on_host("it names a routine of the native engine")
def test_one_cell_and_few_pixels_make_one_matmul():
    def routine(geometry):
        x, w, _ = operands(geometry)
        inputs = laid_out(geometry, x), w.transpose(FILTER_AXES), None, None, None, None
        return trace_call(Convolve(geometry), inputs, engines()[0]).launches[0].routine

    chosen = [(g.window.size, g.channels) for _, g in CASES if routine(g) == "gemm_convolution"]
    assert chosen == [((1, 1), 1), ((3, 3), 131), ((1, 1), 290), ((3, 2), 83), ((1, 1), 260)]


def test_few_tiles_with_a_slab_of_filters_for_each_thread():
    geometry = Geometry(SAME, 2, (13, 9), 70, 275)
    x, w, _ = operands(geometry)
    expected = laid_out(geometry, reference(Conv2d, geometry, x, w, None))
    inputs = laid_out(geometry, x), w.transpose(FILTER_AXES), None, None, None, None
    check(Convolve(geometry), *inputs, expected=[expected], medians=6)


def test_more_threads_than_slabs_of_filters():
    geometry = Geometry(SAME, 3, (9, 8), 100, 33)
    x, _, dy = operands(geometry)
    inputs = laid_out(geometry, x), laid_out(geometry, dy)
    expected = reference(Conv2dFilterGradient, geometry, x, dy, size=(3, 3)).transpose(FILTER_AXES)
    assert_close(run(native_engine(8), ConvolveFilterGradient(geometry), *inputs), [expected], medians=6)


@pytest.mark.parametrize("geometry", [pytest.param(CASES[i][1], id=CASES[i][0]) for i in (1, 4, 15, 21, 24)])
def test_relu6_and_its_gate(geometry):
    x, w, dy = operands(geometry)
    y = laid_out(geometry, reference(Conv2d, geometry, x, w, None))
    filters, absent = w.transpose(FILTER_AXES), (None, None, None)
    shift = np.full(geometry.filters, 3, np.float32)
    scale = shift / np.float32(y.std())
    inputs = laid_out(geometry, x), filters, scale, shift, None, None
    check(
        Convolve(geometry, relu=True, capped=True),
        *inputs,
        expected=[np.clip(y * scale[0] + 3, 0, 6)],
        medians=6,
    )

    gate = laid_out(geometry, np.clip(3 + 3 * x, 0, 6))
    dx = laid_out(geometry, reference(Conv2dInputGradient, geometry, dy, w, None, size=geometry.image))
    kernel, expected = Convolve(geometry, transposed=True, capped=True), dx * (gate > 0) * (gate < 6)
    check(kernel, laid_out(geometry, dy), filters, *absent, gate, expected=[expected], medians=6)


@each_case
def test_forward(algorithm, geometry):
    x, w, residual = operands(geometry)
    y = laid_out(geometry, reference(Conv2d, geometry, x, w, None))
    inputs = laid_out(geometry, x), w.transpose(FILTER_AXES)
    check(Convolve(geometry), *inputs, None, None, None, None, expected=[y], medians=medians(algorithm))

    scale, shift = normal(2, geometry.filters)
    column = (-1, 1, 1) if geometry.planar else (-1,)
    residual = laid_out(geometry, residual)
    ended = np.maximum(y * scale.reshape(column) + shift.reshape(column) + residual, 0)
    check(
        Convolve(geometry, relu=True),
        *inputs,
        scale,
        shift,
        residual,
        None,
        expected=[ended],
        medians=medians(algorithm),
    )


@each_case
def test_input_gradient(algorithm, geometry):
    gate, w, dy = operands(geometry)
    bias = normal(geometry.channels)
    kernel, inputs = Convolve(geometry, transposed=True), (laid_out(geometry, dy), w.transpose(FILTER_AXES))
    dx = reference(Conv2dInputGradient, geometry, dy, w, None, size=geometry.image)
    check(
        kernel, *inputs, None, None, None, None, expected=[laid_out(geometry, dx)], medians=medians(algorithm)
    )

    residual = normal(*gate.shape, seed=3)
    ended = laid_out(geometry, (dx + bias[:, None, None] + residual) * (gate > 0))
    check(
        kernel,
        *inputs,
        None,
        bias,
        laid_out(geometry, residual),
        laid_out(geometry, gate),
        expected=[ended],
        medians=medians(algorithm),
    )


@each_case
def test_filter_gradient(algorithm, geometry):
    x, _, dy = operands(geometry)
    dw = reference(Conv2dFilterGradient, geometry, x, dy, size=geometry.window.size)
    inputs = laid_out(geometry, x), laid_out(geometry, dy)
    check(
        ConvolveFilterGradient(geometry),
        *inputs,
        expected=[dw.transpose(FILTER_AXES)],
        medians=medians(algorithm),
    )
