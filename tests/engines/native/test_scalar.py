"""The convolution routines of a microcontroller. They are plain C, so every build has them."""

from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.engines.native.routines import ROUTINES
from nntrainer_cli.engines.native.scalar import to_scalar_launches
from nntrainer_cli.ops.channels_last import FILTER_AXES, Convolve, ConvolveFilterGradient, Geometry
from nntrainer_cli.ops.convolution import Conv2d, Conv2dFilterGradient, Conv2dInputGradient
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import assert_close, native_engine, normal, run
from tests.engines.native.test_convolution import CASES, laid_out, operands, reference

pytestmark = pytest.mark.on_host("they are routines of the native engine")

GEOMETRIES = [
    *(replace(geometry, planar=False) for _, geometry in CASES if geometry.flops < 5e6),
    Geometry(Window((4, 5), (4, 6), (3, 2, 1, 7), (6, 4)), 2, (25, 31), 5, 33),
    Geometry(Window((2, 2), (5, 3), (4, 4, 4, 4)), 1, (3, 2), 35, 35, groups=35),
]


@pytest.fixture
def engine():
    def create_work(call):
        work = ROUTINES.work(call)
        launches = tuple(to_scalar_launches(work.launches))
        assert all(launch.routine.startswith("scalar_") for launch in launches)
        return work._replace(launches=launches)

    engine = native_engine(1)
    engine.work = create_work
    return engine


def assert_matches(engine, kernel, inputs, expected, in_place=()):
    """Each sum is one sequence of additions, so its rounding error exceeds that of the blocked routines."""
    assert_close(run(engine, kernel, *inputs, in_place=in_place), [expected], 5e-5)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_all_three_directions_with_their_epilogues(geometry, engine):
    x, w, dy = operands(geometry)
    y = laid_out(geometry, reference(Conv2d, geometry, x, w, None))
    dx = laid_out(geometry, reference(Conv2dInputGradient, geometry, dy, w, None, size=geometry.image))
    dw = reference(Conv2dFilterGradient, geometry, x, dy, size=geometry.window.size).transpose(FILTER_AXES)
    x, w, dy = laid_out(geometry, x), w.transpose(FILTER_AXES), laid_out(geometry, dy)
    assert_matches(engine, ConvolveFilterGradient(geometry), (x, dy), dw)
    assert_matches(engine, Convolve(geometry), (x, w, None, None, None, None), y)
    assert_matches(engine, Convolve(geometry, transposed=True), (dy, w, None, None, None, None), dx)

    scale, shift = normal(geometry.filters) / np.float32(y.std() or 1), 3 + normal(geometry.filters, seed=1)
    relu6 = Convolve(geometry, relu=True, capped=True)
    assert_matches(
        engine, relu6, (x, w, scale, shift, dy, None), np.clip(y * scale + shift + dy, 0, 6), [(0, 4)]
    )
    gate = 5 * normal(*x.shape, seed=3)
    for capped, is_open in ((False, gate > 0), (True, (gate > 0) & (gate < 6))):
        kernel = Convolve(geometry, transposed=True, capped=capped)
        assert_matches(engine, kernel, (dy, w, None, None, x, gate), (dx + x) * is_open)
