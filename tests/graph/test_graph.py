"""Rewrites and order, as NNTrainer's files rely on them."""

from tests.support import compiled

BRANCHES = """
[Model]
loss = cross
[a]
type = input
input_shape = 1:1:2
[b]
type = input
input_shape = 1:1:3
[left]
type = fully_connected
unit = 4
activation = relu
input_layers = a
[right]
type = fully_connected
unit = 4
input_layers = a
[side]
type = fully_connected
unit = 4
input_layers = b
[sum]
type = addition
input_layers = left, right, side
[out]
type = fully_connected
unit = 2
activation = softmax
"""
TWO_HEADS = BRANCHES + "[extra]\ntype = fully_connected\nunit = 1\nactivation = sigmoid\ninput_layers = sum\n"


def names(nodes):
    return [node.name for node in nodes]


def test_branches_and_inputs_sort_last_written_first():
    graph = compiled(BRANCHES).graph
    assert " ".join(names(graph.nodes)) == (
        "b side a a/generated_out_0 right left left/activation_realized sum out cross_softmax0"
    )
    assert names(graph.inputs) == ["b", "a"]


def test_labels_follow_the_sorted_order_and_outputs_the_file():
    graph = compiled(TWO_HEADS).graph
    assert names(graph.labels) == ["cross_sigmoid1", "cross_softmax0"]
    assert names(graph.outputs) == ["cross_softmax0", "cross_sigmoid1"]


def test_the_model_section_can_give_both_orders():
    overrides = {"model.input_layers": "a, b", "model.label_layers": "out, cross_sigmoid1"}
    graph = compiled(TWO_HEADS, overrides=overrides).graph
    assert (names(graph.inputs), names(graph.labels)) == (["a", "b"], ["cross_softmax0", "cross_sigmoid1"])


def test_cross_on_an_activation_behind_a_fan_out_rewires_only_that_connection():
    graph = compiled(
        TWO_HEADS + "[direct]\ntype = activation\nactivation = softmax\ninput_layers = sum\n"
    ).graph
    assert [node.output_dims[0].width for node in graph.outputs] == [2, 1, 4]


def test_freezing_by_pattern():
    graph = compiled(BRANCHES, overrides={"model.freeze": "*", "model.unfreeze": "OUT, r*"}).graph
    assert {weight.owner for weight in graph.weights.values() if weight.trainable} == {"out", "right"}
