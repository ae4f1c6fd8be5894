"""A depthwise convolution joined with those of one cell around it, against the three NumPy kernels in float64."""

from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.ops.channels_last import FILTER_AXES, Convolve, Geometry
from nntrainer_cli.ops.convolution import Conv2d
from nntrainer_cli.ops.fused import Separable
from nntrainer_cli.ops.window import Window
from tests.engines.native.harness import check, engines, normal, run
from tests.engines.native.test_convolution import reference
from tests.engines.native.test_panels import in_panels

pytestmark = pytest.mark.on_host("only the native engine joins them")
SAME = (1, 1, 1, 1)
# The batch, the image, the stride, the padding, and the channels: before the expansion (0 for none), wide, and last.
CASES = [
    (1, (1, 1), (1, 1), SAME, (3, 2, 1)),
    (1, (4, 4), (1, 1), SAME, (40, 448, 128)),
    (1, (3, 2), (2, 2), SAME, (300, 576, 37)),
    (5, (9, 7), (2, 2), (0, 1, 0, 1), (5, 83, 19)),
    (7, (6, 5), (2, 1), (0, 0, 1, 0), (16, 96, 24)),
    (3, (4, 9), (1, 2), (1, 0, 1, 1), (0, 130, 64)),
    (2, (70, 61), (1, 1), (0, 1, 0, 0), (9, 70, 16)),
    (1, (2, 2), (1, 1), SAME, (0, 640, 192)),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def block(batch, image, stride, padding, channels):
    """The kernel, its inputs and its result."""
    inputs, wide, outputs = channels
    middle = Geometry(Window((3, 3), stride, padding), batch, image, wide, wide, wide)
    parts = [
        Convolve(Geometry(Window((1, 1)), batch, image, inputs, wide), relu=True, capped=True)
        if inputs
        else None,
        Convolve(middle, relu=True, capped=batch % 2 == 1),
        Convolve(Geometry(Window((1, 1)), batch, middle.positions, wide, outputs), relu=not inputs),
    ]
    x = normal(batch, inputs or wide, *image)
    residual = normal(batch, outputs, *middle.positions, seed=1) if stride == (1, 1) else None
    arrays = [x.transpose(0, 2, 3, 1)]
    for seed, part in enumerate(parts):
        if part is None:
            arrays += [None] * 3
            continue
        geometry = part.geometry
        w = normal(geometry.filters, geometry.channels // geometry.groups, *geometry.window.size, seed=seed)
        w *= 3 / np.sqrt(w[0].size)
        scale, shift = normal(2, geometry.filters, seed=seed)
        arrays += [w.transpose(FILTER_AXES), scale if inputs else None, shift]
        x = (
            reference(Conv2d, geometry, x, w, None) * (scale[:, None, None] if inputs else 1)
            + shift[:, None, None]
        )
        x = x + residual if residual is not None and part is parts[2] else x
        x = np.clip(x, 0, 6 if part.capped else None) if part.relu else x
    arrays.append(None if residual is None else residual.transpose(0, 2, 3, 1))
    return Separable(*parts), arrays, x.transpose(0, 2, 3, 1)


@each_case
def test_numbers(case):
    kernel, arrays, expected = block(*case)
    check(kernel, *arrays, expected=[expected])


@pytest.mark.parametrize("case", [CASES[1], CASES[7]], ids=str)
def test_panels_give_the_same_bits(case):
    kernel, arrays, _ = block(*case)
    for engine in engines():
        columns, given = engine.panel_columns, list(arrays)
        given[1], given[7] = (None if w is None else in_panels(w, columns) for w in (arrays[1], arrays[7]))
        expand = kernel.expand and replace(kernel.expand, panel=columns)
        panelled = replace(kernel, expand=expand, project=replace(kernel.project, panel=columns))
        np.testing.assert_array_equal(run(engine, panelled, *given), run(engine, kernel, *arrays))
