"""The `detection` layer's targets, and that the decoder inverts them."""

import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.tasks.box_decoding import decode_detections
from tests.layers.cases import Case, section
from tests.support import compiled

OBJECTS = [(0, 0.05, 0.1, 0.45, 0.6, 1), (1, 0.62, 0.7, 0.68, 0.79, 1), (1, 0.5, 0.0, 1.0, 0.35, 1)]


def create_probe(rows, inputs="2:8:12 4:8:12"):
    probe = Case("detection", "max_boxes=4", inputs).probe(1, dtype=np.float64)
    for array in (*probe.inputs, *probe.labels, *probe.output_gradients):
        array.fill(0)
    probe.labels[0][0, 0, 4 - len(rows) :] = rows
    return probe


def test_the_minimum_of_the_loss_decodes_to_the_label():
    probe = create_probe(OBJECTS)
    for step_size in 0.5 * 0.93 ** np.arange(80):
        probe.run()
        gradients = [probe.input_gradient(index).copy() for index in range(2)]
        inputs = [
            logits - step_size * np.sign(each) for logits, each in zip(probe.inputs, gradients, strict=True)
        ]
        for logits, values in zip(probe.inputs, inputs, strict=True):
            logits[...] = values
    probe.run()
    detections = decode_detections(probe.outputs[0][0], 2, 0.5)
    np.testing.assert_allclose(
        sorted(detections[:, :5].tolist()), sorted(row[:5] for row in OBJECTS), atol=0.003
    )


def test_an_ignored_region_has_no_gradient_for_its_class_except_at_an_object():
    probe = create_probe([(0, 0.3, 0.3, 0.45, 0.45, 1), (0, 0, 0, 0.5, 0.6, 2)], "2:4:4")
    probe.run()
    expected = np.ones((2, 4, 4))
    expected[0, :3, :2] = 0
    expected[0, 1, 1] = -1
    np.testing.assert_array_equal(np.sign(probe.input_gradient(0)[0]), expected)


def test_boxes_must_have_four_channels_on_the_grid_of_the_scores():
    with pytest.raises(InputError, match="the second input is 4:8:6; expected 4:8:12"):
        compiled(Case("detection", "", "2:8:12 4:8:6").model())


def test_a_layer_that_moves_the_image_is_rejected():
    text = section("model", "") + section("flip", "type=preprocess_flip input_shape=1:4:4")
    with pytest.raises(InputError, match="cannot follow it here"):
        compiled(text + section("head", "type=detection"))


def test_a_bias_starts_at_a_given_value():
    weights = compiled(Case("conv2d", "filters=2 kernel_size=1 bias_initializer=-4.5").model()).graph.weights
    assert weights["layer:bias"].initial_values(0, 0, 2).tolist() == [-4.5, -4.5]
