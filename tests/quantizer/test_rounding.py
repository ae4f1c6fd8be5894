"""The ranges of tensors, and the codes of weights."""

import numpy as np
import pytest

from nntrainer_cli.ops.int8 import Quantization
from nntrainer_cli.quantizer.folding import fold_model
from nntrainer_cli.quantizer.histogram import Histogram, select_quantization
from nntrainer_cli.quantizer.markers import mark_model
from nntrainer_cli.quantizer.rounding import round_weights
from tests.quantizer.support import CLASSIFIER, create_project, load_editable


def select_for(*batches, limits=(-np.inf, np.inf), may_clip=True):
    histogram = Histogram(limits)
    for batch in batches:
        histogram.update(np.asarray(batch, np.float32))
    return select_quantization([histogram], may_clip)


def measure_squared_error(quantization, x):
    return np.mean((quantization.dequantize(quantization.quantize(x)) - x) ** 2)


def test_pixels_get_their_own_codes():
    assert select_for(np.arange(256) / 255) == Quantization(float(np.float32(1 / 255)), -128)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e9])
def test_a_long_tail_is_clipped_where_the_squared_error_is_least(scale):
    x = (scale * np.random.default_rng(0).laplace(size=(20, 30000))).astype(np.float32)
    limits = np.linspace(0.4, 1, 25) * np.abs(x).max()
    least = min(measure_squared_error(Quantization(float(limit / 127), 0), x) for limit in limits)
    assert measure_squared_error(select_for(*x), x) < 1.05 * least
    assert least < 0.9 * measure_squared_error(select_for(*x, may_clip=False), x)


def test_the_order_of_the_batches_does_not_matter():
    generator = np.random.default_rng(0)
    batches = [scale * generator.standard_t(4, 30000) for scale in (1e-9, 1e-3, 1, 1, 1, 2)]
    assert select_for(*batches) == select_for(*reversed(batches))


def test_values_beyond_the_limits_take_no_codes():
    scale, zero_point = select_for([-50, 0.5, 9], limits=(-3, np.inf))
    assert (scale, zero_point) == (pytest.approx(12 / 255), -64)


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [-2, -1], [-3e38, 3e38], [1e-44]])
def test_any_range_has_a_code_for_zero(values):
    quantization = select_for(values)
    assert 0 < quantization.scale < np.inf and -128 <= quantization.zero_point <= 127


@pytest.fixture
def marked(tmp_path):
    return mark_model(fold_model(load_editable(create_project(tmp_path, CLASSIFIER))), {})[0]


def test_the_errors_of_a_kernel_add_up_to_at_most_half_a_step(marked):
    rounded = round_weights(marked, marked.create_placeholders())["conv:filter"]
    exact = marked.model.layers["conv"].matrix.read_all()
    errors = (rounded(0, exact.size).reshape(exact.shape) - exact) / rounded.scales()[:, None, None, None]
    assert np.abs(errors.sum(axis=(2, 3))).max() <= 0.501 and np.abs(errors).max() < 1
    np.testing.assert_array_equal(rounded(5, 20), rounded(0, exact.size)[5:25])


def test_the_bias_of_a_channel_with_tiny_weights_fits_int32(marked):
    conv = marked.model.layers["conv"]
    marked.model.layers["conv"] = conv.scale_outputs(np.array([1e-12, 0, 1, 1, 1, 1])).with_bias(
        np.full(6, 0.5)
    )
    quantizations = marked.create_placeholders()
    rounded = round_weights(marked, quantizations)
    steps = quantizations[marked.input_markers["conv"]].scale * rounded["conv:filter"].scales().astype(float)
    bias = rounded["conv:bias"](0, 6)
    assert np.abs(bias / steps).max() < 2**25
    np.testing.assert_allclose(bias, 0.5, rtol=1e-3)
    assert not rounded["conv:filter"](0, 36).any()
