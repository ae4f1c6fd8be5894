"""Folding and equalization keep a model's function."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.quantizer.equalization import equalize_channels
from nntrainer_cli.quantizer.folding import fold_model
from nntrainer_cli.quantizer.markers import mark_model
from nntrainer_cli.quantizer.probes import ProbedModel, ProbedRun
from nntrainer_cli.runtime.run import Run
from tests.quantizer.support import create_project, infer_editable, load_editable, predict, read_inputs
from tests.random_graphs import models
from tests.support import compiled

IMAGE = "[Model]\nbatch_size = 8\n[in]\ntype = input\ninput_shape = 4:5:5\n"
ROW = "[Model]\nbatch_size = 8\n[in]\ntype = input\ninput_shape = 1:1:7\n"
CONV = "type = conv2d\nfilters = 4\nkernel_size = 3\npadding = same\n"
DENSE = "type = fully_connected\nunit = 7\n"
NORM = "type = batch_normalization\n"
POOL = "type = pooling2d\npooling = max\npool_size = 2\n"
RELU = "activation = relu\n"


class InputSamples:
    def __init__(self, inputs):
        self.samples, self._inputs = len(inputs[0]), inputs

    def read(self, indices, inputs, labels, epoch):
        for buffer, values in zip(inputs, self._inputs, strict=True):
            buffer[...] = values[indices]


def equalize(path, model):
    marked, _ = mark_model(model, {})
    original, probed_model = compiled(path), ProbedModel(marked)
    plan = probed_model.make_plan(
        plain_workload(original, "infer"), Options(threads=1).target(original), MemoryOptions()
    )
    probed = ProbedRun(probed_model, Run(plan), InputSamples(read_inputs(path)))
    probed.set_weights(marked.model.get_sources())
    return equalize_channels(marked, probed, probed.samples.samples).model


def check_function(path, model):
    inputs = read_inputs(path)
    for actual, expected in zip(infer_editable(model, inputs), predict(path, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{IMAGE}[a]\n{CONV}disable_bias = true\n[n]\n{NORM}{RELU}[b]\n{CONV}", "input conv2d conv2d"),
        (
            f"{IMAGE}[a]\n{CONV}groups = 2\n[n]\n{NORM}[m]\n{NORM}[r]\ntype = activation\n{RELU}",
            "input conv2d",
        ),
        (
            f"{IMAGE}[a]\ntype = conv2dtranspose\nfilters = 3\nkernel_size = 2\n[n]\n{NORM}",
            "input conv2dtranspose",
        ),
        (
            f"{ROW}[a]\ntype = conv1d\nfilters = 3\nkernel_size = 2\ndisable_bias = true\n[n]\n{NORM}",
            "input conv1d",
        ),
        (f"{ROW}[a]\n{DENSE}lora_rank = 2\nlora_alpha = 6\n[n]\n{NORM}", "input fully_connected"),
        (f"{ROW}[a]\ntype = linear\nunit = 5\nlora_rank = 2\n[n]\n{NORM}", "input linear"),
        # After an activation, or beside another reader, it becomes a depthwise convolution.
        (f"{IMAGE}[a]\n{CONV}{RELU}[n]\n{NORM}", "input conv2d conv2d"),
        (
            f"{ROW}[a]\n{DENSE}{RELU}[n]\n{NORM}[b]\n{DENSE}",
            "input fully_connected reshape conv2d fully_connected",
        ),
        (
            f"{IMAGE}[a]\n{CONV}[n]\n{NORM}[s]\ntype = addition\ninput_layers = a, n",
            "input conv2d conv2d addition",
        ),
        (f"{IMAGE}[a]\n{CONV}[n]\n{NORM}axis = 3", "input conv2d batch_normalization"),
        (f"{IMAGE}[n]\n{NORM}[a]\n{CONV}", "input batch_normalization conv2d"),
    ],
)
def test_folding_keeps_the_function(text, expected, tmp_path):
    path = create_project(tmp_path, text)
    folded = fold_model(load_editable(path))
    assert [section.type for section in folded.layers.values()] == expected.split()
    assert not any("lora" in name for name in folded.get_sources())
    check_function(path, folded)


@pytest.mark.parametrize(("norm_sharing", "expected_count"), [("shared_from = n\n", 2), ("", 4)])
def test_weights_stay_shared_if_their_normalization_is(norm_sharing, expected_count, tmp_path):
    text = f"{IMAGE}[a]\n{CONV}[n]\n{NORM}{RELU}[b]\n{CONV}shared_from = a\n[m]\n{NORM}{norm_sharing}"
    path = create_project(tmp_path, text)
    folded = fold_model(load_editable(path))
    assert len(folded.get_sources()) == expected_count
    check_function(path, folded)


GATE = (
    "[p]\ntype = pooling2d\npooling = global_average\n[g]\ntype = conv2d\nfilters = 4\nkernel_size = 1\n"
    "activation = sigmoid\n[m]\ntype = multiply\ninput_layers = g, a\n"
)


@pytest.mark.parametrize(
    ("text", "is_scaled"),
    [
        (f"{IMAGE}[a]\n{CONV}{RELU}[b]\n{CONV}groups = 4\n", True),
        (f"{IMAGE}[a]\n{CONV}{RELU}[b]\n{CONV}groups = 2\n", True),
        (
            f"{IMAGE}[a]\n{CONV}{RELU}[p]\n{POOL}flatten = true\n[b]\n{DENSE}",
            True,
        ),
        (f"{IMAGE}[a]\n{CONV}[c]\n{CONV}[s]\ntype = addition\ninput_layers = a, c\n{RELU}[b]\n{CONV}", True),
        (f"{IMAGE}[a]\n{CONV}{RELU}{GATE}[b]\n{CONV}", True),
        (f"{ROW}[a]\n{DENSE}{RELU}[b]\ntype = linear\nunit = 3\n", True),
        (f"{IMAGE}[a]\n{CONV}activation = tanh\n[b]\n{CONV}", False),
        (f"{IMAGE}[a]\n{CONV}[s]\ntype = addition\ninput_layers = a, in\n[b]\n{CONV}", False),
        (f"{IMAGE}[a]\n{CONV}[s]\ntype = multiply\ninput_layers = a, a\n[b]\n{CONV}", False),
        (f"{IMAGE}[a]\n{CONV}{RELU}[b]\n{DENSE}", False),
    ],
)
def test_equalization_keeps_the_function(text, is_scaled, tmp_path):
    path = create_project(tmp_path, text)
    folded = fold_model(load_editable(path))
    equalized = equalize(path, folded)
    assert np.allclose(*(each.layers["a"].matrix.read_all() for each in (folded, equalized))) != is_scaled
    check_function(path, equalized)


def test_equalization_enlarges_only_the_channels_that_relu6_does_not_clip(tmp_path):
    path = create_project(tmp_path, f"{IMAGE}[a]\n{CONV}activation = relu6\n[b]\n{CONV}groups = 4\n")
    folded = fold_model(load_editable(path))
    folded = folded.with_layers([folded.layers["a"].scale_outputs(np.array([10, 10, 0.1, 0.1]))])
    equalized = equalize(path, folded)
    factors = equalized.layers["a"].compute_channel_maxima() / folded.layers["a"].compute_channel_maxima()
    assert (factors[:2] == 1).all() and (factors[2:] > 5).all()
    inputs = read_inputs(path)
    np.testing.assert_allclose(infer_editable(equalized, inputs), infer_editable(folded, inputs), atol=1e-5)


@settings(
    max_examples=15, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(text=models())
def test_a_drawn_graph_keeps_its_function(text, tmp_path_factory):
    path = create_project(tmp_path_factory.mktemp("model"), text)
    check_function(path, equalize(path, fold_model(load_editable(path))))
